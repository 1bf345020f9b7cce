"""One rank's part of a model: some of each layer's heads, and some of its MLP's channels.

q, k, v, gate and up are cut by outputs. o and down are cut by inputs, so the ranks' results are
summed, and only the first rank adds a bias. Norms, the embedding and the head are whole on each.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from lorafleet_adapters.artifact import BIAS, LOW_RANK_A, LOW_RANK_BIAS, REPLACE
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.loading.weights import LinearWeights
from lorafleet_server.models.spec import ModelError

_WIDEST_STEP = 128  # channels; it is the usual 4-bit group, and a whole number of any GPU's tiles


@dataclass(frozen=True)
class Shard:
    """The part of `whole` that one of `size` ranks holds."""

    whole: DecoderConfig
    rank: int
    size: int

    def __post_init__(self) -> None:
        if not _divides(self.whole, self.size):
            sizes = [str(n) for n in range(1, self.whole.heads + 1) if _divides(self.whole, n)]
            raise ModelError(
                f"its {self.whole.heads} heads and {self.whole.kv_heads} KV heads cannot be shared "
                f"among {self.size} ranks. --tensor-parallel-size may be {', '.join(sizes)}."
            )

    @property
    def config(self) -> DecoderConfig:
        """The config of the narrower model that this rank runs."""
        heads, kv_heads, channels = self._heads, self._kv_heads, self._channels
        return replace(
            self.whole, heads=len(heads), kv_heads=len(kv_heads), intermediate_size=len(channels)
        )

    def outputs(self, module: str) -> slice | None:
        """This rank's outputs, if the module is cut by outputs."""
        match module.rpartition(".")[2]:
            case "q_proj":
                return _span(self._heads, self.whole.head_dim)
            case "k_proj" | "v_proj":
                return _span(self._kv_heads, self.whole.head_dim)
            case "gate_proj" | "up_proj":
                return _span(self._channels)
        return None

    def inputs(self, module: str) -> slice | None:
        """This rank's inputs, if the module is cut by inputs."""
        match module.rpartition(".")[2]:
            case "o_proj":
                return _span(self._heads, self.whole.head_dim)
            case "down_proj":
                return _span(self._channels)
        return None

    def cut_base(self, module: str, whole: LinearWeights) -> LinearWeights:
        """This rank's part of a module of the base."""
        weight, bias = whole
        if rows := self.outputs(module):
            return LinearWeights(weight.outputs(rows), None if bias is None else bias[rows])
        if columns := self.inputs(module):
            return LinearWeights(weight.inputs(columns, module), None if self.rank else bias)
        return whole

    def cut_adapter(self, module: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of an adapter's module.

        B is cut with the outputs and A with the inputs, so LoRA needs no all-reduce of its own.
        """
        if rows := self.outputs(module):
            return {name: t if name == LOW_RANK_A else t[rows] for name, t in parts.items()}
        if columns := self.inputs(module):
            return {
                name: tensor[:, columns] if name in (LOW_RANK_A, REPLACE) else tensor
                for name, tensor in parts.items()
                if not (self.rank and name in (BIAS, LOW_RANK_BIAS))
            }
        return parts

    @property
    def _heads(self) -> range:
        count = self.whole.heads // self.size
        return range(self.rank * count, (self.rank + 1) * count)

    @property
    def _kv_heads(self) -> range:
        """This rank's KV heads. If there are fewer than ranks, several ranks hold the same one."""
        first = self.rank * self.whole.kv_heads // self.size
        return range(first, first + max(1, self.whole.kv_heads // self.size))

    @property
    def _channels(self) -> range:
        """This rank's channels of the MLP, in whole steps, so ranks may differ by one step."""
        total, step = self.whole.intermediate_size, _WIDEST_STEP
        while step > 1 and total < step * self.size:
            step //= 2
        steps = -(-total // step)
        start, stop = (rank * steps // self.size * step for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, total))


def _divides(config: DecoderConfig, size: int) -> bool:
    return not config.heads % size and not (config.kv_heads % size and size % config.kv_heads)


def _span(units: range, width: int = 1) -> slice:
    return slice(units.start * width, units.stop * width)
