"""Turns a batch into tensors and tables, runs the model once, and samples."""

import itertools

import torch
from torch import Tensor

from lorafleet_kernels.tables import KVCache, group_by_adapter, plan_attention
from lorafleet_server.engine.budget import Budget
from lorafleet_server.engine.request import Token
from lorafleet_server.engine.residency import Residency
from lorafleet_server.engine.sampler import sample, score
from lorafleet_server.engine.scheduler import Batch
from lorafleet_server.engine.sequence import Sequence
from lorafleet_server.engine.steering import Steered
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
        # How many of each one's last rows need logits: one to sample from, or more for a prompt's.
        wanted = {
            s: count if count < due else due
            for s, count in batch.items()
            if (due := s.computed + count - s.first_logits) > 0
        }
        kept = [row for s, count in wanted.items() for row in range(ends[s] - count, ends[s])]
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
            sampled_rows=torch.tensor(kept, device=device).long(),
            sampled_adapters=self._group(wanted),
        )
        logits = self._decoder.forward(step, self._caches)
        tokens: dict[Sequence, Token | None] = {}
        last_rows = {}
        for (sequence, count), end in zip(
            wanted.items(), itertools.accumulate(wanted.values()), strict=True
        ):
            at_end = sequence.computed + batch[sequence] == len(sequence.tokens)
            if count > at_end and not _score(sequence, logits[end - count : end - at_end]):
                tokens[sequence] = None
            elif at_end and not sequence.lacks_mask:
                last_rows[sequence] = end - 1
        if len(last_rows) < len(logits):
            logits = logits[list(last_rows.values())]
        return tokens | _sample(list(last_rows), logits)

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


def _score(sequence: Sequence, logits: Tensor) -> bool:
    """Notes the log-probabilities of its prompt's next tokens. False if they are not finite."""
    request, done = sequence.request, len(sequence.scored)
    tokens = request.prompt[done : done + len(logits)]
    scored = score(logits, tokens, request.sampling.prompt_logprobs or 0)
    sequence.scored += scored or []
    return scored is not None


def _sample(sequences: list[Sequence], logits: Tensor) -> dict[Sequence, Token | None]:
    rules, draws = [s.request.sampling for s in sequences], [s.random.random() for s in sequences]
    steered = [
        Steered(row, s.request.sampling, s.tokens, len(s.request.prompt), s.mask)
        for row, s in enumerate(sequences)
        if s.steers
    ]
    return dict(zip(sequences, sample(logits, rules, draws, steered), strict=True))
