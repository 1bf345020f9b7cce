"""Tokenizer files that cannot be loaded and compared, read as changes to the base's tokenizer.

They lack a vocabulary, or the base is ChatGLM, or its description does not say what it does.
"""

from typing import Any

from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import unsupported
from lorafleet_adapters.text.behaviour import FLAGS
from lorafleet_adapters.text.files import ADDED, BUILT_IN, FAST, TokenizerFiles
from lorafleet_adapters.text.loader import LoadedTokenizer

_AFFIX_RULES = {"add_bos_token": "bos_token", "add_eos_token": "eos_token"}
SETTINGS = (*BUILT_IN, *_AFFIX_RULES)


def read(files: TokenizerFiles, base: BaseDescription) -> LoadedTokenizer:
    """Reads the added tokens, named tokens and affixes that the files put on top of the base's."""
    fast = read_object(files.folder / FAST) if files.has(FAST) else {}
    named = _named_tokens(files.settings)
    added = _added_tokens(files, fast, set(named.values()), base)
    new = [token["id"] for token in added if token["id"] >= base.tokenizer_size]
    if new != list(range(base.tokenizer_size, base.tokenizer_size + len(new))):
        difference = f"the added tokens' ids, {new[0]} to {new[-1]}, do not follow on from the"
        raise Mismatch(f"{difference} {base.tokenizer_size} tokens in the base")
    pieces = fast.get("model", {}).get("vocab") or {}
    added_ids = {token["id"] for token in added}
    ordinary = set(pieces.values() if isinstance(pieces, dict) else range(len(pieces))) - added_ids
    return LoadedTokenizer(
        size=len(ordinary | added_ids) if pieces else base.tokenizer_size + len(new),
        last_piece=max(ordinary, default=0),
        added_tokens=added,
        special_tokens=named,
        affixes=_affixes(files.settings, named, added, base),
        whole=None,
    )


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {k: v for k, v in settings.items() if k.endswith("_token") and type(v) is not bool}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: _content(token) for name, token in named.items() if token}


def _content(token: Any) -> str:
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str) or not text.encode():
        raise ValueError(f"{text!r} is not a token")
    return text


def _added_tokens(
    files: TokenizerFiles, fast: dict[str, Any], special: set[str], base: BaseDescription
) -> list[dict[str, Any]]:
    by_id = files.settings.get("added_tokens_decoder") or {}
    entries = [  # a later one wins
        *(
            {"id": number, "content": text, "special": text in special}
            | {"normalized": text not in special}
            for text, number in files.small.get(ADDED, {}).items()
            if base.added_tokens.get(text) != number  # this file has no flags that could differ
        ),
        *(fast.get("added_tokens") or []),
        *(token | {"id": int(number)} for number, token in by_id.items()),
    ]
    tokens = {}
    for entry in entries:
        if type(entry["id"]) is not int or entry["id"] < 0:
            raise ValueError(f"{entry['id']!r} is not a token's id")
        flags = {flag: bool(entry.get(flag)) for flag in FLAGS}
        tokens[entry["id"]] = {"id": entry["id"], "content": _content(entry), **flags}
    return [tokens[number] for number in sorted(tokens)]


def _affixes(
    settings: dict[str, Any],
    named: dict[str, str],
    added: list[dict[str, Any]],
    base: BaseDescription,
) -> list[list[int]]:
    if not base.tokenizer:
        return []
    theirs = base.tokenizer["settings"]
    changed = {k: settings[k] for k in theirs if settings.get(k) not in (None, theirs[k])}
    if built_in := [name for name in BUILT_IN if name in changed and theirs[name] is not None]:
        raise unsupported(
            f"it sets {built_in[0]} unlike its base, for a tokenizer with no vocabulary",
            "Put the tokenizer.json that it was trained with beside it.",
        )
    ids = base.added_tokens | {token["content"]: token["id"] for token in added}
    affixes = list(base.tokenizer["behaviour"]["affixes"])
    for side, (rule, name) in enumerate(_AFFIX_RULES.items()):
        if rule in changed:
            token = (base.special_tokens | named).get(name)
            affixes[side] = [ids[token]] if changed[rule] and token else []
    return affixes
