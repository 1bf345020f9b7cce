"""A step as a model is given it: the scheduler's spans, and the same tokens on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lorafleet_kernels.recurrent import RecurrentBatch
from lorafleet_kernels.tables import AttentionBatch
from lorafleet_server.lora.batch import AdapterBatch

# A count of tokens, the slot of the recurrent state before them, and the slot for that after them.
SlotUse = tuple[int, int, int]


class Span(NamedTuple):
    """One sequence's part of a step."""

    request_id: int  # the key of its `State`
    start: int  # the position of its first token here
    tokens: Sequence[int]
    prompt_length: int
    length: int  # of the whole sequence so far
    blocks: Sequence[Sequence[int]]  # by cache group; a model reads `ForwardBatch.attention`
    adapter: str | None
    output_count: int  # how many of its last tokens need logits: 0 in the midst of a prompt
    drafts: int = 0  # how many of its last tokens are guesses, which the sampler verifies
    slots: Sequence[SlotUse] = ()  # for its tokens in order; a model reads `ForwardBatch.recurrent`


@dataclass(frozen=True)
class ForwardBatch:
    """A step's tokens end to end, in the order of its spans."""

    spans: Sequence[Span]  # empty within a CUDA graph
    token_ids: Tensor
    positions: Tensor  # [tokens, 3]: each token's position, its prompt's length and its sequence's
    attention: Sequence[AttentionBatch | None]  # for each layer whose cache is paged or shared
    adapters: AdapterBatch
    output_rows: Tensor  # the indices of the tokens that need logits
    output_adapters: AdapterBatch  # the adapters of those tokens alone
    recurrent: RecurrentBatch | None = None  # if any layer has a `RecurrentSpec`
    # What one layer works out from the step for others to use, such as rotary angles.
    memo: dict[object, Any] = field(default_factory=dict)
