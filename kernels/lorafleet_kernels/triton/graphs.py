"""Captures a function's launches as a CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

# Those whose capture failed. torch's allocator of pinned memory may keep pointers to them.
_failed: list[torch.cuda.CUDAGraph] = []


class CudaGraphs:
    """Captures functions as CUDA graphs.

    The graphs share one memory pool, so a function must write its results to tensors outside it.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # Even those that are not used: freeing one frees the cuBLAS workspace that all use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Callable[[], object]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._stream.wait_stream(torch.cuda.current_stream())
        # The outer context gives the stream back even if a failed capture does not.
        with torch.cuda.stream(self._stream):
            function()  # compiles, and makes cuBLAS's workspace, neither of which can be captured
            capturing = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
            try:
                with _uncollected(), capturing:
                    function()
            except Exception:
                self._recover_from(graph)
                raise
        return graph.replay

    def _recover_from(self, graph: torch.cuda.CUDAGraph) -> None:
        """Lets other captures go on after one that has failed.

        Up to torch 2.12, one that CUDA rejects leaves the allocators recording to its pool. No
        later capture could use that pool, and cached memory would never be given back.
        """
        _failed.append(graph)
        with contextlib.suppress(RuntimeError):  # torch has ended the recording itself
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        self._pool = torch.cuda.graph_pool_handle()  # pinned memory's recording cannot be ended


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Pauses garbage collection, since freeing an older graph or kernel spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
