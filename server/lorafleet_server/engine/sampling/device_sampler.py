"""The sampler for a GPU. No branch depends on the logits, and one copy brings the results.

Weights are summed as integers. A parallel sum of floats may differ from run to run, and may rise
at a token whose weight is 0.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.request import SamplingParams, Token

GREEDY_BELOW = 1e-5
_LIKELIEST = 2.0**40  # its weight, which leaves room to sum a vocabulary of 8 million


def is_filtered(sampling: SamplingParams) -> bool:
    """Whether top-k or top-p applies, either of which needs the tokens in order."""
    return sampling.top_k > 0 or sampling.top_p < 1


def sample_on_device(
    logits: Tensor, raw: Tensor, params: Sequence[SamplingParams], draws: Sequence[float]
) -> list[Token | None]:
    """As `sampler.sample`, after the processors. Log-probabilities are from the `raw` logits."""
    peaks, chosen = logits.max(dim=1)  # which takes NaN for the largest
    random_rows = [i for i, sampling in enumerate(params) if sampling.temperature >= GREEDY_BELOW]
    for filtered in (False, True):
        if some := [i for i in random_rows if is_filtered(params[i]) == filtered]:
            rows = upload(some, logits.device)
            below_peak = logits[rows].sub_(peaks[rows, None])
            drawn = _draw(below_peak, [params[i] for i in some], [draws[i] for i in some], filtered)
            chosen.index_copy_(0, rows, drawn)

    columns = [chosen[:, None], peaks.isfinite()[:, None]]
    if counts := [sampling.logprobs for sampling in params if sampling.logprobs is not None]:
        logprobs = raw.log_softmax(dim=1)
        best = logprobs.topk(max(counts))
        columns += [logprobs.gather(1, chosen[:, None]), best.indices, best.values]
    results = torch.cat([column.double() for column in columns], dim=1).tolist()

    tokens: list[Token | None] = []
    for sampling, (token, finite, *rest) in zip(params, results, strict=True):
        if not finite or sampling.logprobs is None:
            tokens.append(Token(int(token)) if finite else None)
            continue
        ids, values = rest[1 : 1 + sampling.logprobs], rest[1 + max(counts) :]
        tokens.append(Token(int(token), rest[0], list(zip(map(int, ids), values, strict=False))))
    return tokens


def _draw(
    below_peak: Tensor, params: Sequence[SamplingParams], draws: Sequence[float], filtered: bool
) -> Tensor:
    vocabulary, device = below_peak.shape[1], below_peak.device
    settings = [
        (
            sampling.temperature,
            min(sampling.top_k or vocabulary, vocabulary),
            sampling.top_p,
            sampling.min_p,
            draw,
        )
        for sampling, draw in zip(params, draws, strict=True)
    ]
    temperature, top_k, top_p, min_p, point = upload(settings, device, torch.float64).split(1, 1)
    shares, ids = below_peak.div_(temperature.float()).exp_().nan_to_num_(0), None
    if filtered:
        shares, ids = shares.sort(dim=1, descending=True, stable=True)
    weights = (shares * _LIKELIEST).long()
    if filtered:  # top-k and then top-p, as transformers does
        weights.masked_fill_(torch.arange(vocabulary, device=device) >= top_k.long(), 0)
        running = weights.cumsum(dim=1)
        enough = (running[:, -1:] * top_p).ceil().long()
        weights[:, 1:].masked_fill_(running[:, :-1] >= enough, 0)
    running = weights.masked_fill_(shares < min_p.float(), 0).cumsum(dim=1)
    total = running[:, -1:]
    # The clamp is for a row that is not finite, which has no weight at all.
    target = torch.minimum((total * point).long(), total - 1).clamp(min=0)
    picked = torch.searchsorted(running, target, right=True).clamp(max=vocabulary - 1)
    return (picked if ids is None else ids.gather(1, picked))[:, 0]
