"""The GPU path: cuBLAS for plain products, Triton for the rest. See docs/how-to/run-on-gpus.md."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.tables import (
    CHUNK_TOKENS,
    AttentionBatch,
    Entries,
    KVCache,
    LongRun,
    LoraBatch,
    LoraWeights,
    PagedSequences,
    Projection,
    Runs,
    Scoring,
    TableWriter,
    adapter_chunks,
    plan_attention,
)
from lorafleet_kernels.transfer import upload
from lorafleet_kernels.triton import attention, four_bit, lora, pointwise, prefill
from lorafleet_kernels.triton.graphs import CudaGraphs
from lorafleet_kernels.weights import FourBit, PackedWeight

PROMPT_CHUNK = 64  # tokens that share a load of an adapter's matrices, or of keys and values


class TritonKernels(ReferenceKernels):
    """The backend for NVIDIA GPUs. Tests also run it on a CPU, in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = dtype  # in Triton's interpreter too
        self.tensor_cores = True  # that Triton uses
        if device.type == "cuda":
            self.tensor_cores = torch.cuda.get_device_capability(device)[0] >= 8
            self.capture = CudaGraphs()

    def plan_lora(
        self,
        weights: LoraWeights,
        runs: Runs,
        max_rank: int,
        entries: Entries,
        writer: TableWriter | None = None,
    ) -> LoraBatch | None:
        if writer and writer.bucket:
            return super().plan_lora(weights, runs, max_rank, entries, writer)
        chunked, long_runs, end, most = list(runs), [], 0, CHUNK_TOKENS
        for index, (count, slot) in enumerate(runs):
            end += count
            if slot is None or count <= CHUNK_TOKENS:
                continue
            if self.tensor_cores:
                most = PROMPT_CHUNK
            else:
                long_runs.append(LongRun(slice(end - count, end), *entries[slot]))
                chunked[index] = count, None
        if not (chunks := adapter_chunks(chunked, most)) and not long_runs:
            return None
        table = upload(chunks, self.device, torch.int32)
        return LoraBatch(weights, table, max_rank, most, long_runs)

    def plan_attention(
        self, sequences: PagedSequences, writer: TableWriter | None = None
    ) -> AttentionBatch:
        ends = itertools.accumulate(count for _, count, _ in sequences.spans)
        prompts = [
            (end - count, count, position, table)
            for end, (position, count, table) in zip(ends, sequences.spans, strict=True)
            if count > 1
        ]
        return replace(plan_attention(sequences, writer, PROMPT_CHUNK), prompts=prompts)

    def linear(self, x: Tensor, layer: PackedWeight) -> Tensor:
        if not isinstance(layer.weight, FourBit):
            return super().linear(x, layer)
        in_torch = not self.tensor_cores and len(x) > PROMPT_CHUNK
        y = (four_bit.linear_in_torch if in_torch else four_bit.linear)(x, layer.weight)
        return y if layer.bias is None else y.add_(layer.bias)

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        if len(batch.chunks):
            lora.add_lora(y, x, projection, batch)
        for run in batch.long_runs:
            prefill.add_lora(y, x, projection, batch.weights, run)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return pointwise.norm(torch.empty_like(x, dtype=torch.float32), x, None, gain, eps)

    def add_norm(self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual, dtype=self.activation_dtype)
        return pointwise.norm(out, residual, delta, gain, eps)

    def norm_heads(self, qkv: Tensor, first: int, heads: int, gain: Tensor, eps: float) -> None:
        pointwise.norm(qkv, qkv, None, gain, eps, first, heads)

    def gate(self, gate_up: Tensor, gelu: bool, factor: float = 1.0) -> Tensor:
        return pointwise.gate(gate_up, gelu, factor)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, interleaved: bool, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        return pointwise.rotate_and_store(qkv, angles, interleaved, cache, batch.cache_slots)

    def attention(self, q: Tensor, cache: KVCache, batch: AttentionBatch, rule: Scoring) -> Tensor:
        out = torch.empty_like(q)
        given = (out, q, cache, batch, rule)
        attention.attend(*given, single=True, tensor_cores=self.tensor_cores)
        if batch.prompts and (self.tensor_cores or rule.cap):
            attention.attend(*given, single=False, tensor_cores=self.tensor_cores)
        elif batch.prompts:
            prefill.attend(*given)
        return out.flatten(1)
