"""For gpu.py: the KV cache and the arena in one buffer, under load, against PEFT."""

import gpu_checks
import torch
from gpu_rig import TINY, Rig, prompts

from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.cache.budget import Budget


def _start(place, adapters, arena_bytes):
    """An engine whose own blocks hold one request, so that the others borrow the arena's."""
    shape, length = (TINY, 32) if place.tiny else (gpu_checks.SHAPE, 512)
    rig = Rig(shape, [16] * adapters, place.device, torch.float32, place.scratch)
    config, blocks = rig.config, length // BLOCK_TOKENS
    cache_bytes = 2 * sum(plan.kv_heads * plan.head_dim for plan in config.attentions) * length * 4
    each = 16 * 4 * sum(sum(config.shapes()[name]) for name in config.linears())
    budget = Budget(blocks, 0, arena_bytes(each), length, 128, cache_bytes)
    rig.start(budget, max_num_seqs=16, max_num_batched_tokens=128)
    return rig


def _answers_as_peft(place, rig, adapters):
    length, tokens = (17, 2) if place.tiny else (300, 40)
    asked = prompts(0, [length] * len(adapters), rig.config.vocab_size)
    with gpu_checks.compilations() as compiled:
        answers = rig.generate(asked, adapters, tokens, logprobs=0).tokens
    stats = rig.engine.stats()
    gpu_checks.took_the_tuned_path(rig, compiled)
    gpu_checks.answered_as_peft(rig, adapters, asked, answers)
    return {"evictions": stats.evictions, "preemptions": stats.preemptions}


def churn(place):
    """Adapters come and go in a small arena, while other requests decode."""
    count, room, rounds = (2, 1, 1) if place.tiny else (12, 3, 4)
    rig = _start(place, count, lambda each: room * each)
    figures = _answers_as_peft(place, rig, [None, *rig.names] * rounds)
    assert figures["evictions"], "every adapter fitted"
    return figures


def offsets(place):
    """An adapter and cache blocks past 2**31 elements, where 32-bit offsets would wrap."""
    skipped = 1 << (12 if place.tiny else 31)
    rig = _start(place, 1, lambda each: 4 * skipped + 8 * each)
    assert rig.engine.adapters._arena.allocate([skipped]) == [0]
    return _answers_as_peft(place, rig, [None, *rig.names, None])
