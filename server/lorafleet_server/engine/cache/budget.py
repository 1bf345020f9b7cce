"""Shares the memory that the weights leave between the cache and the adapters."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lorafleet_adapters.workers import memory as worker_memory
from lorafleet_kernels.tables import LoraWeights
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.engine.execution.cuda_graphs import can_capture
from lorafleet_server.engine.execution.warmup import WarmUp
from lorafleet_server.engine.scheduling.scheduler import SCORED_TOKENS
from lorafleet_server.engine.settings import EngineSettings, usable_host_bytes
from lorafleet_server.models.interface import Model
from lorafleet_server.models.spec import ModelError

log = logging.getLogger(__name__)

_PROCESS_BYTES = 1 << 30  # Python, torch and a step's activations
_UNSEEN_BYTES = 1 << 30  # on a GPU: the driver's context, code and graphs, and an adapter's load
_MOST_HOST_BYTES = 6 << 30  # a host is shared, so by default a pod takes no more than this
_RAISE = "Raise --kv-cache-memory-bytes."


@dataclass(frozen=True)
class Budget:
    """The sizes that an engine is built with."""

    kv_blocks: int
    state_slots: int  # for running sequences and for copies, or 0 if a sequence has no fixed cost
    adapter_bytes: int  # the most that the adapters may take
    max_model_len: int
    step_tokens: int
    # Of the `kv_blocks`, if the cache also borrows what the adapters leave (see `sharing`), or 0.
    cache_bytes: int = 0


def plan(model: Model, settings: EngineSettings) -> Budget:
    """Sizes the cache and the arena, from the settings or else from the memory that is free."""
    layout, step_tokens = cache_layout(model, settings), _step_tokens(model, settings)
    length = settings.max_model_len or model.spec.default_context
    if length > (longest := model.spec.longest_context):
        raise ModelError(f"--max-model-len is {length}, above the model's {longest}.")
    if on_cpu := model.kernels.device.type == "cpu":
        spare = spare_host_bytes(usable_host_bytes(), model.nbytes, model.ranks)
        adapter_bytes = settings.adapter_memory_bytes or spare // 3
        kv_bytes = settings.kv_cache_memory_bytes or spare - spare // 3
    else:
        most_blocks = torch.cuda.mem_get_info()[0] // (layout.block_bytes or 1)
        context = max(1, layout.longest_within(most_blocks, length))
        working = working_bytes(model, settings, step_tokens, context, _peak_bytes)
        log.info("A step takes at most %d MiB of the GPU's memory.", working >> 20)
        torch.cuda.empty_cache()
        held, share = torch.cuda.memory_reserved(), settings.gpu_memory_utilization
        spare = spare_device_bytes(*torch.cuda.mem_get_info(), held, working, share)
        kv_bytes, adapter_bytes = divide_device_bytes(spare, settings)

    slots = _state_slots(layout, kv_bytes, length, settings)
    block_room = kv_bytes - slots * layout.sequence_bytes
    blocks = block_room // layout.block_bytes if layout.block_bytes else 0
    if (fits := layout.longest_within(blocks, length)) < length:
        room = f"the KV cache has room for {fits} tokens"
        if settings.max_model_len or not fits:
            raise ModelError(f"{room}, not for {length}. {_RAISE}")
        log.warning("CONTEXT CUT from %d: %s. %s", length, room, _RAISE)
    # A host's unused arena is never paged in, and a `StateSpec` lies in tensors of its own.
    borrows = not (on_cpu or layout.has_state or settings.kv_cache_memory_bytes)
    cache_bytes = blocks * layout.block_bytes if borrows else 0
    return Budget(blocks, slots, adapter_bytes, fits, step_tokens, cache_bytes)


def cache_layout(model: Model, settings: EngineSettings) -> CacheLayout:
    """The model's cache groups. Free memory has no say, so that all ranks have the same."""
    context = settings.max_model_len or model.spec.default_context
    specs, dtype = model.cache_specs(), model.kernels.dtype
    return CacheLayout.best(specs, dtype, _step_tokens(model, settings), context)


def spare_host_bytes(usable: int, weights: int, ranks: int = 1) -> int:
    """The host memory for one rank's cache and adapters. The rest is the API's and its workers'."""
    left = usable // ranks - weights - _PROCESS_BYTES
    workers = (worker_memory.RESERVED_BYTES + worker_memory.margin(usable)) // ranks
    return min(_MOST_HOST_BYTES, max(64 << 20, min(left // 2, left - workers)))


def spare_device_bytes(free: int, total: int, held: int, working: int, share: float) -> int:
    """The GPU memory for the cache and the adapters.

    `held` is what the weights take. Other processes' memory does not count against our `share`.
    """
    return max(0, min(free, int(total * share) - held) - working - _UNSEEN_BYTES)


def divide_device_bytes(spare: int, settings: EngineSettings) -> tuple[int, int]:
    """The cache's own bytes, and the adapters' most. If one is set, the other is the rest."""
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
    layout = cache_layout(model, settings)
    warm_up, sampled = WarmUp(model, layout, weights), settings.max_num_seqs + 1
    if kernels.capture is None:  # the reference, which would take minutes over a long context
        context = min(context, step_tokens)
    largest = (step_tokens, sampled, SCORED_TOKENS, context)
    working = peak(functools.partial(warm_up.largest_step, *largest))
    if can_capture(model, layout, settings):
        # Graphs keep a pool of their own.
        working += peak(functools.partial(warm_up.largest_graphs, settings, step_tokens, context))
    return working


def _step_tokens(model: Model, settings: EngineSettings) -> int:
    return settings.max_num_batched_tokens or (512 if model.kernels.device.type == "cpu" else 2048)


def _state_slots(layout: CacheLayout, kv_bytes: int, length: int, settings: EngineSettings) -> int:
    """State gets half of the cache, or more if the blocks could not use the other half."""
    if not (each := layout.sequence_bytes):
        return 0
    if each > kv_bytes:
        raise ModelError(
            f"a request's state takes {each:,} bytes, and the cache has {kv_bytes:,}. {_RAISE}"
        )
    longest = layout.peak_blocks(length) * layout.block_bytes
    slots = max(kv_bytes // 2 // each, kv_bytes // (each + longest))
    if settings.max_model_len:  # a context that was asked for comes first
        slots = min(slots, (kv_bytes - longest) // each)
    if slots <= settings.max_num_seqs:  # one is kept for a probe
        log.info("The cache has room for the state of %d requests at once.", max(1, slots - 1))
    most = settings.max_num_seqs + 1
    if not layout.has_state:  # two copies for each request, and more if the context leaves room
        most = max(3 * most, (kv_bytes - longest) // each)
    return max(1, min(slots, most))


def _peak_bytes(run: Callable[[], None]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    run()
    return torch.cuda.max_memory_reserved() - before
