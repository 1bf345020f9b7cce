"""Turns a batch into tensors and tables, runs the model once, and samples."""

import itertools

import torch

from lorafleet_kernels.tables import KVCache, LoraBatch, group_by_adapter, plan_attention
from lorafleet_server.engine.budget import Budget
from lorafleet_server.engine.request import Token
from lorafleet_server.engine.residency import Residency
from lorafleet_server.engine.sampler import sample
from lorafleet_server.engine.scheduler import Batch, Sequence
from lorafleet_server.models.decoder import Decoder, Step
from lorafleet_server.models.rotary import rotary_table


class Runner:
    def __init__(self, decoder: Decoder, adapters: Residency, budget: Budget) -> None:
        config, kernels = decoder.config, decoder.kernels
        self._decoder = decoder
        self._adapters = adapters
        self._rotary = rotary_table(config, budget.max_model_len).to(kernels.device)
        shape = (budget.kv_blocks, config.kv_heads, config.head_dim)
        self._caches = [
            KVCache.empty(*shape, kernels.dtype, kernels.device) for _ in range(config.layers)
        ]

    @torch.inference_mode()
    def run(self, batch: Batch) -> dict[Sequence, Token | None]:
        # An adapter's tokens lie side by side, so that they share its matrices' loads.
        batch = dict(sorted(batch.items(), key=lambda item: item[0].request.adapter or ""))
        ends = dict(zip(batch, itertools.accumulate(batch.values()), strict=True))
        sampled = [s for s, count in batch.items() if s.computed + count == len(s.tokens)]
        ids = [t for s, count in batch.items() for t in s.tokens[s.computed : s.computed + count]]
        device = self._decoder.kernels.device
        step = Step(
            token_ids=torch.tensor(ids, device=device),
            attention=plan_attention([(s.computed, n, s.blocks) for s, n in batch.items()], device),
            lora=self._group(batch),
            sampled_rows=torch.tensor([ends[s] - 1 for s in sampled], device=device).long(),
            sampled_lora=self._group(dict.fromkeys(sampled, 1)),
        )
        logits = self._decoder.forward(step, self._caches, self._rotary)
        rules, draws = [s.request.sampling for s in sampled], [s.random.random() for s in sampled]
        return dict(zip(sampled, sample(logits, rules, draws), strict=True))

    def _group(self, batch: Batch) -> LoraBatch | None:
        residents = [self._adapters.residents.get(s.request.adapter or "") for s in batch]
        slots = [resident.slot if resident else None for resident in residents]
        max_rank = max((resident.max_rank for resident in residents if resident), default=0)
        runs = zip(batch.values(), slots, strict=True)
        return group_by_adapter(self._adapters.weights, runs, max_rank)
