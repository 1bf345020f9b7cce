"""Starts steps and collects their results, so that the caller can work in between."""

import logging

import torch
from torch import Tensor

from lorafleet_server.engine.execution.model_runner import ModelRunner
from lorafleet_server.engine.request import EngineError
from lorafleet_server.engine.sampling.step_sampler import Sampling, StepSampler
from lorafleet_server.engine.scheduling.sequence import PENDING, Results, Step

log = logging.getLogger(__name__)


class StartedStep:
    """A step whose forward pass has been launched. On a GPU it may still be running."""

    def __init__(self, step: Step, logits: Tensor | None, sampler: StepSampler) -> None:
        self._step = step
        self._logits = logits
        self._sampler = sampler
        self._sampling: Sampling | None = None
        self._results: Results | None = None

    def sample(self) -> Sampling:
        """Launches its sampling, the first time that it is called."""
        if self._sampling is None:
            self._sampling, self._logits = self._launch(), None
        return self._sampling

    def results(self) -> Results:
        """Waits for its tokens, the first time that it is called."""
        if self._results is None:
            self._results = Results(self._step, self.sample().wait())
        return self._results

    @torch.inference_mode()
    def _launch(self) -> Sampling:
        try:
            return self._sampler.start(self._step, self._logits)
        except torch.OutOfMemoryError as error:
            failed = [sequence for sequence, span in self._step.items() if sequence.awaits(span)]
            failed += self._sampler.ready()
            log.exception("Sampling for %d requests ran out of memory", len(failed))
            return Sampling(failed=dict.fromkeys(failed, EngineError(str(error))))


class Executor:
    """Runs each step on the `ModelRunner` and samples from its logits, in the order of starting."""

    def __init__(self, model_runner: ModelRunner, device: torch.device) -> None:
        self.model_runner = model_runner
        self._sampler = StepSampler(device)
        self._last = StartedStep({}, None, self._sampler)

    def start(self, step: Step) -> StartedStep:
        """Launches a step, once the one before has given the tokens that it needs."""
        sampled = self._last.results().tokens
        started, spans = {}, []
        for sequence, span in step.items():
            if span.tokens is not PENDING:
                spans.append(span)
            elif isinstance(tokens := sampled.get(sequence), list):
                spans.append(span._replace(tokens=(tokens[0].id,)))
            else:  # it has failed, or its mask is late
                continue
            started[sequence] = span
        logits = self.model_runner.run(spans) if spans else None
        self._last = StartedStep(started, logits, self._sampler)
        return self._last

    def forget(self, request_id: int) -> None:
        """Drops the state and the kept logits of a sequence that has left the batch."""
        self.model_runner.forget(request_id)
        self._sampler.forget(request_id)
