"""Hands tensors to the native kernels, which know only addresses and sizes."""

import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.reference import Kernels, Linear
from lorafleet_kernels.tables import AttentionBatch, KVCache, LoraBatch, Projection

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def _native(variant: str) -> ModuleType:
    return importlib.import_module(f"lorafleet_kernels.cpu._{variant}")


def variants() -> list[str]:
    """The instruction sets that this CPU runs, fastest first. ImportError if nothing was built."""
    return [*_native("portable").instruction_sets(), "portable"]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CpuKernels(Kernels):
    def __init__(self, variant: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = f"native-{variant}"
        self._native = _native(variant)
        self._native.set_threads(threads)
        self._code = _DTYPE_CODES[dtype]
        self._panel: int = self._native.PANEL_COLUMNS

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Panels of [in, PANEL_COLUMNS], in the order that `linear.h` reads them."""
        out_features, in_features = weight.shape
        weight = weight.to(self.dtype)
        if self.dtype == torch.float32 and _is_bfloat16(weight):
            weight = weight.bfloat16()  # the same numbers in half the memory traffic
        spare_rows = -out_features % self._panel
        if spare_rows or in_features % self._native.DEPTH_STEP:
            padding = (0, -in_features % self._native.DEPTH_STEP, 0, spare_rows)
            weight = functional.pad(weight, padding)
        panels = weight.reshape(-1, 2, self._panel // 2, weight.shape[1])
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        if bias is not None:
            bias = functional.pad(bias.float(), (0, spare_rows))
        return Linear(panels.permute(order).contiguous(), bias, out_features, in_features)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        tokens = x.shape[0]
        y = x.new_empty(tokens, layer.out_features)
        self._native.linear(
            _DTYPE_CODES[layer.weight.dtype],
            y.data_ptr(),
            x.data_ptr(),
            layer.weight.data_ptr(),
            _address(layer.bias),
            tokens,
            layer.out_features,
            layer.in_features,
        )
        return y

    def rows(self, layer: Linear, ids: Tensor) -> Tensor:
        panels = layer.weight
        if panels.dtype == torch.bfloat16:
            panels = panels.transpose(2, 3)
        half = self._panel // 2
        return panels[ids // self._panel, : layer.in_features, ids // half % 2, ids % half].float()

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        weights = batch.weights
        self._native.add_lora(
            self._code,
            y.data_ptr(),
            x.data_ptr(),
            weights.arena.data_ptr(),
            weights.places.data_ptr(),
            weights.scales.data_ptr(),
            batch.chunks.data_ptr(),
            batch.chunks.shape[0],
            weights.scales.shape[1],
            projection.first_module,
            x.shape[1],
            *projection.three_widths,
        )

    def add_norm(self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual)
        self._native.add_norm(
            out.data_ptr(), residual.data_ptr(), _address(delta), gain.data_ptr(), *out.shape, eps
        )
        return out

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        self._native.silu_gate(out.data_ptr(), gate_up.data_ptr(), *out.shape)
        return out

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        _, kv_heads, _, head_dim = cache.values.shape
        q = qkv.new_empty(qkv.shape[0], qkv.shape[1] // head_dim - 2 * kv_heads, head_dim)
        self._native.rotate_and_store(
            self._code,
            q.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            qkv.data_ptr(),
            rotary.data_ptr(),
            batch.positions.data_ptr(),
            batch.cache_slots.data_ptr(),
            *q.shape,
            kv_heads,
        )
        return q

    def attention(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float) -> Tensor:
        tokens, heads, head_dim = q.shape
        out = q.new_empty(tokens, heads * head_dim)
        self._native.attention(
            self._code,
            out.data_ptr(),
            q.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            batch.chunks.data_ptr(),
            batch.chunks.shape[0],
            batch.block_tables.data_ptr(),
            batch.block_tables.shape[1],
            heads,
            head_dim,
            cache.keys.shape[1],
            scale,
        )
        return out


def _is_bfloat16(weight: Tensor) -> bool:
    return torch.equal(weight.bfloat16().float(), weight)
