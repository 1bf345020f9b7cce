"""What a layer of linear attention asks of a backend."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

LENGTH_EPS = 1e-6  # under the root of q's and k's lengths; compiled into the native kernels too


class Columns(NamedTuple):
    """Where a part lies in a projection's output: key head h has it from `first + h * stride`."""

    first: int
    stride: int


@dataclass(frozen=True)
class DeltaShape:
    """A layer's heads. Each key head serves a group of neighbouring value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    interleaved: bool = False  # projections go key head by key head, and not part by part

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution, which always has all of q, then all of k, then all of v."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """One slot: the convolution's last inputs, and each value head's matrix.

        The order of the numbers within each is the backend's own.
        """
        return (self.taps - 1, self.channels), (self.value_heads, self.key_dim, self.value_dim)

    @functools.cached_property
    def columns(self) -> dict[str, Columns]:
        """Where q, k, v and z lie in the first projection, and b and a in the second."""
        values, found = self.group * self.value_dim, {}
        for widths in (
            {"q": self.key_dim, "k": self.key_dim, "v": values, "z": values},
            {"b": self.group, "a": self.group},
        ):
            first = 0
            for part, width in widths.items():
                found[part] = Columns(first, sum(widths.values()) if self.interleaved else width)
                first += width if self.interleaved else width * self.key_heads
        return found


class DeltaWeights(NamedTuple):
    """A layer's small weights, in fp32."""

    conv: Tensor  # [taps, channels], with the newest input's tap last
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]


State = tuple[Tensor, ...]  # each [slots, *shape], by `DeltaShape.state_shapes`
# Tables of segments, as in `RecurrentBatch.rounds`, each with the weights that its segments take.
Rounds = Sequence[tuple[Tensor, DeltaWeights]]


class DeltaRule(Protocol):
    """One backend's kernel, for layers of one shape. `choose_delta_rule` picks the backend."""

    shape: DeltaShape

    def __call__(
        self, qkvz: Tensor, ba: Tensor, state: State, rounds: Rounds, gain: Tensor, eps: float
    ) -> Tensor:
        """Runs the convolution, the rule and the gated norm, and gives [tokens, `value_width`].

        The norm's gain is fp32, and either one vector or a vector for each token. A token that is
        in no segment gets junk.
        """
