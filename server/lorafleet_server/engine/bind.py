"""Binds an artifact to this pod's base: what space it needs, then its matrices into that space."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE, read_header, tensor_name
from lorafleet_adapters.refusal import Reason, Refusal, invalid, unsupported
from lorafleet_server.models.decoder import Decoder


@dataclass(frozen=True)
class Layout:
    modules: list[str]
    ranks: list[int]
    scales: list[float]
    sizes: list[int]  # of each module's A, then its B
    saved_copies: list[str]


def read_layout(path: Path, decoder: Decoder) -> Layout:
    """Checks each shape again, since the kernels trust the tables that come from here."""
    header, layout = read_header(path), Layout([], [], [], [], [])
    for module, parts in header.shapes.items():
        if unknown := set(parts) - {LOW_RANK_A, LOW_RANK_B, REPLACE}:
            raise unsupported(f"{module} has the primitive {min(unknown)}", "Upgrade the pods.")
        if parts.pop(REPLACE, None) is not None:
            layout.saved_copies.append(module)
        if not parts:
            continue
        outputs, inputs = decoder.linears.get(module, (None, None))
        rank = (*parts.get(LOW_RANK_A, ()), 0)[0]
        if parts != {LOW_RANK_A: (rank, inputs), LOW_RANK_B: (outputs, rank)}:
            message = f"the artifact's {module}, of shapes {parts}, does not fit this pod's base."
            raise Refusal(Reason.BASE_MODEL_MISMATCH, message)
        if module not in header.scales:
            raise invalid(f"the artifact has no scale for {module}.")
        layout.modules.append(module)
        layout.ranks.append(rank)
        layout.scales.append(header.scales[module])
        layout.sizes.extend(rank * width for width in reversed(decoder.linears[module]))
    return layout


@torch.inference_mode()
def fill(
    arena: Tensor, offsets: Sequence[int], path: Path, layout: Layout, decoder: Decoder
) -> None:
    """Runs off the engine's loop, on pages that no step reads yet."""
    with safe_open(path, "pt") as file:
        for module in layout.saved_copies:
            if not decoder.has_weight(module, file.get_tensor(tensor_name(module, REPLACE))):
                raise unsupported(f"this adapter's saved {module} differs from the base's")
        for index, module in enumerate(layout.modules):
            a, b = (file.get_tensor(tensor_name(module, part)) for part in (LOW_RANK_A, LOW_RANK_B))
            for start, matrix in zip(offsets[2 * index : 2 * index + 2], (a, b.T), strict=True):
                place = arena[start : start + matrix.numel()].view(matrix.shape).copy_(matrix)
                if arena.dtype == torch.float16 and not place.isfinite().all():
                    message = f"{module} has values too large for float16. Use another --dtype."
                    raise Refusal(Reason.LOAD_FAILED, message)
