"""A base model's weights, packed for the kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import Projection
from lorafleet_kernels.weights import FourBit, PackedWeight
from lorafleet_server.models.families.config import PRODUCTS, ModelConfig
from lorafleet_server.models.loading.checkpoint import Checkpoint


@dataclass(frozen=True)
class Product:
    """Modules that share an input. They are one layer, unless they were quantised unalike."""

    layers: list[PackedWeight]
    projection: Projection


@dataclass(frozen=True)
class Seat:
    """Where a module lies."""

    product: Product
    column: int  # its first, in the product's output
    layer: PackedWeight
    row: int  # its first, in that layer


class BaseWeights:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.shapes = config.shapes()
        self.module_numbers = {name: number for number, name in enumerate(config.linears())}
        self.seats: dict[str, Seat] = {}
        self._kernels = kernels
        self.gains = {
            name: checkpoint.plain(name).to(kernels.device).float() + config.family.gain_offset
            for name in config.norms()
        }
        self.layers = [
            {
                group: self._read(checkpoint, [f"layers.{layer}.{name}" for name in names])
                for group, names in PRODUCTS.items()
            }
            for layer in range(config.layers)
        ]
        self.embedding = self._pack(checkpoint.plain(EMBEDDING))
        head = self.embedding if config.tied_head else self._pack(*checkpoint.linear(HEAD))
        self.head = self._seat([HEAD], [head])
        checkpoint.finish()

    @property
    def nbytes(self) -> int:
        layers = [self.embedding, *(seat.layer for seat in self.seats.values())]
        return sum({id(layer): layer.weight.nbytes for layer in layers}.values())

    def rows(self, module: str, rows: slice) -> Tensor:
        """Of a linear module or the embedding, in fp32."""
        if module == EMBEDDING:
            return self._kernels.unpack(self.embedding, rows)
        seat = self.seats[module]
        return self._kernels.unpack(seat.layer, slice(seat.row + rows.start, seat.row + rows.stop))

    def bias(self, module: str) -> Tensor | None:
        seat = self.seats.get(module)
        if seat is None or seat.layer.bias is None:
            return None
        return seat.layer.bias[seat.row :][: self.shapes[module][0]].float()

    def _read(self, checkpoint: Checkpoint, names: list[str]) -> Product:
        read = [checkpoint.linear(name) for name in names]
        if (weight := _joined([weight for weight, _ in read])) is not None:
            biases = [bias for _, bias in read if bias is not None]
            read = [(weight, torch.cat(biases) if biases else None)]
        return self._seat(names, [self._pack(*weights) for weights in read])

    def _pack(self, weight: Tensor | FourBit, bias: Tensor | None = None) -> PackedWeight:
        return self._kernels.keep(self._kernels.pack(weight, bias))

    def _seat(self, names: list[str], layers: list[PackedWeight]) -> Product:
        widths = tuple(self.shapes[name][0] for name in names)
        product = Product(layers, Projection(self.module_numbers[names[0]], widths))
        for place, name in enumerate(names):
            column = sum(widths[:place])
            layer, row = (layers[0], column) if len(layers) == 1 else (layers[place], 0)
            self.seats[name] = Seat(product, column, layer, row)
        return product


def _joined(weights: list[Tensor | FourBit]) -> Tensor | FourBit | None:
    plain = [weight for weight in weights if isinstance(weight, Tensor)]
    packed = [weight for weight in weights if isinstance(weight, FourBit)]
    if plain:
        return None if packed else torch.cat(plain)
    return FourBit.joined(packed)
