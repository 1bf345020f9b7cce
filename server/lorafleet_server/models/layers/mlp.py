"""The gated MLP."""

from dataclasses import dataclass

from torch import Tensor

from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.layers.linear import Linear


@dataclass(frozen=True)
class GatedMlp:
    """A `FeedForward` that is `down(activation(gate(x)) * up(x))`, with SiLU or GELU."""

    gate_up: Linear
    down: Linear
    gelu: bool

    def __call__(self, x: Tensor, adapters: AdapterBatch) -> Tensor:
        # Below 1 only where the last product would overflow fp16.
        scale = self.down.input_scale
        x = self.down.kernels.gate(self.gate_up(x, adapters), self.gelu, scale)
        y = self.down(x, adapters)
        return y if scale == 1 else y.float() / scale
