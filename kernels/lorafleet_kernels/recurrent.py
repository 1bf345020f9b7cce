"""The tables that tell a recurrent layer's kernels which slots of its state a step uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorafleet_kernels.tables import TableWriter

ZEROS = -1  # as the slot to read, at the start of a sequence
MOST_ROUNDS = 2


class Segment(NamedTuple):
    """Consecutive tokens of one sequence: a row of a round's table."""

    first_token: int
    tokens: int
    read: int  # the slot with the state before them, or `ZEROS`
    write: int  # the slot for the state after them, which may be the same one


@dataclass(frozen=True)
class RecurrentBatch:
    """A step's segments, in rounds that a layer runs one after another into the same output.

    Most steps have one round. A sequence that leaves a copy of its state in mid-step goes on from
    that copy in the second.

    A round's rows are independent: several may read one slot, but none uses a slot that another
    writes. A slot that has never been written holds junk. A graph's padding rows have 0 tokens and
    must touch no slot, and its padding tokens are in no row.
    """

    rounds: tuple[Tensor, ...]  # each int32 [segments, 4]


def plan_recurrent(sequences: Sequence[Sequence[Segment]], writer: TableWriter) -> RecurrentBatch:
    """Builds the tables from each sequence's segments."""
    if bucket := writer.bucket:
        count, most = MOST_ROUNDS if bucket.has_prompts else 1, bucket.sequences
    else:
        count, most = max(map(len, sequences)), 0
    rounds = ([parts[n] for parts in sequences if n < len(parts)] for n in range(count))
    tables = [writer.put(rows, 4, most) for rows in rounds]
    return RecurrentBatch(tuple(filter(len, tables)))
