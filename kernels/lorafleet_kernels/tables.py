"""The tables that tell the kernels about a step. Every backend reads the same ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Both are compiled into the native kernels too (cpu/src/tables.h).
CHUNK_TOKENS = 16
BLOCK_TOKENS = 16
NO_AFFINE = -1
NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Projection:
    """Up to three modules that share an input, with their outputs side by side (q, k and v)."""

    first_module: int
    widths: tuple[int, ...]

    @property
    def three_widths(self) -> tuple[int, ...]:
        return (*self.widths, 0, 0)[:3]


@dataclass(frozen=True)
class LoraWeights:
    """Where each adapter's matrices lie: A as [rank, in], and B transposed, as [rank, out].

    An affine is a gain and then a shift for each output, in fp32 whatever the arena's dtype.
    """

    arena: Tensor  # flat, in the model's dtype
    places: Tensor  # int64 [slots, modules, 4]: A's offset, B's, rank (or 0), the affine's offset
    scales: Tensor  # float32 [slots, modules]

    @property
    def floats(self) -> Tensor:
        """The arena, as an affine's offset counts it."""
        return self.arena.view(torch.float32)


@dataclass(frozen=True)
class LoraBatch:
    """A step's tokens grouped by adapter. A token in no chunk has no adapter."""

    weights: LoraWeights
    chunks: Tensor  # int32 [chunks, 3]: first token, tokens, slot
    max_rank: int


@dataclass(frozen=True)
class KVCache:
    """One layer's pages. Keys are transposed, so that a block's scores are one vector."""

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK_TOKENS]
    values: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]

    @classmethod
    def empty(
        cls, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> "KVCache":
        return cls(
            torch.empty(blocks, kv_heads, head_dim, BLOCK_TOKENS, dtype=dtype, device=device),
            torch.empty(blocks, kv_heads, BLOCK_TOKENS, head_dim, dtype=dtype, device=device),
        )


@dataclass(frozen=True)
class Scoring:
    scale: float
    cap: float = 0.0  # a score becomes cap * tanh(score / cap), unless this is 0
    window: int = NO_WINDOW  # how many keys a query sees, its own among them


@dataclass(frozen=True)
class AttentionBatch:
    chunks: Tensor  # int32 [chunks, 4]: first token, tokens, first position, sequence
    block_tables: Tensor  # int32 [sequences, blocks]
    cache_slots: Tensor  # int32 [tokens]: block * BLOCK_TOKENS + place in the block


def group_by_adapter(
    weights: LoraWeights, runs: Iterable[tuple[int, int | None]], max_rank: int
) -> LoraBatch | None:
    """Chunks for consecutive runs of (tokens, slot), or None if no token has an adapter."""
    chunks: list[list[int]] = []
    token, previous = 0, None
    for count, slot in runs:
        end = token + count
        while slot is not None and token < end:
            if slot != previous or chunks[-1][1] == CHUNK_TOKENS:
                chunks.append([token, 0, slot])
            taken = min(end - token, CHUNK_TOKENS - chunks[-1][1])
            chunks[-1][1] += taken
            token, previous = token + taken, slot
        token, previous = end, slot
    if not chunks:
        return None
    return LoraBatch(weights, _int32(chunks, weights.arena.device), max_rank)


def plan_attention(
    sequences: Sequence[tuple[int, int, Sequence[int]]], device: torch.device
) -> AttentionBatch:
    """Tables for sequences given as (first new position, new tokens, block ids)."""
    chunks: list[list[int]] = []
    slots: list[int] = []
    for index, (start, count, blocks) in enumerate(sequences):
        for done in range(0, count, CHUNK_TOKENS):
            tokens = min(CHUNK_TOKENS, count - done)
            chunks.append([len(slots) + done, tokens, start + done, index])
        new = range(start, start + count)
        slots += (blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in new)
    longest = max(len(blocks) for _, _, blocks in sequences)
    tables = [[*blocks, *[0] * (longest - len(blocks))] for _, _, blocks in sequences]
    return AttentionBatch(*(_int32(table, device) for table in (chunks, tables, slots)))


def _int32(values: Sequence[object], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)
