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
        # A pool ends with its last graph, and its handle cannot be used again.
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, function: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # The outer context gives the stream back even if a failed capture does not.
        with torch.cuda.stream(self._stream):
            function()  # compiles, and makes cuBLAS's workspace, neither of which can be captured
            with _uncollected(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                function()
        if self._first is None:
            self._first, self._pool = graph, graph.pool()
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
