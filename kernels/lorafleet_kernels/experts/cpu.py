"""Hands experts to the native kernels, as the records of `cpu/src/experts.h`."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_kernels.cpu import records
from lorafleet_kernels.cpu.backend import CpuKernels
from lorafleet_kernels.experts.interface import (
    Choice,
    ExpertKernels,
    ExpertLora,
    ExpertStack,
    Gating,
    Routing,
)
from lorafleet_kernels.tables import LoraBatch, Projection
from lorafleet_kernels.weights import PackedWeight

_NO_CHUNKS = torch.empty(0, 3, dtype=torch.int32)


@dataclass(frozen=True)
class _NativeStack(ExpertStack):
    records: bytes  # an `Expert` for each
    orders: Sequence[Tensor | None]  # whose addresses are in those


class CpuExperts(ExpertKernels):
    """The backend for CPUs. It multiplies as `kernels` does, and on the same threads."""

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__(kernels)
        self.name = kernels.name
        self._native = kernels.native

    def stack(self, weights: Sequence[PackedWeight], projection: Projection) -> ExpertStack:
        stored = (getattr(packed.weight, "order", None) for packed in weights)
        orders = [None if order is None else order.long().contiguous() for order in stored]
        experts = (
            records.product(packed, projection) + struct.pack("q", records.address(order))
            for packed, order in zip(weights, orders, strict=True)
        )
        return _NativeStack(weights, projection, b"".join(experts), orders)

    def route(self, logits: Tensor, rule: Routing, bias: Tensor | None = None) -> Choice:
        tokens, experts = logits.shape
        shape = (tokens, rule.top_k)
        choice = Choice(torch.empty(shape, dtype=torch.int32), logits.new_empty(shape))
        counts = (rule.top_k, rule.sigmoid, rule.renormalise, rule.groups, rule.top_groups)
        self._native.route(
            *map(records.address, (*choice, logits, bias)),
            records.row_stride(bias),
            *(tokens, experts, struct.pack("5qd", *counts, rule.scale)),
        )
        return choice

    def project(
        self, x: Tensor, stack: ExpertStack, experts: Tensor, lora: ExpertLora | None
    ) -> Tensor:
        assert isinstance(stack, _NativeStack)
        tokens, top_k = experts.shape
        y = x.new_empty(tokens * top_k, stack.weights[0].out_features)
        self._native.project_experts(
            *(y.data_ptr(), x.data_ptr(), top_k if len(x) == tokens else 1),
            *(experts.data_ptr(), tokens, top_k, stack.records, len(stack.weights), _lora(lora)),
        )
        return y

    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        self._native.gate_experts(out.data_ptr(), gate_up.data_ptr(), *out.shape, _gating(gating))
        return out

    def mix(
        self,
        x: Tensor,
        gate_up: ExpertStack,
        down: ExpertStack,
        gating: Gating,
        choice: Choice,
        lora: ExpertLora | None,
    ) -> Tensor:
        assert isinstance(gate_up, _NativeStack) and isinstance(down, _NativeStack)
        y = torch.empty_like(x)
        self._native.mix_experts(
            *map(records.address, (y, x, *choice)),
            *(*choice.experts.shape, gate_up.records, down.records, len(down.weights)),
            *(_gating(gating), _lora(lora)),
        )
        return y


def _gating(of: Gating) -> bytes:
    return struct.pack("5f", of.gelu, of.alpha, of.limit, of.offset, of.factor)


def _lora(of: ExpertLora | None) -> bytes:
    if of is None:
        return records.adapters(None) + bytes(8)
    adapters = records.adapters(LoraBatch(of.weights, _NO_CHUNKS, of.max_rank))
    return adapters + struct.pack("q", of.slots.data_ptr())
