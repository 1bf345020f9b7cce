"""From logits to tokens. Each request brings its own random number, so a batch changes nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_server.engine.request import Sampling, Token

_GREEDY_BELOW = 1e-5
_SHORTLIST = 256  # holds nearly every nucleus, and is far cheaper than sorting the vocabulary


def sample(logits: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> list[Token | None]:
    """A token for each row, given a draw from [0, 1); None for a row that is not finite."""
    logits = logits.float()
    chosen = _argmax(logits)  # which takes NaN for the largest
    peaks = logits.gather(1, chosen[:, None])[:, 0]
    finite = peaks.isfinite().tolist()
    random_rows = [i for i, r in enumerate(rules) if r.temperature >= _GREEDY_BELOW and finite[i]]
    for filtered in (False, True):
        if rows := [i for i in random_rows if _is_filtered(rules[i]) == filtered]:
            temperatures = logits.new_tensor([[rules[i].temperature] for i in rows])
            weights = logits[rows].sub_(peaks[rows, None]).div_(temperatures).exp_()
            points = logits.new_tensor([[draws[i]] for i in rows])
            if filtered:
                weights, ids = _keep_likeliest(weights, [rules[i] for i in rows])
                chosen[rows] = ids.gather(1, _pick(weights, points))[:, 0]
            else:
                chosen[rows] = _pick(weights, points)[:, 0]
    tokens = _with_logprobs(logits, chosen, rules)
    return [token if ok else None for token, ok in zip(tokens, finite, strict=True)]


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy's is vectorised, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(axis=1))
    return logits.argmax(dim=1)


def _is_filtered(rule: Sampling) -> bool:
    return rule.top_k > 0 or rule.top_p < 1


def _pick(weights: Tensor, points: Tensor) -> Tensor:
    running = weights.cumsum(dim=1)
    total = running[:, -1:]
    # A draw may round up to 1; staying below the total keeps it off the weights of 0 at the end.
    return torch.searchsorted(running, total * points.clamp(max=1 - 2**-23), right=True)


def _keep_likeliest(weights: Tensor, rules: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """Top-k and then top-p, as transformers does. Returns sorted weights, and their token ids."""
    vocabulary = weights.shape[1]
    counts = [min(rule.top_k or vocabulary, vocabulary) for rule in rules]
    top_k = torch.tensor(counts, device=weights.device)[:, None]
    top_p = weights.new_tensor([[rule.top_p] for rule in rules])
    shortlist = min(vocabulary, max([_SHORTLIST, *(k for k in counts if k < vocabulary)]))
    whole = weights.sum(dim=1, keepdim=True)
    best, ids = weights.topk(shortlist)
    if ((top_k > shortlist) & (best.sum(dim=1, keepdim=True) < top_p * whole)).any():
        best, ids = weights.sort(dim=1, descending=True, stable=True)
    best.masked_fill_(torch.arange(best.shape[1], device=best.device) >= top_k, 0)
    running = best.cumsum(dim=1)
    mass = torch.where(top_k < vocabulary, running[:, -1:], whole)
    best[:, 1:].masked_fill_(running[:, :-1] >= top_p * mass, 0)
    return best, ids


def _with_logprobs(logits: Tensor, chosen: Tensor, rules: Sequence[Sampling]) -> list[Token]:
    """Log-probabilities are the model's own, from before temperature and filters."""
    tokens = [Token(token) for token in chosen.tolist()]
    if rows := [i for i, rule in enumerate(rules) if rule.logprobs is not None]:
        logprobs = logits[rows].log_softmax(dim=1)
        own = logprobs.gather(1, chosen[rows, None])[:, 0].tolist()
        best = logprobs.topk(max(rules[i].logprobs or 0 for i in rows))
        for i, value, ids, values in zip(
            rows, own, best.indices.tolist(), best.values.tolist(), strict=True
        ):
            alternatives = list(zip(ids, values, strict=True))[: rules[i].logprobs]
            tokens[i] = Token(tokens[i].id, value, alternatives)
    return tokens
