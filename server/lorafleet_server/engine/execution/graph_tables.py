"""A graph has fixed shapes and addresses, so its tables are views of one buffer."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lorafleet_kernels.tables import Bucket, TableWriter
from lorafleet_kernels.transfer import staged

T = TypeVar("T")
Place = tuple[NDArray[np.int32], Tensor]  # of one table, on the host and on the device

_ALIGNMENT = 4  # entries; off a multiple of 16 bytes, Triton would compile for a table again


class _Writer(TableWriter):
    def __init__(self, bucket: Bucket, device: torch.device, place: Callable[[int, int], Place]):
        super().__init__(device)
        self.bucket = bucket
        self._place = place

    def put(self, rows: ArrayLike, width: int, most: int = 0, padding: int = 0) -> Tensor:
        host, table = self._place(most, width)
        given = np.asarray(rows, np.int32).reshape(-1, width)
        host[: len(given)] = given
        host[len(given) :] = padding
        return table


class PaddingWriter(TableWriter):
    """Pads an eager step's tables as a graph's are."""

    def __init__(self, bucket: Bucket, device: torch.device) -> None:
        super().__init__(device)
        self.bucket = bucket

    def put(self, rows: ArrayLike, width: int, most: int = 0, padding: int = 0) -> Tensor:
        given = np.asarray(rows, np.int32).reshape(-1, width)
        spare = np.full((most - len(given), width), padding, np.int32)
        return super().put(np.concatenate([given, spare]), width)


Writers = Callable[[Bucket], TableWriter]  # all of which share one buffer


class GraphTables:
    """The tables of one graph. `plan_empty` plans a step with no spans, which gives their sizes."""

    def __init__(self, device: torch.device, plan_empty: Callable[[Writers], object]) -> None:
        self._device = device
        shapes: list[tuple[int, int]] = []

        def measure(rows: int, width: int) -> Place:
            shapes.append((rows, width))
            host = np.empty((rows, width), np.int32)
            return host, torch.from_numpy(host)

        plan_empty(lambda bucket: _Writer(bucket, device, measure))
        starts = np.cumsum([0, *(r * w + -(r * w) % _ALIGNMENT for r, w in shapes)]).tolist()
        host = np.zeros(starts[-1], np.int32)
        self._host = torch.from_numpy(host)
        self._buffer = torch.empty(len(host), dtype=torch.int32, device=device)
        self._places = [
            (host[at : at + r * w].reshape(r, w), self._buffer[at : at + r * w].view(r, w))
            for at, (r, w) in zip(starts, shapes, strict=False)
        ]

    def fill(self, plan: Callable[[Writers], T]) -> T:
        """Plans a step into the buffer, and starts its copy to the device."""
        places = iter(self._places)

        def take(rows: int, width: int) -> Place:
            place = next(places)
            assert place[0].shape == (rows, width), "a table's bound depends on the step"
            return place

        planned = plan(lambda bucket: _Writer(bucket, self._device, take))
        assert next(places, None) is None, "the number of tables depends on the step"
        self._buffer.copy_(staged(self._host, self._device), non_blocking=True)
        return planned
