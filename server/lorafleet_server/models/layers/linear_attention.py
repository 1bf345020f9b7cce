"""Linear attention by the gated delta rule, on slots of recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorafleet_kernels.delta_rule.interface import DeltaRule, DeltaWeights, Rounds
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import LayerCache, RecurrentSpec
from lorafleet_server.models.layers.linear import Linear
from lorafleet_server.models.layers.norm import Norm
from lorafleet_server.models.layers.parameter import Parameter


@dataclass(frozen=True)
class LinearAttention:
    """A `Mixer` that keeps a matrix for each head in place of keys and values, as in Qwen3.5."""

    qkvz: Linear
    ba: Linear  # apart, since quantised bases leave it in 16 bits
    out: Linear
    parameters: tuple[Parameter, ...]  # those of `DeltaWeights`, in its order
    norm: Norm
    rule: DeltaRule

    @property
    def cache_spec(self) -> RecurrentSpec:
        return RecurrentSpec(self.rule.shape.state_shapes)

    def __call__(
        self, x: Tensor, batch: ForwardBatch, cache: LayerCache, outputs_only: bool
    ) -> Tensor:
        assert isinstance(cache, tuple) and batch.recurrent
        adapters = batch.adapters
        rounds = self._with_weights(batch.recurrent.rounds, adapters)
        gain = self.norm.of(x, adapters)
        qkvz, ba = self.qkvz(x, adapters), self.ba(x, adapters)
        x = self.rule(qkvz, ba, cache, rounds, gain, self.norm.eps)
        if outputs_only:
            return self.out(x[batch.output_rows], batch.output_adapters)
        return self.out(x, adapters)

    def _with_weights(self, tables: Sequence[Tensor], adapters: AdapterBatch) -> Rounds:
        """The step's rounds. An adapter with weights of its own gets its own part of each."""
        base = DeltaWeights(*(parameter.value for parameter in self.parameters))
        apart = []
        for tokens, binding in adapters.overriding:
            if any(one.name in binding.overrides for one in self.parameters):
                own = (binding.overrides.get(one.name, one.value) for one in self.parameters)
                apart.append((tokens, DeltaWeights(*own)))
        rounds = []
        for rest in tables:
            for tokens, weights in apart:
                inside = (rest[:, 0] >= tokens.start) & (rest[:, 0] < tokens.stop)
                rounds.append((_only(rest, inside), weights))
                rest = _only(rest, ~inside)
            rounds.append((rest, base))
        return rounds


def _only(segments: Tensor, wanted: Tensor) -> Tensor:
    """The table with no tokens in its other rows. Dropping them would wait for the device."""
    segments = segments.clone()
    segments[:, 1] *= wanted
    return segments
