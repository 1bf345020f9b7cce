"""Turns a batch into tensors and tables, runs the model once, and samples."""

import itertools
import logging

import torch
from torch import Tensor

from lorafleet_kernels.tables import KVCache
from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.cache.budget import Budget
from lorafleet_server.engine.execution.cuda_graphs import Replays
from lorafleet_server.engine.execution.warmup import Rehearsal
from lorafleet_server.engine.execution.work import Grouping, Work, eager_step
from lorafleet_server.engine.request import Token
from lorafleet_server.engine.sampling.logits_processors import ProcessorRow
from lorafleet_server.engine.sampling.sampler import sample, score
from lorafleet_server.engine.scheduling.scheduler import Batch
from lorafleet_server.engine.scheduling.sequence import Sequence
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora.batch import AdapterRun
from lorafleet_server.lora.residency import Residency
from lorafleet_server.models.batch import Span
from lorafleet_server.models.interface import Cache, Model, PagedSpec

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, model: Model, adapters: Residency, budget: Budget, settings: EngineSettings
    ) -> None:
        kernels = model.kernels
        self._model = model
        self._adapters = adapters
        self._caches: Cache = [
            KVCache.empty(budget.kv_blocks, s.kv_heads, s.head_dim, kernels.dtype, kernels.device)
            if isinstance(s, PagedSpec)
            else {}
            for s in model.cache_specs()
        ]
        self.replays = self._prepare(budget, settings)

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
        spans = [(s.computed, count, s.blocks) for s, count in batch.items()]
        sequences = [
            Span(
                s.request.id,
                s.computed,
                s.tokens[s.computed : s.computed + count],
                len(s.request.prompt),
                len(s.tokens),
                [s.blocks],
                s.request.adapter,
                wanted.get(s, 0),
            )
            for s, count in batch.items()
        ]
        work = Work(rows, spans, self._group(batch), kept, self._group(wanted), sequences)
        logits = self._forward(work)
        if logits.is_cuda and any(s.lacks_mask for s in wanted):
            torch.cuda.current_stream().synchronize()  # the masks come while the GPU works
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
            logits = logits[upload(list(last_rows.values()), logits.device, torch.int64)]
        return tokens | _sample(list(last_rows), logits)

    @torch.inference_mode()
    def _prepare(self, budget: Budget, settings: EngineSettings) -> Replays | None:
        """Compiles all that a request could need, then captures graphs and checks them."""
        model, weights = self._model, self._adapters.weights
        capture = model.kernels.capture
        # A rank whose GPU fell back to the reference must still join the others' rehearsal.
        if capture is None and model.kernels.device.type == "cpu":
            return None
        rehearsal = Rehearsal(model, weights)
        rehearsal.compile()
        if capture is None or settings.enforce_eager or not model.capturable:
            return None
        rows = min(settings.max_num_seqs, budget.kv_blocks)
        try:
            replays = Replays(model, weights, self._caches, capture, rows, budget.max_model_len)
            rehearsal.check(replays, self._caches)
        except Exception as error:  # drivers raise anything
            log.warning(
                "SLOW PATH: decoding without CUDA graphs. Answers are right, but slower. %s: %s",
                type(error).__name__,
                error,
            )
            return None
        log.info(
            "Using CUDA graphs for up to %d rows, which passed their self-test.", replays.sizes[-1]
        )
        return replays

    def _forward(self, work: Work) -> Tensor:
        if self.replays and self.replays.covers(work):
            return self.replays.run(work)
        step = eager_step(work, self._model, self._adapters.weights)
        return self._model.head(self._model.forward(step, self._caches), step)

    def _group(self, batch: Batch) -> Grouping:
        runs = []
        for digest, sequences in itertools.groupby(batch, key=lambda s: s.request.adapter):
            run = AdapterRun(sum(batch[sequence] for sequence in sequences))
            if digest:
                resident = self._adapters.residents[digest]
                run = AdapterRun(run.tokens, resident.slot, resident.bound.result())
            runs.append(run)
        return runs


def _score(sequence: Sequence, logits: Tensor) -> bool:
    """Notes the log-probabilities of its prompt's next tokens. False if they are not finite."""
    request, done = sequence.request, len(sequence.scored)
    tokens = request.prompt[done : done + len(logits)]
    scored = score(logits, tokens, request.sampling.prompt_logprobs or 0)
    sequence.scored += scored or []
    return scored is not None


def _sample(sequences: list[Sequence], logits: Tensor) -> dict[Sequence, Token | None]:
    rules, draws = [s.request.sampling for s in sequences], [s.random.random() for s in sequences]
    processed = [
        ProcessorRow(row, s.request.sampling, s.tokens, len(s.request.prompt), s.mask)
        for row, s in enumerate(sequences)
        if s.has_processors
    ]
    return dict(zip(sequences, sample(logits, rules, draws, processed), strict=True))
