"""Captures a function's launches as a CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch


class CudaGraphs:
    """Captures functions as CUDA graphs.

    The graphs share one memory pool, so a function must write its results to tensors outside it.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool: torch.cuda._POOL_HANDLE | None = None
        # Even those whose capture failed: freeing one frees the cuBLAS workspace that all use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Callable[[], object]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._stream.wait_stream(torch.cuda.current_stream())
        # The outer context gives the stream back even if a failed capture does not.
        with torch.cuda.stream(self._stream):
            function()  # compiles, and makes cuBLAS's workspace, neither of which can be captured
            with _uncollected(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                function()
        self._pool = graph.pool()
        return graph.replay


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
