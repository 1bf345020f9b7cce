"""Starts steps and collects their results, so that the caller can work in between.

A step's sampling is launched when the next step starts, which takes its tokens on the device. By
then the host has read the step before, so logits processors know every earlier token. The host
waits once in a step, for tokens that the device has already gone on with.
"""

import logging

import torch
from torch import Tensor

from lorafleet_kernels.download import Fence, download
from lorafleet_kernels.recurrent import ZEROS
from lorafleet_kernels.selftest import compare
from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.execution.model_runner import ModelRunner
from lorafleet_server.engine.request import EngineError
from lorafleet_server.engine.sampling.step_sampler import Sampling, StepSampler
from lorafleet_server.engine.scheduling.sequence import PENDING, Results, Step
from lorafleet_server.models.batch import Span

log = logging.getLogger(__name__)

_CHECKED = -1  # the id of the self-test's request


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
        self._device = device
        self._sampler = StepSampler(device)
        self._last = StartedStep({}, None, self._sampler)

    def start(self, step: Step) -> StartedStep:
        """Launches the last step's sampling and then this step, and waits for neither."""
        last = self._last.sample()
        started, spans, takes_tokens = {}, [], False
        for sequence, span in step.items():
            if span.tokens is not PENDING:
                spans.append(span)
            elif (row := last.row_of(sequence)) is not None:
                spans.append(span._replace(tokens=(~row,)))
                takes_tokens = True
            else:  # it has failed, or its mask is late
                continue
            started[sequence] = span
        logits = self.model_runner.run(spans, last.ids if takes_tokens else None) if spans else None
        self._last = StartedStep(started, logits, self._sampler)
        return self._last

    def check_overlap(self, dtype: torch.dtype) -> None:
        """Raises unless steps that take their tokens on the device give the logits of plain ones.

        Both are launched before either is waited for. The cache must hold no request.
        """
        plain = [self._run_alone(token).cpu() for token in (7, 3)]
        sampled = upload([3, 5, 7], self._device)
        ahead = [(download(self._run_alone(~row, sampled)), Fence(self._device)) for row in (2, 0)]
        for (logits, fence), expected in zip(ahead, plain, strict=True):
            fence.wait()
            compare("a step's logits differ from a plain one's", logits, expected, dtype)

    def forget(self, request_id: int) -> None:
        """Drops the state and the kept logits of a sequence that has left the batch."""
        self.model_runner.forget(request_id)
        self._sampler.forget(request_id)

    def _run_alone(self, token: int, sampled: Tensor | None = None) -> Tensor:
        blocks = [[group] for group in range(len(self.model_runner.layout.windows))]
        span = Span(_CHECKED, 0, (token,), 1, 1, blocks, None, 1, slots=[(1, ZEROS, 0)])
        try:
            return self.model_runner.run([span], sampled)
        finally:
            self.model_runner.forget(_CHECKED)
