"""The layout of `Coded` weights, which the modules in `src/coded/` multiply by."""

import importlib
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.cpu.records import WeightWithProduct
from lorafleet_kernels.weights import GROUP_STEP


def pack_coded(variant: str, weight: Coded, bias: Tensor | None) -> WeightWithProduct:
    """Each part as [panels, its columns, PANEL_COLUMNS]. ImportError if that was not built."""
    native = importlib.import_module(f"lorafleet_kernels.cpu._coded_{variant}")
    (outputs, inputs), panel = weight.shape, native.PANEL_COLUMNS
    if spare_inputs := -inputs % GROUP_STEP:
        padding = (0, spare_inputs // weight.coding.per_byte)
        weight = replace(weight, codes=functional.pad(weight.codes, padding))

    def in_panels(part: Tensor) -> Tensor:
        whole = functional.pad(part, (0, 0, 0, -outputs % panel)) if outputs % panel else part
        return whole.reshape(-1, panel, whole.shape[1]).mT.contiguous()

    if bias is not None:
        bias = functional.pad(bias.float(), (0, -outputs % panel))
    product = getattr(native, weight.coding.name)
    return WeightWithProduct(weight.map(in_panels), bias, outputs, inputs, product)


def coded_rows(panels: Coded, start: int, stop: int) -> Tensor:
    """Consecutive rows of a packed weight, in fp32."""
    panel = panels.codes.shape[2]
    rows = panels.map(lambda part: part[start // panel : -(-stop // panel)].mT.flatten(0, 1))
    rows = replace(rows, codes=rows.codes[:, : rows.in_features // rows.coding.per_byte])
    return rows.dense()[start % panel :][: stop - start]
