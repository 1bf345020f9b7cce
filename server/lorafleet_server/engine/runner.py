"""Turns a batch into tensors and tables, runs the model once, and samples."""

import itertools

import torch

from lorafleet_kernels.tables import KVCache, group_by_adapter, plan_attention
from lorafleet_server.engine.budget import Budget
from lorafleet_server.engine.request import Token
from lorafleet_server.engine.residency import Residency
from lorafleet_server.engine.sampler import sample
from lorafleet_server.engine.scheduler import Batch, Sequence
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.step import Adapters, Step


class Runner:
    def __init__(self, decoder: Decoder, adapters: Residency, budget: Budget) -> None:
        config, kernels = decoder.config, decoder.kernels
        self._decoder = decoder
        self._adapters = adapters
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
        rows = [
            (s.tokens[position], position, len(s.request.prompt), len(s.tokens))
            for s, count in batch.items()
            for position in range(s.computed, s.computed + count)
        ]
        device, kinds = self._decoder.kernels.device, self._decoder.config.attention
        table = torch.tensor(rows, device=device)
        step = Step(
            token_ids=table[:, 0].contiguous(),
            angles={name: kind.rotary.angles(table[:, 1:]) for name, kind in kinds.items()},
            attention=plan_attention([(s.computed, n, s.blocks) for s, n in batch.items()], device),
            adapters=self._group(batch),
            sampled_rows=torch.tensor([ends[s] - 1 for s in sampled], device=device).long(),
            sampled_adapters=self._group(dict.fromkeys(sampled, 1)),
        )
        logits = self._decoder.forward(step, self._caches)
        rules, draws = [s.request.sampling for s in sampled], [s.random.random() for s in sampled]
        return dict(zip(sampled, sample(logits, rules, draws), strict=True))

    def _group(self, batch: Batch) -> Adapters:
        runs: list[tuple[int, int | None]] = []
        own, max_rank, end = [], 0, 0
        for digest, sequences in itertools.groupby(batch, key=lambda s: s.request.adapter):
            start, end = end, end + sum(batch[sequence] for sequence in sequences)
            slot = None
            if digest:
                resident = self._adapters.residents[digest]
                slot, bound = resident.slot, resident.bound.result()
                max_rank = max(max_rank, bound.max_rank)
                if bound.own:
                    own.append((slice(start, end), bound.own))
            runs.append((end - start, slot))
        return Adapters(group_by_adapter(self._adapters.weights, runs, max_rank), own)
