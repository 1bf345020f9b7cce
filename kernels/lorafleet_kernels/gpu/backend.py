"""The GPU path: Triton for LoRA, attention and 4-bit weights, and torch for the rest."""

import torch
from torch import Tensor

from lorafleet_kernels.gpu import attention, four_bit, lora
from lorafleet_kernels.reference import Kernels
from lorafleet_kernels.tables import AttentionBatch, KVCache, LoraBatch, Projection, Scoring
from lorafleet_kernels.weights import FourBit, Linear


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = dtype  # in Triton's interpreter too

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if not isinstance(layer.weight, FourBit):
            return super().linear(x, layer)
        y = four_bit.linear(x, layer.weight)
        return y if layer.bias is None else y.add_(layer.bias)

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        lora.add_lora(y, x, projection, batch)

    def attention(self, q: Tensor, cache: KVCache, batch: AttentionBatch, rule: Scoring) -> Tensor:
        return attention.attention(q, cache, batch, rule)
