"""The GPU path: cuBLAS for plain products, Triton for the rest. See docs/how-to/run-on-gpus.md."""

import enum
from dataclasses import replace

import torch
from torch import Tensor

from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.tables import (
    PLAIN_HEADS,
    AttentionBatch,
    Entries,
    HeadLayout,
    KVCache,
    LoraBatch,
    LoraWeights,
    PagedSequences,
    Projection,
    Runs,
    Scoring,
    TableWriter,
)
from lorafleet_kernels.triton import attention, coded, four_bit, lora, pointwise, prefill, tables
from lorafleet_kernels.triton.graphs import CudaGraphs
from lorafleet_kernels.weights import FourBit, Matrix, PackedWeight

_GRAPH_TOKENS_WITHOUT_TENSOR_CORES = 64  # a larger step is eager, so that torch takes its prompts


class Mechanism(enum.Enum):
    """A speed-up that can be dropped alone (`mechanisms.py`). Its value names the slow path."""

    SPLIT_KEYS = "decode attention's splits"
    UNMASKED_TILES = "prompt attention's unmasked loop"
    SECOND_STREAM = "LoRA's second stream"
    SPLIT_INPUTS = "the 4-bit product's splits"
    CUBLAS_FOUR_BIT = "cuBLAS for large 4-bit steps"
    TORCH_FOUR_BIT = "torch's int4 kernel"


FOUR_BIT_MECHANISMS = {Mechanism.SPLIT_INPUTS, Mechanism.CUBLAS_FOUR_BIT, Mechanism.TORCH_FOUR_BIT}


class TritonKernels(ReferenceKernels):
    """The backend for NVIDIA GPUs. Tests also run it on a CPU, in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = dtype  # in Triton's interpreter too
        self.tensor_cores = True  # that Triton uses
        # About one for each multiprocessor. The interpreter runs one program at a time.
        self.spare_splits = 4 if device.type == "cpu" else 128
        self.mechanisms = set(Mechanism) - {Mechanism.SECOND_STREAM, Mechanism.TORCH_FOUR_BIT}
        if device.type == "cuda":
            self.tensor_cores = torch.cuda.get_device_capability(device)[0] >= 8
            self.capture = CudaGraphs()
            # Urgent, or the shrink's few programs would queue behind the product's many.
            self.second_stream = torch.cuda.Stream(device, priority=-1)
            self.mechanisms.add(Mechanism.SECOND_STREAM)
            if not self.tensor_cores:
                self.most_graph_tokens = _GRAPH_TOKENS_WITHOUT_TENSOR_CORES
            elif dtype == torch.bfloat16:
                self.mechanisms.add(Mechanism.TORCH_FOUR_BIT)

    def plan_lora(
        self,
        weights: LoraWeights,
        runs: Runs,
        max_rank: int,
        entries: Entries,
        writer: TableWriter | None = None,
    ) -> LoraBatch | None:
        writer = writer or TableWriter(self.device)
        return tables.plan_lora(weights, runs, max_rank, entries, writer, not self.tensor_cores)

    def plan_attention(
        self, sequences: PagedSequences, writer: TableWriter | None = None
    ) -> AttentionBatch:
        writer = writer or TableWriter(self.device)
        spare = self.spare_splits if Mechanism.SPLIT_KEYS in self.mechanisms else 0
        return tables.plan_attention(sequences, writer, not self.tensor_cores, spare)

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> PackedWeight:
        layer = super().pack(weight, bias)
        if not isinstance(layer.weight, FourBit):
            return layer
        for_torch = Mechanism.TORCH_FOUR_BIT in self.mechanisms
        return replace(layer, weight=four_bit.TiledFourBit.of(layer.weight, for_torch))

    def linear(self, x: Tensor, layer: PackedWeight) -> Tensor:
        if not isinstance(weight := layer.weight, four_bit.TiledFourBit | Coded):
            return super().linear(x, layer)
        large = len(x) > four_bit.most_tokens(x.dtype, self.tensor_cores)
        widened = large and Mechanism.CUBLAS_FOUR_BIT in self.mechanisms
        split = Mechanism.SPLIT_INPUTS in self.mechanisms and not large
        if isinstance(weight, Coded) and widened:
            y = coded.linear_in_cublas(x, weight)
        elif isinstance(weight, Coded):
            y = coded.linear(x, weight, tensor_cores=self.tensor_cores, split=split)
        elif widened:
            y = four_bit.linear_in_cublas(x, weight)
        elif weight.affine is not None and 0 < len(x) <= four_bit.TORCH_TOKENS:
            y = four_bit.linear_in_torch(x, weight)
        else:
            y = four_bit.linear(x, weight, tensor_cores=self.tensor_cores, split=split)
        return y if layer.bias is None else y.add_(layer.bias)

    def project(
        self, x: Tensor, layer: PackedWeight, projection: Projection, batch: LoraBatch | None
    ) -> Tensor:
        """In a graph, the shrink runs beside the base's product.

        An eager step waits for the host, which a second stream would only give more to do.
        """
        beside = batch is not None and Mechanism.SECOND_STREAM in self.mechanisms
        if not (beside and torch.cuda.is_current_stream_capturing()):
            return super().project(x, layer, projection, batch)
        assert isinstance(batch, tables.TritonLoraBatch)
        # Memory is taken and freed on the first stream alone, outside the fork and the join.
        low, first_stream = lora.scratch(x, projection, batch), torch.cuda.current_stream()
        self.second_stream.wait_stream(first_stream)
        try:
            with torch.cuda.stream(self.second_stream):
                lora.shrink_into(low, x, projection, batch)
            y = self.linear(x, layer)
        finally:
            first_stream.wait_stream(self.second_stream)
        lora.expand_onto(y, low, x.shape[1], projection, batch)
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        assert isinstance(batch, tables.TritonLoraBatch)
        low = lora.scratch(x, projection, batch)
        lora.shrink_into(low, x, projection, batch)
        lora.expand_onto(y, low, x.shape[1], projection, batch)
        for run in batch.long_runs:
            prefill.add_lora(y, x, projection, batch.weights, run)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return pointwise.norm(torch.empty_like(x, dtype=torch.float32), x, None, gain, eps)

    def add_norm(self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual, dtype=self.activation_dtype)
        return pointwise.norm(out, residual, delta, gain, eps)

    def norm_heads(
        self, qkv: Tensor, first: int, heads: int, gain: Tensor, eps: float, step: int = 1
    ) -> None:
        pointwise.norm(qkv, qkv, None, gain, eps, first, heads, step)

    def gate(self, gate_up: Tensor, gelu: bool, factor: float = 1.0) -> Tensor:
        return pointwise.gate(gate_up, gelu, factor)

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Tensor,
        interleaved: bool,
        cache: KVCache,
        batch: AttentionBatch,
        layout: HeadLayout = PLAIN_HEADS,
    ) -> Tensor:
        slots = batch.cache_slots
        return pointwise.rotate_and_store(qkv, angles, interleaved, cache, slots, layout)

    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        batch: AttentionBatch,
        rule: Scoring,
        sinks: Tensor | None = None,
        gated_qkv: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(batch, tables.TritonAttentionBatch)
        out = torch.empty_like(q)
        given, cores = (out, q, cache, batch, rule), self.tensor_cores
        if len(batch.splits):
            split = Mechanism.SPLIT_KEYS in self.mechanisms
            attention.attend_singles(*given, sinks, tensor_cores=cores, split=split)
        if batch.prompts and not rule.cap and sinks is None:
            prefill.attend(*given)
        elif len(batch.chunks):
            # Without tensor cores the masks are a small part of the work.
            unmasked = Mechanism.UNMASKED_TILES in self.mechanisms and cores
            attention.attend_prompts(*given, sinks, tensor_cores=cores, unmasked=unmasked)
        if gated_qkv is not None:
            pointwise.gate_heads(out, gated_qkv)
        return out.flatten(1)
