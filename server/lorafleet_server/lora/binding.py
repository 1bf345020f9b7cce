"""Binds an artifact to a model in two stages: measure what it needs, then fill that room."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lorafleet_adapters.artifact import Header, read_header
from lorafleet_adapters.modules import HEAD
from lorafleet_adapters.shapes import check_artifact
from lorafleet_kernels.tables import NO_AFFINE
from lorafleet_kernels.transfer import beside_steps
from lorafleet_server.lora.arena import PAGE
from lorafleet_server.lora.artifact_file import ArtifactFile
from lorafleet_server.lora.batch import Binding
from lorafleet_server.lora.modules import AFFINE, A, B, ModuleLayout, Room, SavedModule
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
    rows, scales = [], []  # one for each module, as `LoraWeights.places` and `scales` have them
    for name in model.modules.numbered:
        a, b, affine = (offsets.get((name, tensor)) for tensor in (A, B, AFFINE))
        in_floats = (
            NO_AFFINE if affine is None else affine * arena.itemsize // torch.float32.itemsize
        )
        rows.append([a or 0, b or 0, 0 if a is None else layout.modules[name].rank, in_floats])
        scales.append(header.scales.get(name, 0.0))
    pages = [offsets[n, GAIN] // PAGE if n in overrides else BASE_GAIN for n in model.modules.norms]
    return Binding(
        torch.tensor(rows),
        torch.tensor(scales),
        max_rank=max([1, *(row[2] for row in rows)]),
        vocab_size=header.vocab_size,
        overrides=overrides,
        gain_pages=np.array(pages, np.int32) if set(pages) - {BASE_GAIN} else None,
        changes_head=bool(header.vocab_size) or any(name == HEAD for name, _ in offsets),
        replaces_rows=any(name != HEAD and name in model.modules.numbered for name in overrides),
    )
