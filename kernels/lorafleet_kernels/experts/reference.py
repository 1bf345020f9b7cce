"""The operations on experts in plain torch, one expert and one adapter at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.experts.interface import (
    NO_ADAPTER,
    NO_DIRECTORY,
    NO_PAIR,
    Choice,
    ExpertKernels,
    ExpertLora,
    ExpertStack,
    Gating,
    Routing,
)
from lorafleet_kernels.tables import LoraWeights, Projection
from lorafleet_kernels.weights import PackedWeight


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Adds up each token's rows by a `Choice`'s weights."""
    return (rows.reshape(*weights.shape, rows.shape[1]) * weights[..., None]).sum(1).to(rows.dtype)


class ReferenceExperts(ExpertKernels):
    """What the tuned backends are compared with, and fall back to. They inherit the rest.

    Its products are those of `kernels`, so it takes any backend's packed weights. Only `project`
    reads a tensor on the host.
    """

    name = "reference"

    def stack(self, weights: Sequence[PackedWeight], projection: Projection) -> ExpertStack:
        return ExpertStack(weights, projection)

    def route(self, logits: Tensor, rule: Routing, bias: Tensor | None = None) -> Choice:
        scores = logits.float().sigmoid() if rule.sigmoid else logits.float().softmax(1)
        merits = scores if bias is None else scores + bias
        if rule.top_groups < rule.groups:
            grouped = merits.unflatten(1, (rule.groups, -1))
            best = grouped.topk(2).values.sum(2).topk(rule.top_groups).indices
            is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
            merits = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        experts = merits.topk(rule.top_k).indices
        weights = scores.gather(1, experts)
        if rule.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return Choice(experts.int(), weights * rule.scale)

    def project(
        self, x: Tensor, stack: ExpertStack, experts: Tensor, lora: ExpertLora | None
    ) -> Tensor:
        top_k, chosen = experts.shape[1], experts.flatten()
        x = x if len(x) == len(chosen) else x.repeat_interleave(top_k, 0)
        y = x.new_zeros(len(x), stack.weights[0].out_features)
        for expert in set(chosen.tolist()).intersection(range(len(stack.weights))):
            rows = (chosen == expert).nonzero()[:, 0]
            y[rows] = self.kernels.linear(x[rows], stack.weights[expert])
            if lora is None:
                continue
            slots = lora.slots[rows // top_k]
            for slot in set(slots.tolist()) - {NO_ADAPTER}:
                own = rows[slots == slot]
                y[own] += _low_rank(x[own].float(), lora.weights, slot, stack.projection, expert)
        return y

    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
        if gating.gelu:
            opened = functional.gelu(gate, approximate="tanh")
        else:
            opened = gate * (gating.alpha * gate).sigmoid()
        return (opened * (up + gating.offset) * gating.factor).to(gate_up.dtype)

    def mix(
        self,
        x: Tensor,
        gate_up: ExpertStack,
        down: ExpertStack,
        gating: Gating,
        choice: Choice,
        lora: ExpertLora | None,
    ) -> Tensor:
        inner = self.gate(self.project(x, gate_up, choice.experts, lora), gating)
        return weighted_sum(self.project(inner, down, choice.experts, lora), choice.weights)


def _low_rank(
    x: Tensor, weights: LoraWeights, slot: int, projection: Projection, expert: int
) -> Tensor:
    """What one adapter adds to one expert's outputs."""
    parts = []
    for module, width in enumerate(projection.widths, projection.first_module):
        a_at, b_at, rank, directory = weights.places[slot, module].tolist()
        own_a = own_b = 0
        if rank and directory != NO_DIRECTORY:
            own_a, own_b = weights.arena.view(torch.int32)[directory + 2 * expert :][:2].tolist()
        if not rank or own_a == NO_PAIR:
            parts.append(x.new_zeros(len(x), width))
            continue
        a, b = (
            weights.arena[at + own * rank * size :][: rank * size].view(rank, size).float()
            for at, own, size in ((a_at, own_a, x.shape[1]), (b_at, own_b, width))
        )
        parts.append(x @ a.T @ b * weights.scales[slot, module])
    return torch.cat(parts, dim=1)
