"""How tensor parallelism divides a module: each rank's share of some units, and the cut for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_server.models.spec import ModelError

_WIDEST_STEP = 128  # channels; it is the usual 4-bit group, and a whole number of any GPU's tiles


class Indivisible(ModelError):
    """A layer cannot be shared among that many ranks."""


@dataclass(frozen=True)
class Share:
    """One of `size` ranks."""

    rank: int
    size: int

    def equal(self, count: int, what: str) -> range:
        """Its units, of which every rank must have as many. `what` names them in an error."""
        if count % self.size:
            raise Indivisible(f"its {count} {what} cannot be shared among {self.size} ranks.")
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def equal_or_repeated(self, count: int, what: str) -> range:
        """The same, but if there are fewer units than ranks, several ranks hold the same one."""
        if self.size % count:
            return self.equal(count, what)
        first = self.rank * count // self.size
        return range(first, first + 1)

    def channels(self, total: int) -> range:
        """Its channels of an MLP, in whole steps, so ranks may differ by one step."""
        step = _WIDEST_STEP
        while step > 1 and total < step * self.size:
            step //= 2
        steps = -(-total // step)
        start, stop = (rank * steps // self.size * step for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, total))


WHOLE = Share(0, 1)


@dataclass(frozen=True)
class Cut:
    """A rank's part of a module: some spans of its outputs, or one span of its inputs.

    The outputs of a tensor that is not a matrix are its first dimension.
    """

    outputs: tuple[slice, ...] = ()
    inputs: slice | None = None

    def rows(self, whole: Tensor) -> Tensor:
        """This rank's outputs, end to end."""
        parts = [whole[rows] for rows in self.outputs] or [whole]
        return torch.cat(parts) if parts[1:] else parts[0]


def span(units: range, width: int = 1, start: int = 0) -> slice:
    """The channels of some units of `width` channels each, the first of which is at `start`."""
    return slice(start + units.start * width, start + units.stop * width)
