"""A step's tables for the Triton kernels.

Decode and prompts have a table each, and so each its own tiles, whatever else is in the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorafleet_kernels.tables import (
    CHUNK_TOKENS,
    AttentionBatch,
    Chunk,
    Entries,
    LoraBatch,
    LoraWeights,
    PagedSequences,
    Runs,
    TableWriter,
    adapter_chunks,
    cache_slots,
    cut,
)

PROMPT_CHUNK = 64  # tokens that share a load of an adapter's matrices, or of keys and values
# A span this short, such as a token with its drafts, attends as single tokens, since only their
# keys are split between programs. Spans take such rows while a step has spare ones.
SHORT_SPAN, SPARE_ROWS = 9, 64
FEWEST_KEYS = 128  # that are worth a split
# A graph's table has room for the worst step, and a program that finds only padding still costs
# time. So a launch has programs for the usual step, and they take further chunks in turn.
_DECODE_PROGRAMS, _SPARE_PROMPT_PROGRAMS = 64, 4


class LongRun(NamedTuple):
    """A prompt's tokens whose LoRA is left to torch's products.

    `places` and `scales` are the adapter's rows of `LoraWeights`, on the host.
    """

    tokens: slice
    places: Tensor
    scales: Tensor


@dataclass(frozen=True, kw_only=True)
class TritonLoraBatch(LoraBatch):
    """`chunks` has only the runs of up to `CHUNK_TOKENS` tokens."""

    prompt_chunks: Tensor  # like `chunks`, of up to `PROMPT_CHUNK` tokens
    long_runs: Sequence[LongRun]  # in their place, where torch takes the prompts


@dataclass(frozen=True, kw_only=True)
class TritonAttentionBatch(AttentionBatch):
    """`chunks` has only prompts, in up to `PROMPT_CHUNK` tokens."""

    # int32 [splits, 6]: a single token's chunk, which of its splits this is, and how many it has.
    splits: Tensor
    prompts: Sequence[Chunk]  # the tokens of `chunks` uncut and on the host, if torch may take them


def plan_lora(
    weights: LoraWeights,
    runs: Runs,
    max_rank: int,
    entries: Entries,
    writer: TableWriter,
    prompts_in_torch: bool,
) -> TritonLoraBatch | None:
    bucket = writer.bucket
    if not bucket and not any(count and slot is not None for count, slot in runs):
        return None
    short, long_runs, end = list(runs), [], 0
    long: list[tuple[int, int | None]] = [(count, None) for count, _ in runs]
    for index, (count, slot) in enumerate(runs):
        end += count
        if slot is None or count <= CHUNK_TOKENS or (bucket and not bucket.has_prompts):
            continue
        short[index] = count, None
        if prompts_in_torch and not bucket:
            long_runs.append(LongRun(slice(end - count, end), *entries[slot]))
        else:
            long[index] = count, slot
    most = bucket.sequences if bucket else 0
    chunks = writer.put(adapter_chunks(short, CHUNK_TOKENS), 3, most)
    most = _most_prompt_chunks(writer, shortest=CHUNK_TOKENS + 1)
    prompt_chunks = writer.put(adapter_chunks(long, PROMPT_CHUNK), 3, most)
    return TritonLoraBatch(
        weights, chunks, max_rank, prompt_chunks=prompt_chunks, long_runs=long_runs
    )


def plan_attention(
    sequences: PagedSequences, writer: TableWriter, prompts_in_torch: bool, spare_splits: int
) -> TritonAttentionBatch:
    singles: list[Chunk] = []
    prompts: list[Chunk] = []
    token, spare = 0, SPARE_ROWS
    for position, count, table in sequences.spans:
        if count == 1:
            singles.append((token, 1, position, table))
        elif count <= min(SHORT_SPAN, spare + 1):
            singles += cut((token, count, position, table), 1)
            spare -= count - 1
        else:
            prompts.append((token, count, position, table))
        token += count
    chunks = [chunk for prompt in prompts for chunk in cut(prompt, PROMPT_CHUNK)]
    bucket = writer.bucket
    most = min(bucket.tokens, bucket.sequences + SPARE_ROWS) + spare_splits if bucket else 0
    return TritonAttentionBatch(
        writer.put(chunks, 4, _most_prompt_chunks(writer, shortest=2)),
        sequences,
        cache_slots(sequences, writer),
        splits=writer.put(share_splits(singles, spare_splits), 6, most),
        prompts=prompts if prompts_in_torch and not bucket else (),
    )


def share_splits(singles: Sequence[Chunk], spare: int) -> list[tuple[int, ...]]:
    """Gives each token one split, and shares `spare` more by length, so that all end together."""
    keys = [position + 1 for _, _, position, _ in singles]
    share = max(FEWEST_KEYS, -(-sum(keys) // max(1, spare)))
    counts = (-(-length // share) for length in keys)
    return [
        (*chunk, split, count)
        for chunk, count in zip(singles, counts, strict=True)
        for split in range(count)
    ]


def decode_programs(chunks: Tensor) -> int:
    """How many programs share a table of short chunks."""
    return min(len(chunks), _DECODE_PROGRAMS)


def prompt_programs(chunks: Tensor, tokens: int) -> int:
    """How many programs share the prompts' chunks, in a step of so many tokens."""
    return min(len(chunks), tokens // PROMPT_CHUNK + _SPARE_PROMPT_PROGRAMS)


def _most_prompt_chunks(writer: TableWriter, shortest: int) -> int:
    """The rows of a graph's table for prompts that have at least `shortest` tokens each."""
    if not (bucket := writer.bucket) or not bucket.has_prompts:
        return 0
    return min(bucket.most_chunks(PROMPT_CHUNK), bucket.tokens // shortest)
