"""What a loaded tokenizer does, in a form that can be compared without loading it again.

A pod describes its base so, and validation an adapter. Files cannot be compared, since
transformers saves one tokenizer in many ways, and builds different ones from the same vocabulary.
"""

import hashlib
import itertools
import json
from typing import Any

from typing_extensions import TypedDict

FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")  # of an added token
# The rest of a tokenizer's JSON is left out of `core` by name, so that a new stage counts.
_NOT_CORE = ("version", "truncation", "padding", "added_tokens", "post_processor")


class Behaviour(TypedDict):
    """A tokenizer's fingerprint. With the same added tokens, equal ones behave alike."""

    core: str  # a digest of the normaliser, the pre-tokenizer, the model and the decoder
    flags: dict[str, list[int]]  # the ids of the added tokens that have each of `FLAGS`
    affixes: list[list[int]]  # the ids that it puts before and after a text, such as BOS


def behaviour_of(fast: Any) -> Behaviour:
    """Fingerprints a `tokenizers.Tokenizer` that neither pads nor truncates."""
    saved = json.loads(fast.to_str())
    stages = {name: _essence(stage) for name, stage in saved.items() if name not in _NOT_CORE}
    if (stages["decoder"] or {}).get("type") == "ByteLevel":
        stages["decoder"] = "ByteLevel"  # which reads none of its settings
    if merges := stages["model"].get("merges"):
        # SentencePiece ranks pieces. Each converter puts the ways to make one in its own order.
        ways = itertools.groupby(merges, "".join)
        stages["model"]["merges"] = [pair for _, pairs in ways for pair in sorted(pairs)]
    encoding = fast.encode("a")
    start = next((i for i, text in enumerate(encoding.sequence_ids) if text is not None), None)
    added = [
        token
        for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True)
        if text is None
    ]
    return Behaviour(
        core=digest_of([stages, fast.encode_special_tokens]),
        flags={flag: [t["id"] for t in saved["added_tokens"] if t[flag]] for flag in FLAGS},
        affixes=[added[:start], added[len(added[:start]) :]],
    )


def _essence(stage: Any) -> Any:
    """A stage's JSON without what only moves offsets, or unset fields, which releases add to."""
    if isinstance(stage, list):
        return [_essence(step) for step in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Sequence":
        (steps,) = (value for value in stage.values() if isinstance(value, list))
        if len(steps) < 2:
            return _essence(steps[0]) if steps else None
    return {
        name: value if name in ("vocab", "merges") else _essence(value)
        for name, value in stage.items()
        if name != "trim_offsets" and value is not None and value is not False and value != ""
    }


def digest_of(value: object) -> str:
    """The SHA-256 of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
