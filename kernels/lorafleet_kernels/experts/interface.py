"""The operations of a mixture of experts.

A token has one *row* for each expert that it chose, so row `token * top_k + j` is its j-th choice.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import NO_AFFINE, LoraWeights, Projection
from lorafleet_kernels.weights import PackedWeight

NO_ADAPTER = -1  # in `ExpertLora.slots`
NO_PAIR = -1  # in a directory, for an expert that the adapter leaves alone
NO_DIRECTORY = NO_AFFINE  # in its offset's place: every expert has the first A and the first B


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a choice of experts."""

    top_k: int
    sigmoid: bool = False  # whether scores are sigmoids, and not a softmax over all experts
    renormalise: bool = True  # whether the chosen scores are divided by their sum
    # Experts lie in equal groups, each worth its two best scores. Only the best groups may be used.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # of the weights, at the end


class Choice(NamedTuple):
    """Each token's experts. One that a stack lacks, such as another rank's, gives zeros."""

    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # float32 [tokens, top_k]


@dataclass(frozen=True)
class Gating:
    """An expert's activation: `g * sigmoid(alpha * g) * (u + offset)`, or with GELU's tanh form.

    `g` is the gate, capped at `limit`, and `u` is up, kept within `limit` on both sides.
    """

    gelu: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    offset: float = 0.0
    factor: float = 1.0  # on the result: below 1 where the last product would overflow fp16


@dataclass(frozen=True)
class ExpertStack:
    """One matrix for each expert, with any bias. A backend's subclass adds its own tables."""

    weights: Sequence[PackedWeight]  # each of which `Kernels.linear` and `unpack` take
    projection: Projection  # one module, or the gate and then up


@dataclass(frozen=True)
class ExpertLora:
    """Each token's adapter, and where adapters lie.

    A stack's module has a row in `weights.places`: the offset of the As, each [rank, in]; that of
    the Bs, each [rank, out]; the rank, or 0; and a directory's offset, in units of four bytes. The
    directory is int32 [experts, 2]: which of the As and of the Bs an expert has, or `NO_PAIR`.
    So an expert that is left alone takes no room, and a shared factor is held once.
    """

    weights: LoraWeights
    slots: Tensor  # int32 [tokens]
    max_rank: int  # no adapter's is higher


class ExpertKernels(ABC):
    """One backend's operations on experts. `choose_expert_kernels` picks the backend.

    All tensors are contiguous, and activations are in the `activation_dtype` of `kernels`.
    """

    name: str

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    @abstractmethod
    def stack(self, weights: Sequence[PackedWeight], projection: Projection) -> ExpertStack:
        """Gathers weights of one shape, which `kernels` has packed."""

    @abstractmethod
    def route(self, logits: Tensor, rule: Routing, bias: Tensor | None = None) -> Choice:
        """Chooses from logits of [tokens, experts]. Even NaN gives experts that exist.

        `bias` is fp32, of [experts] or [tokens, experts]. It is added to the scores for choosing,
        and left out of the weights.
        """

    @abstractmethod
    def project(
        self, x: Tensor, stack: ExpertStack, experts: Tensor, lora: ExpertLora | None
    ) -> Tensor:
        """Each row's product with its expert, and with its adapter's pair for that expert.

        `experts` is a `Choice`'s. `x` has a row for each token, or one for each of its choices.
        The result is [tokens * top_k, out].
        """

    @abstractmethod
    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        """The activation of rows that hold the gate and then up."""

    @abstractmethod
    def mix(
        self,
        x: Tensor,
        gate_up: ExpertStack,
        down: ExpertStack,
        gating: Gating,
        choice: Choice,
        lora: ExpertLora | None,
    ) -> Tensor:
        """`project`, `gate`, `project`, and the weighted sum of each token's rows."""
