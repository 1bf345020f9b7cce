"""Copies to a GPU that the host does not wait for. On a CPU they are plain copies, or none."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor


def staged(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies to pinned memory, for an asynchronous upload. torch keeps it until that is done."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=True).copy_(tensor)


def upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Puts lists or an array on the device. `torch.tensor` would wait for all queued work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else staged(tensor, device).to(device, non_blocking=True)


@contextlib.contextmanager
def beside_steps(device: torch.device) -> Iterator[None]:
    """Runs the block's GPU work on a side stream while steps go on, and waits for it at the end."""
    if device.type == "cpu":
        yield
        return
    stream = _side_stream(device)
    # A step in flight may still use what is to be overwritten: an evicted adapter, or blocks that
    # the KV cache had borrowed.
    stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
