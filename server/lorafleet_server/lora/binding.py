"""Binds an artifact to this pod's base, in the room that its layout was given."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B
from lorafleet_adapters.modules import EMBEDDING
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_kernels.tables import NO_AFFINE
from lorafleet_kernels.transfer import beside_steps, staged
from lorafleet_kernels.weights import PackedWeight
from lorafleet_server.lora.artifact_file import ArtifactFile
from lorafleet_server.lora.change import Change
from lorafleet_server.lora.layout import Layout, Piece, change_of, own_gain
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.step import OwnEmbedding, OwnRows, OwnWeights

Offsets = Mapping[tuple[str, Piece], int]


@dataclasses.dataclass(frozen=True)
class Bound:
    places: Tensor  # this adapter's rows of the kernels' tables
    scales: Tensor
    max_rank: int
    own: OwnWeights | None


@torch.inference_mode()
def fill(arena: Tensor, offsets: Offsets, path: Path, layout: Layout, decoder: Decoder) -> Bound:
    """Runs off the engine's loop, on pages that no step reads yet."""
    binder, header = _Binder(arena, offsets, layout, decoder), layout.header
    file = ArtifactFile(path, header)
    with beside_steps(arena.device):
        for module in dict.fromkeys(module for module, _ in offsets):
            binder.bind(module, layout.parts(file, module))
    places, scales = [], []
    for module in decoder.weights.module_numbers:
        a, b, affine = (offsets.get((module, piece)) for piece in (Piece.A, Piece.B, Piece.AFFINE))
        in_floats = NO_AFFINE if affine is None else affine * arena.itemsize // 4
        places.append([a or 0, b or 0, layout.rank(module), in_floats])
        scales.append(header.scales.get(module, 0.0))
    own, max_rank = binder.own, max(1, *(place[2] for place in places))
    plain = not (own.embedding or own.gains or own.rows or header.vocab_size)
    return Bound(torch.tensor(places), torch.tensor(scales), max_rank, None if plain else own)


class _Binder:
    def __init__(self, arena: Tensor, offsets: Offsets, layout: Layout, decoder: Decoder) -> None:
        self.own = OwnWeights(layout.header.vocab_size or decoder.config.vocab_size)
        self._arena = arena
        self._offsets = offsets
        self._layout = layout
        self._decoder = decoder

    def bind(self, module: str, parts: dict[str, Tensor]) -> None:
        if module in self._decoder.weights.gains:
            gain = own_gain(parts, self._decoder)
            self.own.gains[module] = self._put(module, Piece.GAIN, gain)
            return
        change = change_of(module, parts, self._layout.header, self._decoder)
        if module == EMBEDDING:
            self.own.embedding = self._embedding(parts, change)
        else:
            self._linear(module, parts, change)

    def _linear(self, module: str, parts: dict[str, Tensor], change: Change) -> None:
        weights, dtype = self._decoder.weights, self._arena.dtype
        # The tables cover the base's outputs, of which a resized head has more or fewer.
        to_base_size = (0, weights.shapes[module][0] - change.size)
        input_factor = self._decoder.down_factor if module.endswith("down_proj") else 1
        if self._layout.rank(module):
            b = parts[LOW_RANK_B].T
            self._put(module, Piece.A, parts[LOW_RANK_A], dtype)
            self._put(
                module, Piece.B, functional.pad(b, to_base_size) if to_base_size[1] else b, dtype
            )
        if (module, Piece.AFFINE) in self._offsets:
            shift, base_bias = change.bias() * input_factor, weights.bias(module)
            gain = torch.ones_like(shift) if change.gain is None else change.gain
            if base_bias is not None:  # which the base's product has added before the gain
                shift = shift - gain * base_bias
            self._put(
                module, Piece.AFFINE, functional.pad(torch.stack([gain, shift]), to_base_size)
            )
        if (ids := self._layout.own_rows.get(module)) is not None:
            seat = weights.seats[module]
            rows = OwnRows(
                self._put(module, Piece.ROW_IDS, ids + seat.column),
                self._pack_rows(module, change, ids),
                self._put(module, Piece.ROW_BIAS, change.bias().cpu()[ids] * input_factor),
            )
            self.own.rows.setdefault(seat.product.projection.first_module, []).append(rows)

    def _embedding(self, parts: dict[str, Tensor], change: Change) -> OwnEmbedding:
        embedding, dtype = OwnEmbedding(), self._arena.dtype
        if (ids := self._layout.own_rows.get(EMBEDDING)) is not None:
            layer = self._pack_rows(EMBEDDING, change, ids)
            embedding.rows = self._put(EMBEDDING, Piece.ROW_IDS, ids), layer
        if LOW_RANK_A in parts:
            embedding.low_rank = (
                self._put(EMBEDDING, Piece.A, parts[LOW_RANK_A].T, dtype),
                self._put(EMBEDDING, Piece.B, parts[LOW_RANK_B].T, dtype),
                self._layout.header.scales[EMBEDDING],
            )
        if change.gain is not None:
            embedding.gain = self._put(EMBEDDING, Piece.GAIN, change.gain)
        return embedding

    def _pack_rows(self, module: str, change: Change, ids: Tensor) -> PackedWeight:
        values = change.weight if module == EMBEDDING else change.merged
        blocks = []
        for rows in change.blocks():
            if len(places := ids[(ids >= rows.start) & (ids < rows.stop)] - rows.start):
                blocks.append(values(rows).cpu()[places].to(self._arena.dtype))
        layer = self._decoder.kernels.pack(torch.cat(blocks))
        assert isinstance(layer.weight, Tensor)
        return dataclasses.replace(layer, weight=self._put(module, Piece.ROWS, layer.weight))

    def _put(
        self, module: str, piece: Piece, tensor: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        start = self._offsets[module, piece]
        room = self._arena[start : start + self._layout.sizes[module, piece]]
        place = room.view(dtype or tensor.dtype)[: tensor.numel()].view(tensor.shape)
        tensor = staged(tensor, place.device, place.dtype)
        place.copy_(tensor, non_blocking=True)
        held = tensor if tensor.dtype == place.dtype else place  # the host's needs no waiting for
        if place.dtype == torch.float16 and not held.isfinite().all():
            message = f"{module} has values too large for float16. Use another --dtype."
            raise Refusal(Reason.LOAD_FAILED, message)
        return place
