"""The last stage of a step: from its logits to each sequence's next token."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.request import EngineError, Token
from lorafleet_server.engine.sampling.logits_processors import ProcessorRow
from lorafleet_server.engine.sampling.sampler import sample, score
from lorafleet_server.engine.scheduling.sequence import Sequence, Step

Tokens = dict[Sequence, list[Token] | EngineError]
_NOT_FINITE = "the model's logits are NaN or infinite"


class StepSampler:
    """Scores prompts and samples tokens.

    No step waits for a grammar's mask. If one is late, its sequence's logits are kept until it has
    come, since a layer with state could not compute the same token again.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Sequence, Tensor]] = {}  # by request id

    def sample(self, step: Step, logits: Tensor) -> Tokens:
        """The tokens of a step. `logits` has a row for each of its spans' outputs."""
        if logits.is_cuda and any(sequence.lacks_mask for sequence in step):
            torch.cuda.current_stream().synchronize()  # the masks come while the GPU works
        failed: Tokens = {}
        rows: dict[Sequence, int] = {}
        end = 0
        for sequence, span in step.items():
            start, end = end, end + span.output_count
            if not span.output_count or not sequence.awaits(span):
                continue
            is_last = span.start + len(span.tokens) == span.length
            if span.output_count > is_last and not _score(sequence, logits[start : end - is_last]):
                failed[sequence] = EngineError(_NOT_FINITE)
            elif is_last and sequence.lacks_mask:
                self._kept[span.request_id] = sequence, logits[end - 1].clone()
            elif is_last:
                rows[sequence] = end - 1
        if len(rows) < len(logits):
            logits = logits[upload(list(rows.values()), logits.device, torch.int64)]
        return failed | _sample(list(rows), logits) if rows else failed

    def ready(self) -> list[Sequence]:
        """The sequences whose logits were kept, and whose masks have now come."""
        return [sequence for sequence, _ in self._kept.values() if not sequence.lacks_mask]

    def sample_kept(self, sequences: list[Sequence]) -> Tokens:
        """The tokens of sequences that are `ready`."""
        rows = [self._kept.pop(sequence.request.id)[1] for sequence in sequences]
        # They differ in width if some step had an adapter with a larger vocabulary.
        return _sample(sequences, pad_sequence(rows, batch_first=True, padding_value=-torch.inf))

    def forget(self, request_id: int) -> None:
        """Drops what was kept for a sequence that has left the batch."""
        self._kept.pop(request_id, None)


def _score(sequence: Sequence, logits: Tensor) -> bool:
    """Notes the log-probabilities of its prompt's next tokens. False if they are not finite."""
    request, done = sequence.request, len(sequence.prompt_logprobs)
    tokens = request.prompt[done : done + len(logits)]
    scored = score(logits, tokens, request.sampling.prompt_logprobs or 0)
    sequence.prompt_logprobs += scored or []
    return scored is not None


def _sample(sequences: list[Sequence], logits: Tensor) -> Tokens:
    params = [s.request.sampling for s in sequences]
    draws = [s.draw() for s in sequences]
    processed = [
        ProcessorRow(row, s.request.sampling, s.tokens, len(s.request.prompt), *s.masks[:1])
        for row, s in enumerate(sequences)
        if s.has_processors
    ]
    tokens = sample(logits, params, draws, processed)
    return {
        s: [token] if token else EngineError(_NOT_FINITE)
        for s, token in zip(sequences, tokens, strict=True)
    }
