"""The operations on experts for a GPU. None reads a tensor on the host, so a graph holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorafleet_kernels import slow_paths
from lorafleet_kernels.experts import triton_pointwise, triton_products, triton_routing
from lorafleet_kernels.experts.interface import Choice, ExpertLora, ExpertStack, Gating, Routing
from lorafleet_kernels.experts.reference import ReferenceExperts
from lorafleet_kernels.experts.triton_routing import Groups
from lorafleet_kernels.selftest import compare
from lorafleet_kernels.tables import MATRIX_ALIGNMENT, LoraWeights, Projection
from lorafleet_kernels.triton import weight_tiles
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_kernels.weights import Matrix, PackedWeight


@dataclass(frozen=True)
class JoinedStack(ExpertStack):
    """Its `weights` are views of one matrix, which has the experts' rows end to end."""

    matrix: Matrix
    bias: Tensor | None  # [experts, outputs]


class TritonExperts(ReferenceExperts):
    """The backend for NVIDIA GPUs. Tests also run it on a CPU, in Triton's interpreter."""

    name = "triton"

    def __init__(self, kernels: TritonKernels) -> None:
        super().__init__(kernels)
        self._wide = kernels.tensor_cores and kernels.dtype.itemsize == 2
        self._checked: set[object] = set()
        # Tables that are never read, so that a step with no adapter takes the same kernel.
        arena = torch.zeros(MATRIX_ALIGNMENT, dtype=kernels.dtype, device=kernels.device)
        places, scales = arena.new_zeros(1, 1, 4, dtype=torch.int64), arena.new_zeros(1, 1).float()
        self._no_lora = ExpertLora(LoraWeights(arena, places, scales), scales[0].int(), 0)

    def stack(self, weights: Sequence[PackedWeight], projection: Projection) -> ExpertStack:
        """Weights that the grouped product cannot read are left to the reference."""
        cause: Exception | str = "The experts are stored unalike, or each reorders its inputs."
        if (matrix := weight_tiles.stack([one.weight for one in weights])) is not None:
            joined = _joined(matrix, weights, projection)
            try:
                self._check_format(joined)
            except Exception as error:  # compilers and drivers raise anything
                cause = error
            else:
                return joined
        slow_paths.report("the experts' grouped product", cause)
        self.kernels.capture = None
        return super().stack(weights, projection)

    def route(self, logits: Tensor, rule: Routing, bias: Tensor | None = None) -> Choice:
        return triton_routing.route(logits, rule, bias)

    def project(
        self, x: Tensor, stack: ExpertStack, experts: Tensor, lora: ExpertLora | None
    ) -> Tensor:
        if not isinstance(stack, JoinedStack):
            return super().project(x, stack, experts, lora)
        y = x.new_zeros(experts.numel(), stack.weights[0].out_features)
        return self._multiply(y, x, stack, self._group(experts, stack), lora)

    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return triton_pointwise.gate(gate_up, gating)

    def mix(
        self,
        x: Tensor,
        gate_up: ExpertStack,
        down: ExpertStack,
        gating: Gating,
        choice: Choice,
        lora: ExpertLora | None,
    ) -> Tensor:
        if not isinstance(gate_up, JoinedStack) or not isinstance(down, JoinedStack):
            return super().mix(x, gate_up, down, gating, choice, lora)
        groups, rows = self._group(choice.experts, down), choice.experts.numel()
        y = x.new_empty(rows, gate_up.weights[0].out_features)
        y = self.gate(self._multiply(y, x, gate_up, groups, lora), gating)
        y = self._multiply(x.new_empty(rows, down.weights[0].out_features), y, down, groups, lora)
        return triton_pointwise.weighted_sum(y, choice, len(down.weights))

    def _group(self, chosen: Tensor, stack: JoinedStack) -> Groups:
        (tokens, top_k), experts = chosen.shape, len(stack.weights)
        rows = triton_products.tile_rows(tokens, top_k, experts, self._wide)
        return triton_routing.group(chosen, experts, rows)

    def _multiply(
        self, y: Tensor, x: Tensor, stack: JoinedStack, groups: Groups, lora: ExpertLora | None
    ) -> Tensor:
        weights = stack.matrix, len(stack.weights), stack.bias, stack.projection
        triton_products.multiply(y, x, *weights, groups, lora or self._no_lora, wide=self._wide)
        return y

    def _check_format(self, stack: JoinedStack) -> None:
        """Compares the last expert's product with a linear layer's, once for each small format."""
        kind = tuple(weight_tiles.constants(stack.matrix).items())
        if isinstance(stack.matrix, Tensor) or kind in self._checked:
            return
        last, device = stack.weights[-1], self.kernels.device
        x = torch.randn(3, last.in_features, generator=torch.Generator().manual_seed(0))
        x = x.to(device, self.kernels.dtype)
        chosen = torch.full((3, 1), len(stack.weights) - 1, dtype=torch.int32, device=device)
        ours, plain = self.project(x, stack, chosen, None), self.kernels.linear(x, last)
        compare("an expert's product differs from a linear layer's", ours, plain, x.dtype)
        self._checked.add(kind)


def _joined(matrix: Matrix, weights: Sequence[PackedWeight], projection: Projection) -> JoinedStack:
    views = weight_tiles.unstack(matrix, len(weights), weights[0].out_features)
    held = [replace(one, weight=view) for one, view in zip(weights, views, strict=True)]
    biases = [one.bias for one in weights if one.bias is not None]
    return JoinedStack(held, projection, matrix, torch.stack(biases) if biases else None)
