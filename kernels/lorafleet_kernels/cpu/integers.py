"""The layouts of weights that are multiplied in integers, by the modules in `src/integers/`."""

import importlib
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.cpu.records import WeightWithProduct
from lorafleet_kernels.weights import GROUP_STEP, FourBit, Int8

_UNSIGNED = -128  # the bit that, flipped, turns an int8 into the same plus 128 as an unsigned byte


class IntegerProducts:
    """Packs weights for one instruction set's products. ImportError if those were not built."""

    def __init__(self, variant: str) -> None:
        self._native = importlib.import_module(f"lorafleet_kernels.cpu._integers_{variant}")

    def pack(self, weight: Int8 | FourBit, bias: Tensor | None) -> WeightWithProduct:
        """Panels in which a 32-bit word has several inputs of one output."""
        outputs, inputs = weight.shape
        panel = self._native.PANEL_COLUMNS
        spare_rows = -outputs % panel
        if bias is not None:
            bias = functional.pad(bias.float(), (0, spare_rows))
        if isinstance(weight, FourBit):
            packed = four_bit_panels(weight, panel)
            return WeightWithProduct(packed, bias, outputs, inputs, self._native.FOUR_BIT)
        values = functional.pad(weight.values, (0, 0, 0, spare_rows)).bitwise_xor_(_UNSIGNED)
        panels = Int8(
            values.view(torch.int32).unflatten(0, (-1, panel)).mT.contiguous(),
            functional.pad(weight.scales, (0, spare_rows)),
            functional.pad(weight.input_scales, (0, values.shape[1] - inputs)),
        )
        return WeightWithProduct(panels, bias, outputs, inputs, self._native.EIGHT_BIT)


def four_bit_panels(weight: FourBit, panel: int) -> FourBit:
    """Each part as [panels, its rows, `panel`], which is how every native product reads it."""
    outputs, inputs = weight.shape
    words = functional.pad(weight.words, (0, 0, 0, -inputs % GROUP_STEP // 8))
    return replace(weight, words=words).map(
        lambda part: (
            functional.pad(part, (0, -outputs % panel))
            .unflatten(1, (-1, panel))
            .transpose(0, 1)
            .contiguous()
        )
    )


def int8_rows(panels: Int8, ids: Tensor, inputs: int) -> Tensor:
    """Rows of a packed int8 weight, in fp32."""
    panel = panels.values.shape[2]
    values = panels.values[ids // panel, :, ids % panel].contiguous().view(torch.int8)
    return Int8(values ^ _UNSIGNED, panels.scales[ids], panels.input_scales[:inputs]).dense()
