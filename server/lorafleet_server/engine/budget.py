"""Shares the memory that the weights leave between the KV cache and the adapters."""

import logging
from dataclasses import dataclass

import torch

from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.settings import EngineSettings, usable_host_bytes
from lorafleet_server.models.config import ModelError
from lorafleet_server.models.decoder import Decoder

log = logging.getLogger(__name__)

_PROCESS_BYTES = 1 << 30  # Python, torch and a step's activations
_MOST_HOST_BYTES = 6 << 30  # a host is shared, so unasked a pod takes no more than this


@dataclass(frozen=True)
class Budget:
    kv_blocks: int
    adapter_bytes: int
    max_model_len: int
    step_tokens: int


def plan(decoder: Decoder, settings: EngineSettings) -> Budget:
    config, kernels = decoder.config, decoder.kernels
    spare = _spare_bytes(decoder, settings.gpu_memory_utilization)
    adapter_bytes = settings.adapter_memory_bytes or spare // 3
    kv_bytes = settings.kv_cache_memory_bytes or spare - spare // 3
    token_bytes = 2 * config.layers * config.kv_heads * config.head_dim * kernels.dtype.itemsize
    blocks = kv_bytes // (token_bytes * BLOCK_TOKENS)
    room = f"the KV cache has room for {blocks * BLOCK_TOKENS} tokens"
    length = settings.max_model_len or config.default_context
    if length > (longest := config.longest_context):
        raise ModelError(f"--max-model-len is {length}, above the model's {longest}.")
    if length > blocks * BLOCK_TOKENS:
        if settings.max_model_len or blocks < 1:
            raise ModelError(f"{room}, not for {length}. Raise --kv-cache-memory-bytes.")
        log.warning("CONTEXT CUT from %d: %s. Raise --kv-cache-memory-bytes.", length, room)
        length = blocks * BLOCK_TOKENS
    step_tokens = settings.max_num_batched_tokens or (512 if kernels.device.type == "cpu" else 2048)
    return Budget(blocks, adapter_bytes, length, step_tokens)


def spare_device_bytes(free: int, total: int, held: int, share: float) -> int:
    """`held` is what the weights take. Other processes' memory is outside the share."""
    return max(0, min(free, int(total * share) - held) - max(_PROCESS_BYTES, total // 20))


def _spare_bytes(decoder: Decoder, device_share: float) -> int:
    if decoder.kernels.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return spare_device_bytes(free, total, torch.cuda.memory_reserved(), device_share)
    ranks = decoder.shard.size if decoder.shard else 1  # which share the host
    left = usable_host_bytes() // ranks - decoder.weights.nbytes - _PROCESS_BYTES
    return min(_MOST_HOST_BYTES, max(64 << 20, left // 2))
