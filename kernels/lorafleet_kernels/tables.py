"""The tables that tell the kernels about a step, which each backend plans with these parts."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lorafleet_kernels.memory import lasting
from lorafleet_kernels.transfer import upload

CHUNK_TOKENS = 16  # a chunk is a kernel's unit of work: tokens of one adapter, or of one sequence
BLOCK_TOKENS = 16  # compiled into the native kernels too (cpu/src/tables.h)
MAX_FUSED_MODULES = 3  # in a `Projection`; the native and the Triton kernels take three widths
NO_AFFINE = -1  # in `LoraWeights.places`, for a module with neither DoRA nor a bias
NO_WINDOW = 1 << 30
NO_SLOT = -1  # the cache slot of a graph's padding row, which only backends with graphs skip
MATRIX_ALIGNMENT = 16  # elements; a GPU's wide loads rely on it

# For each run of consecutive tokens: their count, and their adapter's slot in `LoraWeights`.
Runs = Sequence[tuple[int, int | None]]
# By slot, the host's copy of its rows of `LoraWeights.places` and `scales`.
Entries = Mapping[int, tuple[Tensor, Tensor]]
Chunk = tuple[int, int, int, int]  # a row of `AttentionBatch.chunks`


class Bucket(NamedTuple):
    """The bounds of the steps that one CUDA graph serves."""

    tokens: int  # exactly: the last rows are padding, which is in no chunk and has no cache slot
    sequences: int
    has_prompts: bool  # if not, every sequence has one new token

    def most_chunks(self, size: int) -> int:
        """How many chunks of at most `size` tokens its sequences can be cut into."""
        return self.sequences + (self.tokens - self.sequences) // size


class TableWriter:
    """Puts a step's tables on the device. This one is for an eager step.

    A CUDA graph's has a `bucket`. The order and the bounds of the tables, and every number on the
    host that reaches a launch, must then depend on that alone. A capture's step is empty.
    """

    bucket: Bucket | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, rows: ArrayLike, width: int, most: int = 0, padding: int = 0) -> Tensor:
        """The rows as int32 [rows, width]. With a bucket, `padding` fills them up to `most`."""
        return upload(np.asarray(rows, np.int32).reshape(-1, width), self.device)


class PagedSequences(NamedTuple):
    """A step's sequences, and the flat tensor in which their block tables lie.

    Entries before a sequence's window or after its last token may name any block.
    """

    # For each: its first new position, its count of new tokens, and its table's offset.
    spans: Sequence[tuple[int, int, int]]
    tables: Tensor  # int32
    host: NDArray[np.int32]  # a copy of `tables`

    @classmethod
    def of(
        cls, spans: Sequence[tuple[int, int, Sequence[int]]], device: torch.device
    ) -> "PagedSequences":
        """Uploads tables for one step. Each span has its blocks in place of their offset."""
        host = np.array([block for *_, blocks in spans for block in blocks], np.int32)
        offsets = itertools.accumulate((len(blocks) for *_, blocks in spans), initial=0)
        placed = [(start, count, next(offsets)) for start, count, _ in spans]
        return cls(placed, upload(host, device), host)


@dataclass(frozen=True)
class Projection:
    """Up to three modules that share an input, with their outputs side by side (q, k and v)."""

    first_module: int  # its index along the modules' axis of `LoraWeights.places`
    widths: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.widths) > MAX_FUSED_MODULES:
            raise ValueError(
                f"the kernels fuse at most {MAX_FUSED_MODULES} modules, not {len(self.widths)}"
            )

    @property
    def padded_widths(self) -> tuple[int, ...]:
        """The widths as the tuned kernels take them, with 0 for each absent module."""
        return self.widths + (0,) * (MAX_FUSED_MODULES - len(self.widths))


@dataclass(frozen=True)
class LoraWeights:
    """Where each adapter's matrices lie: A as [rank, in], and B transposed, as [rank, out].

    An adapter in use has a slot, which is its row of `places` and `scales`. The matrices' offsets
    are multiples of `MATRIX_ALIGNMENT`. An affine holds DoRA and biases, as a gain and then a shift
    for each output, in fp32 whatever the arena's dtype.
    """

    arena: Tensor  # flat, in the model's dtype
    places: Tensor  # int64 [slots, modules, 4]: A's offset, B's, rank (or 0), the affine's offset
    scales: Tensor  # float32 [slots, modules]

    @property
    def floats(self) -> Tensor:
        """The arena as fp32, the unit of an affine's offset."""
        return self.arena.view(torch.float32)


@dataclass(frozen=True)
class LoraBatch:
    """A step's tokens grouped by adapter. A token in no chunk has no adapter."""

    weights: LoraWeights
    chunks: Tensor  # int32 [chunks, 3]: first token, tokens, slot
    max_rank: int  # no adapter's is higher


@dataclass(frozen=True)
class KVCache:
    """One layer's pages. Keys are transposed, so that a block's scores are one vector.

    Each block is contiguous. Blocks may lie further apart, as far in `keys` as in `values`.
    """

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK_TOKENS]
    values: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]

    @classmethod
    def empty(
        cls, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> "KVCache":
        return cls(
            lasting((blocks, kv_heads, head_dim, BLOCK_TOKENS), dtype, device),
            lasting((blocks, kv_heads, BLOCK_TOKENS, head_dim), dtype, device),
        )


@dataclass(frozen=True)
class HeadLayout:
    """How a token's heads lie in the output of attention's first product: q's, k's, then v's."""

    gated: bool = False  # each head of q is followed by a gate of its size
    stores: bool = True  # if not, there is only q, and the cache is another layer's

    @property
    def query_step(self) -> int:
        """How many heads lie between the starts of two of q's."""
        return 1 + self.gated

    def counts(self, qkv: Tensor, cache: KVCache) -> tuple[int, int]:
        """How many heads q has, and how many k has."""
        _, kv_heads, _, head_dim = cache.values.shape
        kv_heads *= self.stores
        return (qkv.shape[1] // head_dim - 2 * kv_heads) // self.query_step, kv_heads


PLAIN_HEADS = HeadLayout()


@dataclass(frozen=True)
class Scoring:
    """How attention scores a query against the keys."""

    scale: float
    cap: float = 0.0  # a score becomes cap * tanh(score / cap), unless this is 0
    window: int = NO_WINDOW  # how many keys a query sees, its own among them


@dataclass(frozen=True)
class AttentionBatch:
    """Where a step's sequences lie in the KV cache, with their new tokens cut into chunks."""

    chunks: Tensor  # int32 [chunks, 4]: first token, tokens, first position, block table's offset
    sequences: PagedSequences
    cache_slots: Tensor  # int32 [tokens]: block * BLOCK_TOKENS + place in the block

    @property
    def block_tables(self) -> Tensor:
        return self.sequences.tables


def plan_lora(
    weights: LoraWeights, runs: Runs, max_rank: int, writer: TableWriter | None = None
) -> LoraBatch | None:
    """Builds the default `LoraBatch`. None if no token of an eager step has an adapter."""
    writer = writer or TableWriter(weights.arena.device)
    if not (chunks := adapter_chunks(runs, CHUNK_TOKENS)) and not writer.bucket:
        return None
    most = writer.bucket.most_chunks(CHUNK_TOKENS) if writer.bucket else 0
    return LoraBatch(weights, writer.put(chunks, 3, most), max_rank)


def adapter_chunks(runs: Runs, most: int) -> list[list[int]]:
    """Cuts runs into rows of `LoraBatch.chunks`, each of one adapter and at most `most` tokens."""
    chunks: list[list[int]] = []
    token, previous = 0, None
    for count, slot in runs:
        end = token + count
        while slot is not None and token < end:
            if slot != previous or chunks[-1][1] == most:
                chunks.append([token, 0, slot])
            taken = min(end - token, most - chunks[-1][1])
            chunks[-1][1] += taken
            token, previous = token + taken, slot
        token, previous = end, slot
    return chunks


def plan_attention(sequences: PagedSequences, writer: TableWriter | None = None) -> AttentionBatch:
    """Builds the default `AttentionBatch`."""
    writer = writer or TableWriter(sequences.tables.device)
    chunks, token = [], 0
    for start, count, table in sequences.spans:
        chunks += cut((token, count, start, table), CHUNK_TOKENS)
        token += count
    most = writer.bucket.most_chunks(CHUNK_TOKENS) if writer.bucket else 0
    return AttentionBatch(writer.put(chunks, 4, most), sequences, cache_slots(sequences, writer))


def cut(span: Chunk, most: int) -> list[Chunk]:
    """Cuts a sequence's new tokens into chunks of at most `most`."""
    token, count, position, table = span
    return [
        (token + done, min(most, count - done), position + done, table)
        for done in range(0, count, most)
    ]


def cache_slots(sequences: PagedSequences, writer: TableWriter) -> Tensor:
    """Builds `AttentionBatch.cache_slots`."""
    slots: list[int] = []
    for start, count, table in sequences.spans:
        while count:
            index, place = divmod(start, BLOCK_TOKENS)
            first = sequences.host.item(table + index) * BLOCK_TOKENS + place
            taken = min(count, BLOCK_TOKENS - place)
            slots += range(first, first + taken)
            start, count = start + taken, count - taken
    return writer.put(slots, 1, writer.bucket.tokens if writer.bucket else 0, NO_SLOT).view(-1)
