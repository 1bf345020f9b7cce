"""Reads weights of small floats: FP8, and FP4 as MXFP4 and NVFP4."""

import torch
from torch import Tensor

from lorafleet_kernels.coded.weight import Coded, Coding, from_e8m0
from lorafleet_kernels.weights import GROUP_STEP
from lorafleet_server.models.loading.coded import CodedWeight
from lorafleet_server.models.loading.groups import irregular_groups
from lorafleet_server.models.loading.weights import Settings, Tensors, Weight
from lorafleet_server.models.spec import ModelError

_USUAL_BLOCK = (128, 128)
_MX_GROUP = 32
_E4M3_NAN, _E8M0_NAN = 0x7F, 0xFF


def read_fp8(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """e4m3, with a scale for the tensor, or for each output, group or block."""
    codes = _take_e4m3(tensors, "weight", outputs, inputs)
    return CodedWeight(Coded(Coding.FP8, codes, *take_scales(tensors, outputs, inputs), inputs))


def read_mxfp4_blocks(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """MXFP4 as gpt-oss has it."""
    if inputs % _MX_GROUP:
        raise ModelError(f"{tensors.module} has {inputs} inputs, and MXFP4 needs a multiple of 32.")
    shape = outputs, inputs // _MX_GROUP
    codes = tensors.take("weight_blocks", *shape, _MX_GROUP // 2, dtype=torch.uint8).flatten(1)
    scales = _take_e8m0(tensors, "weight_scales", *shape)
    return CodedWeight(Coded(Coding.MXFP4, codes, scales, _MX_GROUP, inputs))


def read_fp4(tensors: Tensors, outputs: int, inputs: int, name: str) -> Weight:
    """NVFP4 or MXFP4, as ModelOpt and compressed-tensors have them. Their scales tell which."""
    codes = tensors.take(name, outputs, inputs // 2, dtype=torch.uint8)
    is_mx = tensors.peek("weight_scale").dtype == torch.uint8
    scales = (_take_e8m0 if is_mx else _take_e4m3)(tensors, "weight_scale", outputs, -1)
    size, left = divmod(inputs, scales.shape[1])
    if left or size % GROUP_STEP:
        raise irregular_groups(tensors, scales.shape[1], inputs)
    if is_mx:
        return CodedWeight(Coded(Coding.MXFP4, codes, scales, size, inputs))
    if name == "weight_packed":  # compressed-tensors stores the inverse
        overall = 1 / _take_number(tensors, "weight_global_scale")
    else:
        overall = _take_number(tensors, "weight_scale_2")
    of_outputs = overall.expand(outputs, 1)
    return CodedWeight(Coded(Coding.NVFP4, codes, scales, size, inputs, output_scales=of_outputs))


def take_scales(tensors: Tensors, outputs: int, inputs: int) -> tuple[Tensor, int]:
    """A module's `weight_scale`, as `by_group` gives it."""
    stored = tensors.peek("weight_scale")
    if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):
        grid = from_e8m0(_take_e8m0(tensors, "weight_scale", *stored.shape))
    else:
        grid = tensors.take("weight_scale", *stored.shape).float()
    return by_group(tensors, grid, outputs, inputs)


def by_group(tensors: Tensors, grid: Tensor, outputs: int, inputs: int) -> tuple[Tensor, int]:
    """Scales or zeros of any granularity as [outputs, groups], and a group's size."""
    if grid.dim() == 4 and grid.shape[1::2] == (1, 1):  # ModelOpt's blocks
        grid = grid[:, 0, :, 0]
    grid = grid.reshape(-1, 1) if grid.dim() < 2 else grid
    blocks = [
        (height, width)
        for height, width in _stated_blocks(tensors.settings)
        if grid.shape == (-(-outputs // height), -(-inputs // width))
    ]
    if grid.shape == (1, 1):
        blocks.append((outputs, inputs))
    elif grid.dim() == 2 and len(grid) == outputs and grid.numel() and not inputs % grid.shape[1]:
        blocks.append((1, inputs // grid.shape[1]))
    if not blocks:
        raise ModelError(
            f"{tensors.module} has scales of shape {list(grid.shape)} for a weight of "
            f"{[outputs, inputs]}, and config.json gives no blocks that fit them."
        )
    height, width = blocks[0]
    if grid.shape[1] == 1:
        width = inputs + -inputs % _USUAL_BLOCK[1]  # whole tiles, for a GPU
    if width % GROUP_STEP:
        raise irregular_groups(tensors, grid.shape[1], inputs)
    return grid.repeat_interleave(height, dim=0)[:outputs], width


def _stated_blocks(settings: Settings) -> list[tuple[int, int]]:
    """Shapes cannot tell a block's size, since the last blocks may be partial."""
    stated = [settings.get("weight_block_size")]
    for group in (settings.get("config_groups") or {}).values():
        stated.append((group.get("weights") or {}).get("block_structure"))
    if settings.get("quant_algo") == "FP8_PB_WO" and (size := settings.get("group_size")):
        stated.append((size, size))
    return [(block[0], block[1]) for block in stated if block] or [_USUAL_BLOCK]


def _take_number(tensors: Tensors, name: str) -> Tensor:
    return tensors.take(name, *[1] * tensors.peek(name).dim()).float().reshape(())


def _take_e4m3(tensors: Tensors, name: str, *shape: int) -> Tensor:
    codes = tensors.take(name, *shape, dtype=torch.float8_e4m3fn).view(torch.uint8)
    _refuse_nan(tensors, name, codes & _E4M3_NAN, _E4M3_NAN)
    return codes


def _take_e8m0(tensors: Tensors, name: str, *shape: int) -> Tensor:
    typed = tensors.peek(name).dtype == torch.float8_e8m0fnu
    stored = tensors.take(name, *shape, dtype=None if typed else torch.uint8).view(torch.uint8)
    _refuse_nan(tensors, name, stored, _E8M0_NAN)
    return stored


def _refuse_nan(tensors: Tensors, name: str, codes: Tensor, nan: int) -> None:
    """The kernels would read it as a large number, and answer wrongly with no sign of it."""
    if codes.max() == nan:
        raise ModelError(f"{tensors.module}.{name} has a NaN, so the checkpoint is damaged.")
