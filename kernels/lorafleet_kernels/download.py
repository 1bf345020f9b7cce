"""Copies from a GPU that the host waits for only when it needs them. On a CPU there are none."""

import torch
from torch import Tensor


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host. It may be read once a later `Fence` has been waited for."""
    if tensor.is_cpu:
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


class Fence:
    """Marks the work that has been launched so far. Waiting for it waits for nothing later."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device.type == "cpu" else torch.cuda.Event()
        if self._event:
            self._event.record()

    def is_reached(self) -> bool:
        """Whether that work is done."""
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """Returns once that work is done."""
        if self._event:
            self._event.synchronize()
