"""From logits to tokens. Each request brings its own random number, so a batch changes nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.request import SamplingParams, Token
from lorafleet_server.engine.sampling.device_sampler import (
    GREEDY_BELOW,
    is_filtered,
    sample_on_device,
)
from lorafleet_server.engine.sampling.logits_processors import ProcessorRow, apply_processors
from lorafleet_server.engine.sampling.warpers import warp

_SHORTLIST = 256  # holds nearly every nucleus, and is far cheaper than sorting the vocabulary
_SCORED_AT_ONCE = 32  # rows, each of which takes a vocabulary's worth of memory


def sample(
    logits: Tensor,
    params: Sequence[SamplingParams],
    draws: Sequence[float],
    processed: Sequence[ProcessorRow] = (),
) -> list[Token | None]:
    """Picks a token for each row, given a draw from [0, 1). A row that is not finite gets None."""
    logits = raw = logits.float()
    if processed:
        if any(row.sampling.logprobs is not None for row in processed):
            logits = raw.clone()
        apply_processors(logits, processed)
        params = warp(logits, params, processed)
    if not logits.is_cpu:
        return sample_on_device(logits, raw, params, draws)
    # numpy's is vectorised, and torch's is not. Both take NaN for the largest.
    chosen = torch.from_numpy(logits.numpy().argmax(axis=1))
    peaks = logits.gather(1, chosen[:, None])[:, 0]
    finite = peaks.isfinite().tolist()
    random_rows = [i for i, r in enumerate(params) if r.temperature >= GREEDY_BELOW and finite[i]]
    for filtered in (False, True):
        if rows := [i for i in random_rows if is_filtered(params[i]) == filtered]:
            temperatures = logits.new_tensor([[params[i].temperature] for i in rows])
            weights = logits[rows].sub_(peaks[rows, None]).div_(temperatures).exp_()
            points = logits.new_tensor([[draws[i]] for i in rows])
            ids = None
            if filtered:
                weights, ids = _keep_likeliest(weights, [params[i] for i in rows])
            if any(params[i].min_p for i in rows):  # the likeliest has a weight of 1
                weights.masked_fill_(
                    weights < logits.new_tensor([[params[i].min_p] for i in rows]), 0
                )
            picked = _pick(weights, points)
            chosen[rows] = (picked if ids is None else ids.gather(1, picked))[:, 0]
    tokens = _with_logprobs(raw, chosen, params)
    return [token if ok else None for token, ok in zip(tokens, finite, strict=True)]


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Token] | None:
    """The log-probability of each of `tokens` in its row of logits. None if a row has NaN."""
    scored = []
    ids = upload(tokens, logits.device)[:, None]
    for rows, given in zip(logits.split(_SCORED_AT_ONCE), ids.split(_SCORED_AT_ONCE), strict=True):
        logprobs = rows.float().log_softmax(dim=1)
        actual, best = logprobs.gather(1, given), logprobs.topk(alternatives)
        if actual.isnan().any():
            return None
        ranks = (logprobs > actual).sum(dim=1) + 1
        columns = (given[:, 0], actual[:, 0], best.indices, best.values, ranks)
        for token, logprob, others, values, rank in zip(*map(Tensor.tolist, columns), strict=True):
            scored.append(Token(token, logprob, list(zip(others, values, strict=True)), rank))
    return scored


def _pick(weights: Tensor, points: Tensor) -> Tensor:
    running = weights.cumsum(dim=1)
    total = running[:, -1:]
    # A draw may round up to 1; staying below the total keeps it off the weights of 0 at the end.
    return torch.searchsorted(running, total * points.clamp(max=1 - 2**-23), right=True)


def _keep_likeliest(weights: Tensor, params: Sequence[SamplingParams]) -> tuple[Tensor, Tensor]:
    """Top-k and then top-p, as transformers does. Returns sorted weights, and their token ids."""
    vocabulary = weights.shape[1]
    counts = [min(sampling.top_k or vocabulary, vocabulary) for sampling in params]
    top_k = torch.tensor(counts)[:, None]
    top_p = weights.new_tensor([[sampling.top_p] for sampling in params])
    shortlist = min(vocabulary, max([_SHORTLIST, *(k for k in counts if k < vocabulary)]))
    whole = weights.sum(dim=1, keepdim=True)
    best, ids = weights.topk(shortlist)
    if ((top_k > shortlist) & (best.sum(dim=1, keepdim=True) < top_p * whole)).any():
        best, ids = weights.sort(dim=1, descending=True, stable=True)
    best.masked_fill_(torch.arange(best.shape[1]) >= top_k, 0)
    running = best.cumsum(dim=1)
    mass = torch.where(top_k < vocabulary, running[:, -1:], whole)
    best[:, 1:].masked_fill_(running[:, :-1] >= top_p * mass, 0)
    return best, ids


def _with_logprobs(logits: Tensor, chosen: Tensor, params: Sequence[SamplingParams]) -> list[Token]:
    """Log-probabilities are the model's own, from before penalties, temperature and filters."""
    tokens = [Token(token) for token in chosen.tolist()]
    if rows := [i for i, sampling in enumerate(params) if sampling.logprobs is not None]:
        logprobs = logits[rows].log_softmax(dim=1)
        picked = logprobs.gather(1, chosen[rows, None])[:, 0].tolist()
        best = logprobs.topk(max(params[i].logprobs or 0 for i in rows))
        for i, value, ids, values in zip(
            rows, picked, best.indices.tolist(), best.values.tolist(), strict=True
        ):
            alternatives = list(zip(ids, values, strict=True))[: params[i].logprobs]
            tokens[i] = Token(tokens[i].id, value, alternatives)
    return tokens
