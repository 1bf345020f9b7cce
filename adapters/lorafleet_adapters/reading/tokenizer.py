"""Tokenizer files beside an adapter. Trainers copy the base's, so only what differs is kept.

If the base's tokenizer does the same once it has the adapter's added tokens and affixes, those are
enough. Otherwise the adapter's tokenizer travels whole.
"""

from pathlib import Path
from typing import Any

from lorafleet_adapters.artifact import Text
from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.modules import EMBEDDING
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Refusal, invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.text import generation_config, loader, overlay, templates
from lorafleet_adapters.text.files import DEFAULT, FAST, PIECES, SETTINGS, TokenizerFiles
from lorafleet_adapters.text.loader import LoadedTokenizer

_MOST_PADDING = 256  # rows that a resize may add to reach a round number
_ANY_VOCABULARY = ("", "PreTrainedTokenizer", "TokenizersBackend")  # the generic classes
_MALFORMED = (TypeError, LookupError, ValueError, AttributeError, RecursionError)


def read(folder: Path, base: BaseDescription, vocab_size: int, warnings: list[str]) -> Text:
    """Returns what differs from the base's in the tokenizer, templates and generation config."""
    files = TokenizerFiles(folder)
    config = (
        read_object(folder / generation_config.FILE) if files.has(generation_config.FILE) else {}
    )
    try:
        own, is_loaded = _tokenizer(files, base, warnings)
        own_templates = templates.differences(files.templates(), base)
        defaults = generation_config.differences(config, base, warnings)
    except _MALFORMED as error:
        message = f"the tokenizer's files are not as transformers writes them: {error!r}."
        raise invalid(message) from error
    _check_pieces(own, folder, base, vocab_size)
    stops: list[Any] = [own.special_tokens.get("eos_token"), *generation_config.stop_ids(config)]
    # In another vocabulary, the base's stop tokens may have other ids.
    known = {None} if own.whole else {None, *base.stop_tokens, *base.stop_tokens.values()}
    has_all_names = is_loaded and files.has(SETTINGS)
    same_affixes = not base.tokenizer or own.affixes == base.tokenizer["behaviour"]["affixes"]
    text = Text(
        chat_template=own_templates.get(DEFAULT),
        named_templates={name: t for name, t in own_templates.items() if name != DEFAULT},
        added_tokens=[] if own.whole else _changed_tokens(own, base),
        special_tokens=templates.named_tokens(
            own.special_tokens, has_all_names, own_templates, base
        ),
        stop_tokens=[stop for stop in dict.fromkeys(stops) if stop not in known],
        affixes=[] if own.whole or same_affixes else own.affixes,
        tokenizer=own.whole,
        generation_config=defaults,
    )
    added = own.added_tokens if own.whole else text.added_tokens
    if any(len(token["content"].encode()) > loader.LONGEST_TOKEN for token in added):
        raise loader.too_long()
    if own.size <= base.tokenizer_size and not files.has_vocabulary:
        _check_nameless_rows(vocab_size, base, warnings)
    _check_against_the_weights(text, own, base, vocab_size, warnings)
    return text


def _tokenizer(
    files: TokenizerFiles, base: BaseDescription, warnings: list[str]
) -> tuple[LoadedTokenizer, bool]:
    """The adapter's tokenizer, and whether transformers loaded it from the adapter's files."""
    if not (of_base := base.tokenizer):
        if files.has_vocabulary:
            warnings.append(
                "its tokenizer is taken for the base's with added tokens, since this description "
                "of the base is too old to compare them. Upgrade the pods, or save it again."
            )
        return overlay.read(files, base), False
    digests = files.digests()
    if digests.items() <= of_base["files"].items():  # no files, or copies of the base's
        affixes = of_base["behaviour"]["affixes"]
        return LoadedTokenizer(base.tokenizer_size, 0, [], {}, affixes, None), False
    if files.settings.get("sanitize_control_tokens"):
        raise unsupported(
            f"its {SETTINGS} sets sanitize_control_tokens",
            "Remove that, if special tokens in a message may be read as such.",
        )
    if files.has_vocabulary and of_base["classes"]:
        return loader.load(files, digests, base), True
    if digests.get(PIECES) not in (None, of_base["files"].get(PIECES)):
        raise unsupported(f"its {PIECES} is a retrained tokenizer for ChatGLM")
    # Its vocabulary is then in a file that is not read, such as spiece.model, or in its code.
    if of_base["classes"] and files.declared_class not in (*_ANY_VOCABULARY, *of_base["classes"]):
        raise unsupported(
            f"its tokenizer is a {files.declared_class}, unlike its base's, and has no {FAST}",
            f"Put the {FAST} that it was trained with beside it.",
        )
    return overlay.read(files, base), False


def _changed_tokens(own: LoadedTokenizer, base: BaseDescription) -> list[dict[str, Any]]:
    flags = base.tokenizer["behaviour"]["flags"] if base.tokenizer else {}
    flagged = {flag: set(ids) for flag, ids in flags.items()}
    return [
        token
        for token in own.added_tokens
        if base.added_tokens.get(token["content"]) != token["id"]
        or any(token[flag] != (token["id"] in ids) for flag, ids in flagged.items())
    ]


def _check_pieces(
    own: LoadedTokenizer, folder: Path, base: BaseDescription, vocab_size: int
) -> None:
    # An adapter for another family may fit the layers by chance. A smaller vocabulary shows that.
    if not (own.whole and _trains_its_embedding(folder, base)):
        if vocab_size < min(base.vocab_size, base.tokenizer_size):
            difference = f"this adapter's vocabulary has {vocab_size} tokens, and {base.vocab_size}"
            raise Mismatch(f"{difference} in the base")
        if own.size < 0.99 * base.tokenizer_size:
            raise Mismatch(
                f"its tokenizer has {own.size} tokens, and {base.tokenizer_size} are in the base"
            )
    if own.last_piece >= (most := vocab_size if own.whole else base.tokenizer_size):
        raise unsupported(
            f"it has another or a retrained tokenizer, with ordinary pieces beyond the {most} "
            "tokens of the model",
            "Resize the embeddings before training, and save with save_embedding_layers=True.",
        )


def _trains_its_embedding(folder: Path, base: BaseDescription) -> bool:
    names = str(read_object(folder / CONFIG).get("modules_to_save"))
    return "embed" in names or base.paths.get(EMBEDDING, EMBEDDING).rpartition(".")[2] in names


def _check_nameless_rows(vocab_size: int, base: BaseDescription, warnings: list[str]) -> None:
    """Rows that no token names are refused, unless they are few enough to be padding."""
    nameless = vocab_size - max(base.vocab_size, base.tokenizer_size)
    problem = (
        f"its vocabulary has {nameless} new rows with no tokens, which would show as no text. Put "
        "the tokenizer.json that it was trained with beside it."
    )
    if nameless > _MOST_PADDING:
        raise invalid(problem)
    if nameless > 0:
        warnings.append(problem)


def _check_against_the_weights(
    text: Text, own: LoadedTokenizer, base: BaseDescription, vocab_size: int, warnings: list[str]
) -> None:
    """Refuses a token with no embedding if every request would need it, and else warns of it."""
    added = own.added_tokens if own.whole else text.added_tokens
    ids = ({} if own.whole else base.added_tokens) | {t["content"]: t["id"] for t in added}
    prompt = templates.trial(text, base)
    for stop in text.stop_tokens:
        if not 0 <= (stop if isinstance(stop, int) else ids.get(stop, 0)) < vocab_size:
            raise _no_row(f"its stop token {stop!r}")
    for token in (token for side in own.affixes for token in side if token >= vocab_size):
        raise _no_row(f"the token {token}, which its tokenizer adds to every text,")
    rowless = [token["content"] for token in added if token["id"] >= vocab_size]
    for content in rowless:
        if content in prompt or content == text.special_tokens.get("bos_token"):
            raise _no_row(f"its chat template's token {content!r}")
    if rowless:
        warnings.append(
            f"{len(rowless)} added tokens, such as {rowless[0]!r}, have no embedding, so no prompt "
            "may hold them."
        )


def _no_row(what: str) -> Refusal:
    return invalid(
        f"{what} lies outside the vocabulary, in the base and in the adapter. Resize the "
        "embeddings before training, and save with save_embedding_layers=True."
    )
