"""One rank's part of a model: some of each layer's heads, and some of its MLP's channels.

Each layer's plan says how its modules are cut. Those that are cut by inputs give partial results,
which the ranks sum, and only the first rank adds their bias. All other modules are whole on each.
"""

from torch import Tensor

from lorafleet_adapters.artifact import BIAS, LOW_RANK_A, LOW_RANK_BIAS, REPLACE
from lorafleet_server.models.cuts import Cut, Indivisible, Share
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.loading.weights import LinearWeights
from lorafleet_server.models.spec import ModelError

_UNCUT = Cut()


class Shard:
    """The part of a model that one of `size` ranks holds."""

    def __init__(self, config: DecoderConfig, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.share = Share(rank, size)
        try:
            self._cuts = config.cuts(self.share)
        except Indivisible as error:
            most = max((plan.heads for plan in config.attentions), default=size)
            sizes = ", ".join(str(n) for n in range(1, most + 1) if _divides(config, n))
            raise ModelError(f"{error} --tensor-parallel-size may be {sizes}.") from None

    def cut(self, module: str) -> Cut:
        """How the module is cut. One that is whole has neither outputs nor inputs there."""
        return self._cuts.get(module, _UNCUT)

    def inputs(self, module: str) -> slice | None:
        """This rank's inputs, if the module is cut by inputs."""
        return self.cut(module).inputs

    def cut_base(self, module: str, whole: LinearWeights) -> LinearWeights:
        """This rank's part of a linear module of the base."""
        (weight, bias), cut = whole, self.cut(module)
        if cut.outputs:
            first, *others = (weight.outputs(rows) for rows in cut.outputs)
            if (joined := first.joined(others) if others else first) is None:
                raise ModelError(f"{module} is stored in a way that ranks cannot share.")
            return LinearWeights(joined, None if bias is None else cut.rows(bias))
        if cut.inputs:
            return LinearWeights(weight.inputs(cut.inputs, module), None if self.rank else bias)
        return whole

    def cut_adapter(self, module: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of an adapter's module.

        B is cut with the outputs and A with the inputs, so LoRA needs no all-reduce of its own.
        """
        cut = self.cut(module)
        if cut.inputs:
            return {
                name: tensor[:, cut.inputs] if name in (LOW_RANK_A, REPLACE) else tensor
                for name, tensor in parts.items()
                if not (self.rank and name in (BIAS, LOW_RANK_BIAS))
            }
        return {name: t if name == LOW_RANK_A else cut.rows(t) for name, t in parts.items()}


def _divides(config: DecoderConfig, size: int) -> bool:
    try:
        config.cuts(Share(0, size))
    except Indivisible:
        return False
    return True
