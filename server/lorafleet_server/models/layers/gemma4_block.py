"""Gemma 4's block, which has more branches than a `Block`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import LayerCache, SharedSpec
from lorafleet_server.models.layers.block import Block
from lorafleet_server.models.layers.experts import Experts
from lorafleet_server.models.layers.layer_inputs import InputGate
from lorafleet_server.models.layers.norm import Gain, Norm
from lorafleet_server.models.layers.router import Router


@dataclass(frozen=True)
class ExpertsBeside:
    """Experts that run beside a block's MLP. They and their router each norm the residual."""

    router_norm: Norm
    router: Router
    expert_scales: Gain
    experts: Experts
    input_norm: Norm
    output_norms: tuple[Norm, Norm]  # of the MLP's output, and of the experts'

    def __call__(self, residual: Tensor, dense: Tensor, adapters: AdapterBatch) -> Tensor:
        """Their output plus the MLP's, which is `dense`."""
        x = self.input_norm.after_adding(residual, None, adapters)
        routed = self.router_norm(residual, adapters).mul_(residual.shape[1] ** -0.5)
        choice = self.router(routed.to(x.dtype), adapters)
        scales = self.expert_scales.of(x, adapters).expand(len(x), -1)
        # Clamped, since a simulated capture runs torch's operations before any kernel has.
        ids = choice.experts.long().clamp_(0, scales.shape[1] - 1)
        weights = choice.weights * scales.gather(1, ids)
        y = self.experts(x, choice._replace(weights=weights), adapters)
        return self.output_norms[0](dense, adapters).add_(self.output_norms[1](y, adapters))


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    """It ends by scaling the whole residual, so it returns no `delta`.

    The blocks that read an earlier one's cache come last. Nothing that they compute is kept, so
    they are given only the output rows, which spares a prompt most of their work.
    """

    scalar: Gain
    experts: ExpertsBeside | None
    input_gate: InputGate | None

    def __call__(
        self,
        residual: Tensor,
        delta: Tensor | None,
        batch: ForwardBatch,
        cache: LayerCache,
        outputs_only: bool = False,
    ) -> tuple[Tensor, None]:
        reads_only = isinstance(self.mixer.cache_spec, SharedSpec)
        if not len(residual):
            return residual, None
        adapters = batch.output_adapters if reads_only else batch.adapters
        x = self._input(0, residual, delta, adapters)
        if reads_only:  # attention's tables are for all of the step's tokens
            x = x[_output_places(batch)]
        delta = self.mixer(x, batch, cache, outputs_only or reads_only)
        if outputs_only:
            residual, adapters = residual[batch.output_rows], batch.output_adapters
            if not len(residual):
                return residual, None
        x = self._input(1, residual, self._output(0, delta, adapters), adapters)
        delta = self.mlp(x, adapters)
        if self.experts:
            delta = self.experts(residual, delta, adapters)
        residual += self._output(1, delta, adapters)
        if self.input_gate:
            residual += self.input_gate(residual, batch, adapters, outputs_only or reads_only)
        return residual.mul_(self.scalar.of(residual, adapters)), None


def _output_places(batch: ForwardBatch) -> Tensor:
    """Each token's place among the output rows. One that is not among them gets the last."""
    places: Tensor | None = batch.memo.get(_output_places)
    if places is None:
        rows = batch.output_rows
        places = batch.memo[_output_places] = torch.full_like(batch.token_ids, len(rows) - 1)
        # The least, since a graph's padding rows name a token again after its real row has.
        places.scatter_reduce_(0, rows, torch.arange(len(rows), device=rows.device), "amin")
    return places
