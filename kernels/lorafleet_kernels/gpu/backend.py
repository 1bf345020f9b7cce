"""The GPU path: Triton for LoRA and attention, and torch's own kernels for the rest."""

import torch
from torch import Tensor

from lorafleet_kernels.gpu import attention, lora
from lorafleet_kernels.reference import Kernels
from lorafleet_kernels.tables import AttentionBatch, KVCache, LoraBatch, Projection


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = dtype  # in Triton's interpreter too

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        lora.add_lora(y, x, projection, batch)

    def attention(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float) -> Tensor:
        return attention.attention(q, cache, batch, scale)
