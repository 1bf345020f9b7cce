"""Shares the memory that the weights leave between the KV cache and the adapters."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lorafleet_adapters.workers import memory as worker_memory
from lorafleet_kernels.tables import BLOCK_TOKENS, LoraWeights
from lorafleet_server.engine.execution.cuda_graphs import MOST_RANK, batch_sizes
from lorafleet_server.engine.execution.warmup import Rehearsal
from lorafleet_server.engine.scheduling.scheduler import SCORED_TOKENS
from lorafleet_server.engine.settings import EngineSettings, usable_host_bytes
from lorafleet_server.models.interface import Model, PagedSpec
from lorafleet_server.models.spec import ModelError

log = logging.getLogger(__name__)

_PROCESS_BYTES = 1 << 30  # Python, torch and a step's activations
_UNSEEN_BYTES = 1 << 30  # on a GPU: the driver's context, code and graphs, and an adapter's load
_MOST_HOST_BYTES = 6 << 30  # a host is shared, so unasked a pod takes no more than this


@dataclass(frozen=True)
class Budget:
    kv_blocks: int
    adapter_bytes: int
    max_model_len: int
    step_tokens: int


def plan(model: Model, settings: EngineSettings) -> Budget:
    config, kernels = model.spec, model.kernels
    step_tokens = settings.max_num_batched_tokens or (512 if kernels.device.type == "cpu" else 2048)
    token_bytes = sum(
        2 * spec.kv_heads * spec.head_dim * kernels.dtype.itemsize
        if isinstance(spec, PagedSpec)
        else spec.token_bytes
        for spec in model.cache_specs()
    )
    length = settings.max_model_len or config.default_context
    if length > (longest := config.longest_context):
        raise ModelError(f"--max-model-len is {length}, above the model's {longest}.")
    if kernels.device.type == "cpu":
        spare = spare_host_bytes(usable_host_bytes(), model.nbytes, model.ranks)
        adapter_bytes = settings.adapter_memory_bytes or spare // 3
        kv_bytes = settings.kv_cache_memory_bytes or spare - spare // 3
    else:
        context = min(length, torch.cuda.mem_get_info()[0] // token_bytes + 1)
        working = working_bytes(model, settings, step_tokens, context, _peak_bytes)
        log.info("A step takes at most %d MiB of the GPU's memory.", working >> 20)
        torch.cuda.empty_cache()
        held, share = torch.cuda.memory_reserved(), settings.gpu_memory_utilization
        spare = spare_device_bytes(*torch.cuda.mem_get_info(), held, working, share)
        kv_bytes, adapter_bytes = divide_device_bytes(spare, settings)
    blocks = kv_bytes // (token_bytes * BLOCK_TOKENS)
    room = f"the KV cache has room for {blocks * BLOCK_TOKENS} tokens"
    if length > blocks * BLOCK_TOKENS:
        if settings.max_model_len or blocks < 1:
            raise ModelError(f"{room}, not for {length}. Raise --kv-cache-memory-bytes.")
        log.warning("CONTEXT CUT from %d: %s. Raise --kv-cache-memory-bytes.", length, room)
        length = blocks * BLOCK_TOKENS
    return Budget(blocks, adapter_bytes, length, step_tokens)


def spare_device_bytes(free: int, total: int, held: int, working: int, share: float) -> int:
    """`held` is what the weights take. Other processes' memory is outside the share."""
    return max(0, min(free, int(total * share) - held) - working - _UNSEEN_BYTES)


def divide_device_bytes(spare: int, settings: EngineSettings) -> tuple[int, int]:
    """For the cache and the adapters. Both are taken at once, so one gets what the other leaves."""
    kv_bytes, adapter_bytes = settings.kv_cache_memory_bytes, settings.adapter_memory_bytes
    adapter_bytes = adapter_bytes or (spare - kv_bytes if kv_bytes else spare // 3)
    kv_bytes = kv_bytes or spare - adapter_bytes
    if min(kv_bytes, adapter_bytes) <= 0:
        raise ModelError(
            f"the weights and a step leave {spare:,} bytes of the GPU, too few for the KV cache "
            "and the adapters. Raise --gpu-memory-utilization, or set both "
            "--kv-cache-memory-bytes and --adapter-memory-bytes."
        )
    return kv_bytes, adapter_bytes


@torch.inference_mode()
def working_bytes(
    model: Model,
    settings: EngineSettings,
    step_tokens: int,
    context: int,
    peak: Callable[[Callable[[], None]], int],
) -> int:
    """What steps need beside the weights, the cache and the arena, found by running the largest."""
    kernels, modules = model.kernels, len(model.modules.numbered)
    weights = LoraWeights(
        torch.empty(1 << 20, dtype=kernels.dtype, device=kernels.device),
        torch.zeros(1, modules, 4, dtype=torch.int64, device=kernels.device),
        torch.zeros(1, modules, device=kernels.device),
    )
    rehearsal, sampled = Rehearsal(model, weights), settings.max_num_seqs + 1
    if kernels.capture is None:  # the reference, which would take minutes over a long context
        context = min(context, step_tokens)
    largest = (step_tokens, sampled, SCORED_TOKENS, context)
    working = peak(functools.partial(rehearsal.largest_step, *largest))
    if kernels.capture and not settings.enforce_eager and model.capturable:
        rows = batch_sizes(settings.max_num_seqs)[-1]
        # Graphs keep a pool of their own, and logits that are no larger than it.
        working += 2 * peak(functools.partial(rehearsal.decode, rows, MOST_RANK))
    return working


def _peak_bytes(run: Callable[[], None]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    run()
    return torch.cuda.max_memory_reserved() - before


def spare_host_bytes(usable: int, weights: int, ranks: int = 1) -> int:
    """For one rank's cache and adapters. What it leaves is for the API's process and workers."""
    left = usable // ranks - weights - _PROCESS_BYTES
    workers = (worker_memory.RESERVED_BYTES + worker_memory.margin(usable)) // ranks
    return min(_MOST_HOST_BYTES, max(64 << 20, min(left // 2, left - workers)))
