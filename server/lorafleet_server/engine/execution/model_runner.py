"""Runs spans through the model and its head, on the cache that it owns."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_kernels import slow_paths
from lorafleet_server.engine.cache.budget import Budget, cache_layout
from lorafleet_server.engine.execution.batch_builder import BatchBuilder
from lorafleet_server.engine.execution.cuda_graphs import DecodeGraphs, can_capture
from lorafleet_server.engine.execution.warmup import WarmUp
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora.residency import Residency
from lorafleet_server.models.batch import Span
from lorafleet_server.models.interface import Model

log = logging.getLogger(__name__)


class ModelRunner:
    """Runs the model on one device, from a CUDA graph where one fits and eagerly otherwise.

    Under tensor parallelism, each rank has one.
    """

    def __init__(
        self, model: Model, adapters: Residency, budget: Budget, settings: EngineSettings
    ) -> None:
        self.layout = cache_layout(model, settings)
        self.cache = self.layout.allocate(budget.kv_blocks, model.kernels.device)
        self._states = [state for state in self.cache if isinstance(state, dict)]
        self._model = model
        self._adapters = adapters
        self._builder = BatchBuilder(model.kernels, self.layout, adapters.weights, adapters.find)
        self.graphs = self._warm_up(budget, settings)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> Tensor:
        """The logits of the spans' outputs. The next call may overwrite them."""
        if self.graphs and self.graphs.covers(spans, self._adapters.find):
            return self.graphs.run(spans, self._adapters.find)
        batch = self._builder.build(spans)
        return self._model.head(self._model.forward(batch, self.cache), batch)

    def forget(self, request_id: int) -> None:
        """Drops a sequence's state."""
        for state in self._states:
            state.pop(request_id, None)

    @torch.inference_mode()
    def _warm_up(self, budget: Budget, settings: EngineSettings) -> DecodeGraphs | None:
        """Compiles all that a request could need, then captures graphs and checks them."""
        model, layout, weights = self._model, self.layout, self._adapters.weights
        if model.kernels.capture is None and model.kernels.device.type == "cpu":
            return None
        warm_up = WarmUp(model, layout, weights)
        warm_up.compile()
        if not can_capture(model, layout, settings):
            return None
        rows = min(settings.max_num_seqs, budget.kv_blocks // len(layout.windows))
        try:
            graphs = DecodeGraphs(model, layout, weights, self.cache, rows, budget.max_model_len)
            warm_up.check(graphs, self.cache)
        except Exception as error:  # drivers raise anything
            slow_paths.report("CUDA graphs", error)
            return None
        log.info(
            "Using CUDA graphs for up to %d rows, which passed their self-test.", graphs.sizes[-1]
        )
        return graphs
