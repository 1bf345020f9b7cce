"""The `Weight` of FP8, 8-bit integers, MXFP4, NVFP4 and NF4."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lorafleet_kernels.coded.selftest import pack_checked
from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.weights import PackedWeight
from lorafleet_server.models.loading.groups import cut_groups
from lorafleet_server.models.spec import ModelError


@dataclass(frozen=True)
class CodedWeight:
    """A `Weight` of codes, with a scale for each group of inputs."""

    values: Coded

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    def outputs(self, rows: slice) -> "CodedWeight":
        return CodedWeight(self.values.outputs(rows))

    def inputs(self, columns: slice, module: str) -> "CodedWeight":
        whole, per_byte = self.values, self.values.coding.per_byte
        size, groups = cut_groups(whole, columns, module)
        if columns.stop % per_byte:
            raise ModelError(f"{module} would be cut within a byte, at input {columns.stop}.")
        part = replace(
            whole,
            codes=whole.codes[:, columns.start // per_byte : columns.stop // per_byte],
            scales=whole.scales[:, groups],
            zeros=None if whole.zeros is None else whole.zeros[:, groups],
            group_size=size,
            in_features=columns.stop - columns.start,
        )
        return CodedWeight(part)

    def joined(self, others: Sequence["CodedWeight"]) -> "CodedWeight | None":
        joined = Coded.joined([weight.values for weight in (self, *others)])
        return None if joined is None else CodedWeight(joined)

    def dense(self) -> Tensor:
        return self.values.dense()

    def pack(self, kernels: Kernels, bias: Tensor | None) -> PackedWeight:
        if kernels.integer_products:
            raise ModelError(
                "--activation-dtype int8 is for a base that is stored in 4-bit integers, and this "
                "one has weights of another kind. Leave it out."
            )
        return pack_checked(kernels, self.values, bias)
