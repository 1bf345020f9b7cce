"""The decoder on one rank of several: it loads its shard, and sums two products in each layer."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.families.config import ModelConfig
from lorafleet_server.models.loading.checkpoint import Checkpoint, Weights
from lorafleet_server.models.shard import Shard
from lorafleet_server.models.step import Adapters
from lorafleet_server.models.weights import Product


class ShardedDecoder(Decoder):
    shard: Shard

    def __init__(self, config: ModelConfig, folder: Path, kernels: Kernels, shard: Shard) -> None:
        self.shard = shard
        super().__init__(config, folder, kernels)
        self._all_reduce: Callable[[Tensor], None] = lambda _: None
        numbers = self.weights.module_numbers
        self._summed = {number for module, number in numbers.items() if shard.inputs(module)}

    def connect(self, all_reduce: Callable[[Tensor], None]) -> None:
        """Until this, it runs alone: the made-up steps of a start differ from rank to rank."""
        self._all_reduce = all_reduce

    def _open(self, folder: Path) -> Checkpoint:
        return _ShardedCheckpoint(folder, self.shard)

    def _project(self, x: Tensor, product: Product, adapters: Adapters, more: int = 0) -> Tensor:
        y = super()._project(x, product, adapters, more)  # with this rank's part of each delta
        if product.projection.first_module in self._summed and len(y):
            self._all_reduce(y)
        return y


class _ShardedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, shard: Shard) -> None:
        super().__init__(folder, shard.whole)
        self._shard = shard

    def linear(self, module: str) -> Weights:
        return self._shard.cut_base(module, *super().linear(module))
