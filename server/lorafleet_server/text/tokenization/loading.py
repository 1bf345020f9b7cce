"""Reads a base's tokenizer and generation defaults from its folder, as transformers does."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorafleet_adapters.reading.text import read_object, refuse_stand_ins
from lorafleet_adapters.text import generation_config, overlay
from lorafleet_adapters.text.files import FAST, PIECES, TokenizerFiles
from lorafleet_server.text.tokenization import chatglm
from lorafleet_server.text.tokenization.vocabulary import (
    BaseVocabulary,
    FastVocabulary,
    load_pretrained,
)

_NESTED_CONFIGS = ("decoder", "generator", "text_config")  # in the order that transformers tries
_SAMPLE = "The quick brown fox, unbelievably, isn't 1,234.5 km away."
_REMEDY = "Name a tokenizer that can be served with --tokenizer."


@dataclass(frozen=True, kw_only=True)
class LoadedBase:
    """A base's tokenizer, before any flag or adapter changes it."""

    vocabulary: BaseVocabulary
    special_tokens: dict[str, str]  # by name, such as eos_token
    templates: dict[str, str]  # those to use, by name
    stop_tokens: list[int | str | None]  # besides those of the generation config
    classes: list[str] = field(default_factory=list)  # the declared one, and the one loaded
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why our tokens or text would differ from transformers'


def read_generation_defaults(folder: Path) -> dict[str, Any]:
    """The generation config's fields, or else those that config.json has in its place."""
    if (path := folder / generation_config.FILE).exists():
        return read_object(path)
    config = read_object(folder / "config.json")
    nested = (config[name] for name in _NESTED_CONFIGS if isinstance(config.get(name), dict))
    return next(nested, {}) | {name: value for name, value in config.items() if value is not None}


def load_fast(files: TokenizerFiles) -> LoadedBase:
    """Loads a tokenizer with transformers, which converts any kind of vocabulary file it knows."""
    if not files.has(FAST) and files.has(PIECES):
        refuse_stand_ins(files.folder / PIECES)
    try:
        full = load_pretrained(files.folder)
    except Exception as error:  # a class that misses its files may raise anything
        cause = files.cause(str(error)).strip().rstrip(".")
        hint = "" if files.has(FAST) or FAST in cause else f" The folder has no {FAST}. {_REMEDY}"
        raise ValueError(f"{cause}.{hint}") from error
    if not hasattr(full, "backend_tokenizer"):
        raise ValueError(
            f"it is a {type(full).__name__}, which transformers runs in Python. Only those that "
            f"the `tokenizers` library runs can be streamed exactly. {_REMEDY}"
        )
    vocabulary = FastVocabulary(full.backend_tokenizer)
    return LoadedBase(
        vocabulary=vocabulary,
        special_tokens=dict(full.special_tokens_map),
        templates=files.templates(),
        stop_tokens=[full.eos_token_id],
        classes=[files.declared_class, type(full).__name__],
        settings={
            name: getattr(full, name, None)
            if (saved := files.settings.get(name)) is None
            else saved
            for name in overlay.SETTINGS
        },
        problem=_problem_with(full, vocabulary),
    )


def load_chatglm(files: TokenizerFiles) -> LoadedBase:
    """Loads ChatGLM's tokenizer, which transformers could load only with remote code."""
    added = (files.settings.get("added_tokens_decoder") or {}).items()
    has_roles = "chatglm2" not in str(files.saved_settings.get("name_or_path")).lower()
    plain = chatglm.ChatGlmVocabulary(files.folder / PIECES, has_roles)
    return LoadedBase(
        vocabulary=plain.extended([token | {"id": int(i)} for i, token in added]),
        special_tokens={"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"},
        # The template in its config only imitates the format that it was trained on.
        templates=files.templates() if files.has("chat_template.jinja") else {},
        stop_tokens=list(chatglm.STOP_TOKENS),
    )


def _problem_with(full: Any, vocabulary: FastVocabulary) -> str | None:
    """Compares our encoding and our token-by-token decoding of a sample with transformers'."""
    name = type(full).__name__
    # Given no vocabulary file, transformers silently builds a tokenizer of its special tokens.
    if vocabulary.size - len(vocabulary.added_tokens) < 2:
        return f"there is no {FAST}, or other vocabulary that a {name} reads. {_REMEDY}"
    try:
        ids = full.encode(_SAMPLE)
    except Exception:  # a vocabulary with no token for unknown words; its own words may do well
        return None
    if vocabulary.encode(_SAMPLE, add_special_tokens=True) != ids:
        return f"a {name} changes a text in Python as it encodes it, and we do not. {_REMEDY}"
    theirs = full.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    shown = [token for token in ids if token not in vocabulary.hidden]
    ours = b"".join(vocabulary.token_bytes(token, not i) for i, token in enumerate(shown))
    if ours.decode(errors="replace") != theirs:
        return f"a {name}'s text cannot be streamed exactly, a token at a time. {_REMEDY}"
    return None
