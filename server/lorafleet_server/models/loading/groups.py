"""Groups of inputs that share a scale: how a checkpoint forms them, and how ranks cut them."""

import math

import torch
from torch import Tensor

from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.weights import GROUP_STEP, FourBit
from lorafleet_server.models.loading.weights import Tensors
from lorafleet_server.models.spec import ModelError


def read_groups(tensors: Tensors, count: int, inputs: int, index: str) -> tuple[int, Tensor | None]:
    """The size of a group, and the inputs sorted by group if the tensor `index` has them mixed."""
    in_turn = torch.arange(inputs)
    groups = in_turn // -(-inputs // count)
    if tensors.has(index):
        groups = tensors.take(index, inputs).long()
    size, order = int((groups == 0).sum()), groups.argsort(stable=True)
    size += -size % 32 if count == 1 else 0
    regular = size and torch.equal(groups[order], in_turn // size)
    if not regular or size % GROUP_STEP or -(-inputs // size) != count:
        raise irregular_groups(tensors, count, inputs)
    return size, None if torch.equal(order, in_turn) else order


def irregular_groups(tensors: Tensors, count: int, inputs: int) -> ModelError:
    """The refusal of groups that the kernels cannot take."""
    return ModelError(
        f"{tensors.module} has {count} groups for {inputs} inputs. They must be of one size, which "
        f"is a multiple of {GROUP_STEP}."
    )


def cut_groups(whole: FourBit | Coded, columns: slice, module: str) -> tuple[int, Tensor]:
    """The size of the groups in some of a weight's columns, and the old group of each.

    A cut within a group makes the groups smaller, with their scales and zeros repeated.
    """
    size = math.gcd(whole.group_size, columns.start)
    if whole.order is not None:
        raise ModelError(
            f"{module} was quantised in activation order (desc_act), so its inputs cannot be "
            "shared among ranks. Use a checkpoint without that, or --tensor-parallel-size 1."
        )
    if size % GROUP_STEP:
        raise ModelError(
            f"{module} would be cut at input {columns.start}, and quantised weights can be cut "
            f"only at a multiple of {GROUP_STEP}. Use a smaller --tensor-parallel-size."
        )
    return size, torch.arange(columns.start, columns.stop, size) // whole.group_size
