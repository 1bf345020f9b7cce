"""The router of a mixture, which chooses each token's experts."""

from torch import Tensor

from lorafleet_kernels.experts.interface import Choice, Routing
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.layers.linear import Linear, pack
from lorafleet_server.models.layers.parameter import Parameter
from lorafleet_server.models.loading.weights import LinearWeights


class Router:
    """A linear layer with an output for each expert, and a rule for choosing by those.

    `bias` is added to the logits, and `correction` to the scores while experts are chosen.
    """

    def __init__(
        self,
        modules: Modules,
        name: str,
        weights: LinearWeights,
        rule: Routing,
        bias: Parameter | None = None,
        correction: Parameter | None = None,
    ) -> None:
        self._kernels = modules.expert_kernels
        self._rule = rule
        self._bias = bias
        self._correction = correction
        # Not quantised: it is small, and its errors would choose other experts.
        self._logits = Linear(modules, {name: pack(modules, weights, exact=True)})

    def __call__(self, x: Tensor, adapters: AdapterBatch) -> Choice:
        logits = self._logits(x, adapters)
        if self._bias:
            logits += self._bias.for_tokens(adapters, len(x))
        correction = self._correction.for_tokens(adapters, len(x)) if self._correction else None
        return self._kernels.route(logits, self._rule, correction)
