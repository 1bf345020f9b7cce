"""What an artifact needs of the arena. It is read off the engine's loop, before any is taken."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import torch
from torch import Tensor

from lorafleet_adapters import artifact
from lorafleet_adapters.artifact import LOW_RANK_A, REPLACE, ROWS, Header
from lorafleet_adapters.modules import EMBEDDING
from lorafleet_adapters.shapes import check_artifact
from lorafleet_kernels.transfer import beside_steps
from lorafleet_server.lora.artifact_file import ArtifactFile
from lorafleet_server.lora.change import SQUARES, Base, Change
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.shard import Shard

_AFFINE_PARTS = {artifact.MAGNITUDE, artifact.BIAS, artifact.LOW_RANK_BIAS}


class Piece(Enum):
    A = auto()
    B = auto()
    AFFINE = auto()
    GAIN = auto()  # of a norm, or of the embedding
    ROW_IDS = auto()
    ROWS = auto()
    ROW_BIAS = auto()


@dataclass
class Layout:
    header: Header
    shard: Shard | None = None
    own_rows: dict[str, Tensor] = field(default_factory=dict)
    sizes: dict[tuple[str, Piece], int] = field(default_factory=dict)  # in the arena's elements
    # For DoRA on a module whose inputs are cut: this rank's `Change.squares`, and later their sum.
    squares: dict[str, Tensor] = field(default_factory=dict)

    def parts(self, file: ArtifactFile, module: str) -> dict[str, Tensor]:
        parts = file.parts(module)
        if module in self.squares:
            parts[SQUARES] = self.squares[module]
        return parts if self.shard is None else self.shard.cut_adapter(module, parts)

    def rank(self, module: str) -> int:
        return self.header.shapes[module][LOW_RANK_A][0] if (module, Piece.A) in self.sizes else 0


def change_of(module: str, parts: dict[str, Tensor], header: Header, decoder: Decoder) -> Change:
    weights, device = decoder.weights, decoder.kernels.device
    shape, bias = weights.shapes[module], weights.bias(module)
    base = Base(lambda rows: weights.rows(module, rows), bias, shape, device)
    return Change(module, parts, header, base)


def own_gain(parts: dict[str, Tensor], decoder: Decoder) -> Tensor:
    return parts[REPLACE].to(decoder.kernels.device).float() + decoder.config.family.gain_offset


@torch.inference_mode()
def read_layout(path: Path, decoder: Decoder) -> Layout:
    """Saved weights are compared with the base's here, and only what differs takes room."""
    layout = Layout(artifact.read_header(path), decoder.shard)
    header, weights, kernels = layout.header, decoder.weights, decoder.kernels
    whole = decoder.shard.whole.shapes() if decoder.shard else weights.shapes
    check_artifact(header, whole, "this pod's base")
    file = ArtifactFile(path, header)
    with beside_steps(kernels.device):
        for module, shapes in header.shapes.items():
            if module in weights.gains:
                gain = own_gain(layout.parts(file, module), decoder)
                sizes = {} if gain.equal(weights.gains[module]) else {Piece.GAIN: gain.nbytes}
            else:
                if REPLACE in shapes or ROWS in shapes:
                    change = change_of(module, layout.parts(file, module), header, decoder)
                    if len(ids := change.own_rows(kernels.dtype)):
                        layout.own_rows[module] = ids
                if artifact.MAGNITUDE in shapes and layout.shard and layout.shard.inputs(module):
                    change = change_of(module, layout.parts(file, module), header, decoder)
                    layout.squares[module] = change.squares().cpu()
                sizes = _bytes_of(module, layout, decoder)
            for piece, size in sizes.items():
                layout.sizes[module, piece] = -(-size // kernels.dtype.itemsize)
    return layout


def _bytes_of(module: str, layout: Layout, decoder: Decoder) -> dict[Piece, int]:
    parts, kernels = layout.header.shapes[module], decoder.kernels
    outputs, inputs = shape = decoder.weights.shapes[module]
    adapted_rows = layout.header.adapted_shape(module, shape)[0]
    sizes, own = {}, len(layout.own_rows.get(module, ()))
    if own:
        sizes = {Piece.ROW_IDS: 8 * own, Piece.ROWS: kernels.packed_bytes(own, inputs)}
    if module == EMBEDDING:
        inputs, outputs = adapted_rows, inputs
    elif own:
        sizes[Piece.ROW_BIAS] = 4 * own
        if own == adapted_rows:  # the rest is folded into those
            return sizes
    if LOW_RANK_A in parts:
        row = parts[LOW_RANK_A][0] * kernels.dtype.itemsize
        sizes |= {Piece.A: row * inputs, Piece.B: row * outputs}
    if _AFFINE_PARTS & set(parts):
        sizes |= {Piece.GAIN: 4 * outputs} if module == EMBEDDING else {Piece.AFFINE: 8 * outputs}
    return sizes
