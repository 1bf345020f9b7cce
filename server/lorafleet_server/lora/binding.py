"""Binds an artifact to a model in two stages: measure what it needs, then fill that room."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lorafleet_adapters.artifact import Header, read_header
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.shapes import check_artifact
from lorafleet_kernels.tables import NO_AFFINE
from lorafleet_kernels.transfer import beside_steps
from lorafleet_server.lora.arena import PAGE
from lorafleet_server.lora.artifact_file import ArtifactFile
from lorafleet_server.lora.batch import Binding
from lorafleet_server.lora.modules import AFFINE, A, B, ModuleLayout, Room, SavedModule, TableEntry
from lorafleet_server.lora.own_weights import BASE_GAIN, GAIN
from lorafleet_server.models.interface import Model

Offsets = Mapping[tuple[str, str], int]  # in the arena, by the keys of a layout's `sizes`


@dataclass
class AdapterLayout:
    """What an artifact needs of the arena."""

    header: Header
    modules: dict[str, ModuleLayout]
    sizes: dict[tuple[str, str], int]  # in the arena's elements, by module and tensor


@torch.inference_mode()
def measure(path: Path, model: Model) -> AdapterLayout:
    """Checks an artifact against the model, and asks each module what room it needs."""
    header, itemsize = read_header(path), model.kernels.dtype.itemsize
    check_artifact(header, model.spec.shapes(), "this pod's base")
    file = ArtifactFile(path, header)
    with beside_steps(model.kernels.device):
        modules = {
            name: model.modules.by_name[name].measure(SavedModule(name, header, file))
            for name in header.shapes
        }
    sizes = {
        (name, tensor): -(-size // itemsize)
        for name, module in modules.items()
        for tensor, size in module.sizes.items()
    }
    return AdapterLayout(header, modules, sizes)


@torch.inference_mode()
def fill(
    arena: Tensor, offsets: Offsets, path: Path, layout: AdapterLayout, model: Model
) -> Binding:
    """Has each module copy its part into the arena. No step may read those pages yet."""
    header, overrides = layout.header, {}
    file = ArtifactFile(path, header)
    with beside_steps(arena.device):
        for name, module in layout.modules.items():
            places = {
                tensor: arena.narrow(0, offsets[name, tensor], layout.sizes[name, tensor])
                for tensor in module.sizes
            }
            if not places:
                continue
            saved, room = SavedModule(name, header, file), Room(name, places)
            if (override := model.modules.by_name[name].bind(saved, module, room)) is not None:
                overrides[name] = override
    rows, scales = _table_rows(offsets, layout, model)
    pages = [offsets[n, GAIN] // PAGE if n in overrides else BASE_GAIN for n in model.modules.norms]
    return Binding(
        torch.tensor(rows),
        torch.tensor(scales),
        max_rank=max([1, *(row[2] for row in rows)]),
        vocab_size=header.vocab_size,
        overrides=overrides,
        gain_pages=np.array(pages, np.int32) if set(pages) - {BASE_GAIN} else None,
        changes_head=bool(header.vocab_size) or any(name == HEAD for name, _ in offsets),
        replaces_rows=bool(overrides.keys() - {HEAD, EMBEDDING} - model.modules.norms.keys()),
    )


def _table_rows(
    offsets: Offsets, layout: AdapterLayout, model: Model
) -> tuple[list[list[int]], list[float]]:
    """One for each numbered module, as `LoraWeights.places` and `scales` have them."""
    places, scales, itemsize = {}, {}, model.kernels.dtype.itemsize
    for name, module in layout.modules.items():
        entries = module.entries or {name: TableEntry(A, B, module.rank, AFFINE)}
        for numbered, entry in entries.items():
            a, b, last = (offsets.get((name, tensor)) for tensor in (entry.a, entry.b, entry.last))
            in_floats = NO_AFFINE if last is None else last * itemsize // torch.float32.itemsize
            places[numbered] = [a or 0, b or 0, entry.rank, in_floats]
            scales[numbered] = layout.header.scales.get(name, 0.0)
    names, untouched = model.modules.numbered, [0, 0, 0, NO_AFFINE]
    return [places.get(name, untouched) for name in names], [scales.get(n, 0.0) for n in names]
