"""Loads an adapter's tokenizer as transformers does, and compares it with its base's.

That happens in a worker process, since a tokenizer's patterns may run for ever.
"""

import functools
import json
import os
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from lorafleet_adapters.artifact import OwnTokenizer
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Reason, Refusal, invalid, unsupported
from lorafleet_adapters.storage.temporary import temporary_folder
from lorafleet_adapters.text.behaviour import FLAGS, Behaviour, behaviour_of, digest_of
from lorafleet_adapters.text.files import BUILT_IN, SETTINGS, TokenizerFiles
from lorafleet_adapters.workers.pool import WorkerLost, WorkerPool
from lorafleet_adapters.workers.process import serve_jobs

SECONDS = 30.0  # of CPU time
MOST_BYTES = 32 << 20  # of a whole tokenizer, as compact JSON
LONGEST_TOKEN = 1 << 10  # in bytes, since a reply's size is bounded in tokens
_MEMORY_BYTES, _KEPT_BYTES = 3 << 29, 128 << 20
_CACHE_ENTRIES, _CACHE_BYTES = 256, 64 << 20
_SAMPLE = "A quick test, of 1,234.5 things:\n\n\tnaïve  漢字 😀"
_REMEDY = "If the base's will do, remove the tokenizer's files from beside the adapter."

_Way = tuple[str, dict[str, Any]]  # a class of transformers, and settings beyond the files'

_workers = WorkerPool(__name__)
_cache: OrderedDict[str, tuple["LoadedTokenizer", int]] = OrderedDict()  # each with its size


@dataclass(frozen=True)
class LoadedTokenizer:
    """What validation needs to know of an adapter's tokenizer."""

    size: int
    last_piece: int  # the largest id that is not an added token's
    added_tokens: list[dict[str, Any]]  # all of them, as in tokenizer.json
    special_tokens: dict[str, str]
    affixes: list[list[int]]
    whole: OwnTokenizer | None  # None if the base's will do, with those tokens and affixes


def load(files: TokenizerFiles, digests: dict[str, str], base: BaseDescription) -> LoadedTokenizer:
    """Loads an adapter's tokenizer. It is cached, since a trainer saves the same one each time."""
    theirs = [base.tokenizer, base.added_tokens, base.special_tokens]
    key = digest_of([digests, files.names_remote_code, theirs])
    _cache[key] = found = _cache.pop(key, None) or _load_in_worker(files, base)
    while len(_cache) > _CACHE_ENTRIES or (
        sum(size for _, size in list(_cache.values())) > _CACHE_BYTES
    ):
        _cache.popitem(last=False)
    return found[0]


def _load_in_worker(files: TokenizerFiles, base: BaseDescription) -> tuple[LoadedTokenizer, int]:
    assert base.tokenizer
    ways = [*_as_the_base_loads(files, base), ("AutoTokenizer", {})]
    with temporary_folder("lorafleet-tokenizer-") as folder:
        files.copy_to(folder)
        job = (str(folder), ways, base.tokenizer["behaviour"], set(base.added_tokens.values()))
        try:
            reply = _workers.run(SECONDS, *job)
        except WorkerLost:
            reply = {"too_large": True}
    if "too_large" in reply:
        raise Refusal(
            Reason.TOO_LARGE,
            f"its tokenizer has more than {MOST_BYTES >> 20} MiB, or takes more than {SECONDS:g} "
            f"seconds or {_MEMORY_BYTES >> 20} MiB of memory to load and try.",
        )
    if "problem" in reply:
        names = ", ".join([*files.large, *files.small])
        cause = files.cause(reply["problem"]).rstrip(". ")
        raise invalid(f"transformers cannot load its tokenizer ({names}): {cause}. {_REMEDY}")
    if reply.pop("longest_piece", 0) > LONGEST_TOKEN:
        raise too_long()
    kind, whole = reply.pop("class", None), reply.pop("whole", None)
    if not kind or (whole and files.names_remote_code and kind != files.declared_class):
        what = f"its tokenizer is a {files.declared_class}, with Python code of its own"
        raise unsupported(what, _REMEDY)
    whole_tokenizer = OwnTokenizer.of(whole.encode()) if whole else None
    return LoadedTokenizer(**reply, whole=whole_tokenizer), len(json.dumps(reply)) + (
        whole_tokenizer.size if whole_tokenizer else 0
    )


def too_long() -> Refusal:
    """The refusal of a token over `LONGEST_TOKEN`."""
    return Refusal(Reason.TOO_LARGE, f"one of its tokens has more than {LONGEST_TOKEN:,} bytes.")


def _as_the_base_loads(files: TokenizerFiles, base: BaseDescription) -> list[_Way]:
    """How to load a copy of the base's files so that it comes out as the base's tokenizer.

    A copy lacks the base's config.json, which can overrule the declared class, and may lack its
    settings.
    """
    assert base.tokenizer
    (declared, used), theirs = base.tokenizer["classes"], base.tokenizer["settings"]
    settings = {name: theirs[name] for name in BUILT_IN if theirs[name] is not None}
    if not files.has(SETTINGS):
        named = {k: v for k, v in base.special_tokens.items() if k not in files.settings}
        return [(used, settings | named)]
    is_overruled = not files.declared_class or files.declared_class == declared != used
    agrees = all(files.settings.get(name) in (None, value) for name, value in settings.items())
    return [(used, {})] if is_overruled and agrees else []


def _compare(
    transformers: Any, folder: str, ways: list[_Way], base: Behaviour, base_ids: set[int]
) -> dict[str, Any]:
    """Loads the files in each way, until one gives the base's tokenizer. Else the last counts."""
    for name, settings in ways:
        kind = getattr(transformers, name)
        try:
            full = kind.from_pretrained(folder, trust_remote_code=False, **settings)
        except Exception:
            if name == ways[-1][0]:
                raise
            continue  # the base's class need not take another kind of vocabulary
        if not isinstance(full, transformers.TokenizersBackend):
            return {}
        fast = full.backend_tokenizer
        fast.no_truncation()
        fast.no_padding()
        if (behaviour := behaviour_of(fast))["core"] == base["core"]:
            break
    added = [
        {"id": number, "content": token.content} | {flag: getattr(token, flag) for flag in FLAGS}
        for number, token in sorted(fast.get_added_tokens_decoder().items())
    ]
    added_ids, whole = {token["id"] for token in added}, None
    if behaviour["core"] != base["core"] or not base_ids <= added_ids:
        fast.decode(fast.encode(_SAMPLE).ids)
        saved = {
            "split_special_tokens": fast.encode_special_tokens,
            "json": json.loads(fast.to_str()),
        }
        whole = json.dumps(saved, ensure_ascii=False, separators=(",", ":"))
    if len((whole or json.dumps(added)).encode()) > MOST_BYTES:
        return {"too_large": True}
    pieces = fast.get_vocab(False)
    return {
        "longest_piece": max(map(len, pieces), default=0) if whole else 0,
        "class": type(full).__name__,
        "size": fast.get_vocab_size(),
        "last_piece": max(set(pieces.values()) - added_ids, default=0),
        "added_tokens": added,
        "special_tokens": full.special_tokens_map,
        "affixes": behaviour["affixes"],
        "whole": whole,
    }


def _run(transformers: Any, *job: Any) -> dict[str, Any]:
    try:
        return _compare(transformers, *job)
    except MemoryError:
        return {"too_large": True}
    except BaseException as error:  # a panic in `tokenizers` is no Exception
        return {"problem": f"{type(error).__name__}: {str(error)[:1000]}"}


if __name__ == "__main__":
    # With these, the import would take seconds and most of the memory.
    sys.modules.update(dict.fromkeys(("torch", "PIL")))  # type: ignore[arg-type]
    os.environ.update(
        TRANSFORMERS_VERBOSITY="error", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false"
    )
    import transformers

    serve_jobs(functools.partial(_run, transformers), _MEMORY_BYTES, _KEPT_BYTES)
