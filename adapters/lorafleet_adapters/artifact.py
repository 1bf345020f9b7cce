"""The one file that pods read: safetensors, with a format version, named by its SHA-256.

Tensors are named `<module>/<part>`, where a part is one tensor of a primitive, such as the A of
`low_rank`. docs/reference/artifact.md has the format. Reading a header needs only safetensors, so
that the engine can use it anywhere.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.refusal import Reason, Refusal, invalid

FORMAT = 1
LOW_RANK_A, LOW_RANK_B, LOW_RANK_BIAS = "low_rank.a", "low_rank.b", "low_rank.bias"
MAGNITUDE, BIAS, REPLACE = "magnitude", "bias", "replace"
ROW_IDS, ROWS = "rows.ids", "rows.values"
# Stacked experts have a pair for all their outputs, or one each for the gate's and up's halves.
WHOLE, GATE, UP = "low_rank", "gate", "up"
# The parts of each: A, B and the ids of the experts that it changes.
PAIRS = {pair: (f"{pair}.a", f"{pair}.b", f"{pair}.experts") for pair in (WHOLE, GATE, UP)}
PAIR_PARTS = {part for parts in PAIRS.values() for part in parts}
PARTS = {*PAIR_PARTS, LOW_RANK_BIAS, MAGNITUDE, BIAS, REPLACE, ROW_IDS, ROWS}
# One key, since safetensors writes several in no fixed order.
_METADATA = "lorafleet"
_TOKENIZER = "tokenizer"  # the one tensor that is no module's
_FIELDS = {"format", "scales", "vocab_size", "text", "shared_replace"}
_MALFORMED = (KeyError, ValueError, TypeError, AttributeError, OverflowError, RecursionError)

Shape = tuple[int, ...]
Parts = dict[str, NDArray[Any]]  # one module's tensors, in the dtype that they were saved in


@dataclass(frozen=True)
class OwnTokenizer:
    """An adapter's whole tokenizer, as JSON. It is large, so it is read only when needed."""

    digest: str
    size: int = field(compare=False)
    source: bytes | Path = field(compare=False, repr=False)  # or the artifact that ends with them

    @classmethod
    def of(cls, data: bytes) -> "OwnTokenizer":
        """The tokenizer whose JSON this is."""
        return cls(hashlib.sha256(data).hexdigest(), len(data), data)

    def read(self) -> bytes:
        """Its JSON. Refuses if the artifact no longer ends with bytes of this digest."""
        if isinstance(self.source, bytes):
            return self.source
        data = b""
        with contextlib.suppress(OSError), self.source.open("rb") as file:
            file.seek(-self.size, os.SEEK_END)
            data = file.read()
        if OwnTokenizer.of(data) != self:
            message = f"the tokenizer in {self.source.name} is damaged or gone."
            raise Refusal(Reason.DIGEST_MISMATCH, message, retry=True)
        return data


@dataclass(frozen=True)
class Text:
    """Where an adapter's tokenizer, templates and generation config differ from its base's."""

    chat_template: str | None = None
    added_tokens: list[dict[str, Any]] = field(default_factory=list)  # as in tokenizer.json
    special_tokens: dict[str, str] = field(default_factory=dict)
    stop_tokens: list[int | str] = field(default_factory=list)
    named_templates: dict[str, str] = field(default_factory=dict)  # such as "tool_use"
    affixes: list[list[int]] = field(default_factory=list)  # the ids before and after a text
    tokenizer: OwnTokenizer | None = None  # if added tokens and affixes are not all that differs
    generation_config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """What an artifact holds: an adapter, reduced to a few kinds of tensor on each module."""

    modules: Mapping[str, Parts]
    scales: Mapping[str, float]  # of each module with a pair
    vocab_size: int | None = None  # if it is not the base's
    text: Text = field(default_factory=Text)

    @property
    def shared_replace(self) -> bool:
        """Whether the head and the embedding have one saved weight, which is then stored once."""
        head, embedding = (self.modules.get(name, {}).get(REPLACE) for name in (HEAD, EMBEDDING))
        return head is not None and embedding is not None and np.array_equal(head, embedding)


@dataclass(frozen=True)
class Header:
    """An artifact's metadata and its tensors' shapes, read without the tensors themselves."""

    shapes: dict[str, dict[str, Shape]]  # by module, then part
    scales: dict[str, float]
    vocab_size: int | None
    text: Text
    shared_replace: bool
    # Each tensor's dtype and shape, in the order of their bytes. The format allows no gaps.
    stored: dict[str, tuple[str, Shape]]

    def key(self, module: str, part: str) -> str:
        """The name under which the file stores that part of a module."""
        shared = self.shared_replace and (module, part) == (HEAD, REPLACE)
        return _tensor_name(EMBEDDING if shared else module, part)

    def adapted_shape(self, module: str, shape: Sequence[int]) -> list[int]:
        """The base's `shape` of a module's weight, at this adapter's vocabulary size."""
        resized = module in (EMBEDDING, HEAD) and self.vocab_size
        return [resized or shape[0], *shape[1:]]


def pairs_in(parts: Container[str]) -> list[tuple[str, str]]:
    """The names of A and B in each pair that a module has."""
    return [(a, b) for a, b, _ in PAIRS.values() if a in parts]


def rank_of(parts: Parts) -> int:
    """The largest rank among a module's pairs. For stacked experts, it is each expert's."""
    return max(int(parts[a].shape[-2]) for a, _ in pairs_in(parts))


def _tensor_name(module: str, part: str) -> str:
    return f"{module}/{part}"


def write(contents: Contents, path: Path) -> None:
    """Writes an artifact. The same contents always give the same bytes."""
    scales = {module: float(np.float32(scale)) for module, scale in contents.scales.items()}
    # What is empty is left out, so that a new field changes no old adapter's digest.
    text = {name: value for name, value in vars(contents.text).items() if value}
    if tokenizer := contents.text.tokenizer:
        text["tokenizer"] = tokenizer.digest
    shared = contents.shared_replace
    optional = {"vocab_size": contents.vocab_size, "text": text, "shared_replace": shared}
    fields = {"format": FORMAT, "scales": scales} | {k: v for k, v in optional.items() if v}
    tensors = {
        _tensor_name(module, part): np.ascontiguousarray(tensor)
        for module, parts in contents.modules.items()
        for part, tensor in parts.items()
        if not (shared and (module, part) == (HEAD, REPLACE))
    }
    if tokenizer:
        # safetensors writes the narrowest dtype last, which is where `OwnTokenizer` reads it.
        tensors[_TOKENIZER] = np.frombuffer(tokenizer.read(), np.uint8)
    metadata = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    save_file(tensors, path, metadata={_METADATA: metadata})


def read_header(path: Path) -> Header:
    """Reads an artifact's header, and refuses a damaged file or one from a newer release."""
    shapes: dict[str, dict[str, Shape]] = {}
    stored = {}
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})[_METADATA])
            for name in file.offset_keys():
                tensor = file.get_slice(name)
                stored[name] = tensor.get_dtype(), tuple(tensor.get_shape())
        text = metadata.get("text", {})
        unknown = (set(metadata) - _FIELDS) | (set(text) - set(vars(Text())))
        if metadata["format"] != FORMAT or unknown:
            raise Refusal(
                Reason.UNSUPPORTED_FEATURE,
                f"a newer lorafleet wrote this artifact (format {metadata['format']}, with "
                f"{', '.join([*metadata, *text])}). Upgrade the pods.",
            )
        if "tokenizer" in text:
            name, (_, (size,)) = stored.popitem()
            if name != _TOKENIZER:
                raise ValueError(f"it ends with {name}, and not with its tokenizer")
            text["tokenizer"] = OwnTokenizer(text["tokenizer"], size, path)
        for name in sorted(stored):
            module, _, part = name.partition("/")
            shapes.setdefault(module, {})[part] = stored[name][1]
        scales = {name: float(scale) for name, scale in metadata["scales"].items()}
        if shared := bool(metadata.get("shared_replace")):
            shapes.setdefault(HEAD, {})[REPLACE] = shapes[EMBEDDING][REPLACE]
        vocab_size = int(metadata.get("vocab_size", 0)) or None
        return Header(shapes, scales, vocab_size, Text(**text), shared, stored)
    except (SafetensorError, *_MALFORMED) as error:
        raise invalid(f"{path.name} is not a lorafleet artifact: {error!r}") from error
