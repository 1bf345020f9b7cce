"""Long-lived tensors on huge pages, where Linux has them.

A decode step reads far more memory than the TLB covers in small pages, and a new KV block would
take a fault for each of its own.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 256 << 20  # of addresses; only the pages that are written take memory
_ALIGNMENT = 64


def lasting(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates as `torch.empty` does, but on huge pages if the tensor is large enough."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:  # torch's own failure is a RuntimeError
        raise RuntimeError(f"cannot allocate {size:,} bytes of memory: {error}") from None
    whole = torch.frombuffer(pages, dtype=torch.uint8)
    skip = -whole.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel that was built without them
        # Not the tail, or a cache of many small tensors would take twice its budget.
        pages.madvise(mmap.MADV_HUGEPAGE, skip, size - size % _HUGE_PAGE)
    return whole[skip:][:size].view(dtype).view(shape)


class Slabs:
    """Lays tensors side by side, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if size > len(self._room):
            self._room = lasting((max(size, _SLAB_BYTES),), torch.uint8, tensor.device)
        place, self._room = self._room[: tensor.nbytes], self._room[size:]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
