"""Picks every row's token in one launch, with top-k, top-p and min-p and with no sort.

Each filter keeps the tokens down to some logit, its pivot, which bisection finds in a few passes
over the row. The draw is one more such search. Sums have one order, so a row repeats bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"BLOCK": 8192, "num_warps": 32}  # a row has one program, so it is as wide as can be
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load(row, start, vocabulary, BLOCK: tl.constexpr):
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < vocabulary, -_INFINITY)


@triton.jit
def _weight(logit, peak, temperature):
    return tl.exp((logit - peak) / temperature)


@triton.jit
def _extremes(row, vocabulary, BLOCK: tl.constexpr):
    """The largest logit, its first id, and the least that is finite. NaN counts as infinity."""
    peaks = tl.full((BLOCK,), -_INFINITY, tl.float32)
    lows = tl.full((BLOCK,), _INFINITY, tl.float32)
    starts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocabulary, BLOCK):
        logits = _load(row, start, vocabulary, BLOCK)
        logits = tl.where(logits == logits, logits, _INFINITY)
        starts = tl.where(logits > peaks, start, starts)
        peaks = tl.maximum(peaks, logits)
        lows = tl.minimum(lows, tl.where(logits > -_INFINITY, logits, _INFINITY))
    peak = tl.max(peaks)
    best = tl.min(tl.where(peaks == peak, starts + tl.arange(0, BLOCK), vocabulary))
    return peak, best, tl.min(lows)


@triton.jit
def _pivot(
    row, vocabulary, low, peak, temperature, goal, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr
):
    """The logit at which weights or counts from the peak down reach `goal`, and the sum above it.

    It is `low` if they fall short. Both bounds move to logits of the row, so they soon meet.
    """
    high, above = peak, tl.zeros_like(peak)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)
        sums = tl.zeros((BLOCK,), tl.float32)
        next_up = tl.full((BLOCK,), _INFINITY, tl.float32)
        next_down = tl.full((BLOCK,), -_INFINITY, tl.float32)
        for start in range(0, vocabulary, BLOCK):
            logits = _load(row, start, vocabulary, BLOCK)
            is_up = logits >= middle
            sums += tl.where(is_up, 1.0 if BY_COUNT else _weight(logits, peak, temperature), 0.0)
            next_up = tl.minimum(next_up, tl.where(is_up, logits, _INFINITY))
            next_down = tl.maximum(next_down, tl.where(is_up, -_INFINITY, logits))
        total = tl.sum(sums)
        if total >= goal:
            low = tl.min(next_up)
        else:
            high, above = tl.max(next_down), total
    return low, above


@triton.jit
def _masses(row, vocabulary, low, peak, temperature, min_p, BLOCK: tl.constexpr):
    """The weight of the logits from `low` up, that of those which min-p keeps, and their least."""
    whole, likely = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    lows = tl.full((BLOCK,), _INFINITY, tl.float32)
    for start in range(0, vocabulary, BLOCK):
        logits = _load(row, start, vocabulary, BLOCK)
        weights = tl.where(logits >= low, _weight(logits, peak, temperature), 0.0)
        is_likely = (weights >= min_p) & (weights > 0)
        whole += weights
        likely += tl.where(is_likely, weights, 0.0)
        lows = tl.minimum(lows, tl.where(is_likely, logits, _INFINITY))
    return tl.sum(whole), tl.sum(likely), tl.min(lows)


@triton.jit
def _ties_needed(goal, above, weight):
    """How many tokens at a pivot it takes to reach the goal."""
    return tl.maximum(tl.ceil((goal - above) / weight), 1.0)


@triton.jit
def _count(row, vocabulary, logit, BLOCK: tl.constexpr):
    counts = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        counts += tl.where(_load(row, start, vocabulary, BLOCK) == logit, 1.0, 0.0)
    return tl.sum(counts)


@triton.jit
def _weights_within(row, start, vocabulary, low, high, temperature, BLOCK: tl.constexpr):
    logits = _load(row, start, vocabulary, BLOCK)
    is_within = (low <= logits) & (logits <= high)
    return tl.where(is_within, _weight(tl.minimum(logits, high), high, temperature), 0.0)


@triton.jit
def _locate(row, vocabulary, low, high, temperature, target, BLOCK: tl.constexpr):
    """The id at which the weights of the logits from `low` to `high`, by id, pass `target`.

    A logit of `high` weighs 1. However the sums round, the id is one that has a weight.
    """
    first = tl.zeros_like(vocabulary)
    before, running = tl.zeros_like(target), tl.zeros_like(target)
    for start in range(0, vocabulary, BLOCK):
        total = tl.sum(_weights_within(row, start, vocabulary, low, high, temperature, BLOCK))
        may_hold = (total > 0) & (running <= target)
        first, before = tl.where(may_hold, start, first), tl.where(may_hold, running, before)
        running += total
    weights = _weights_within(row, first, vocabulary, low, high, temperature, BLOCK)
    places = tl.arange(0, BLOCK)
    last = tl.max(tl.where(weights > 0, places, 0))
    has_passed = (before + tl.cumsum(weights, 0) > target) & (weights > 0)
    return first + tl.min(tl.where(has_passed, places, last))


@triton.jit(do_not_specialize=["rows", "vocabulary"], do_not_specialize_on_alignment=["logits"])
def pick_tokens(picked, logits, settings, rows, vocabulary, BLOCK: tl.constexpr):
    number = tl.program_id(0)
    row, own = logits + number.to(tl.int64) * vocabulary, settings + number * 5
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    min_p, draw = tl.load(own + 3), tl.load(own + 4)
    peak, token, low = _extremes(row, vocabulary, BLOCK)
    is_finite = tl.abs(peak) < _INFINITY
    if is_finite & (temperature > 0):
        if (top_k > 0) & (top_k < vocabulary):
            low, _ = _pivot(row, vocabulary, low, peak, temperature, top_k, True, BLOCK)
        whole, kept, low = _masses(row, vocabulary, low, peak, temperature, min_p, BLOCK)
        high, target = peak, draw * kept
        if top_k > 0:
            goal, most_ties = top_p * whole, vocabulary.to(tl.float32)
            if goal < kept:
                low, above = _pivot(row, vocabulary, low, peak, temperature, goal, False, BLOCK)
                weight = _weight(low, peak, temperature)
                most_ties = _ties_needed(goal, above, weight)
                kept = tl.minimum(kept, above + most_ties * weight)
            goal = draw * kept
            high, above = _pivot(row, vocabulary, low, peak, temperature, goal, False, BLOCK)
            ties = _ties_needed(goal, above, _weight(high, peak, temperature))
            ties = tl.where(high == low, tl.minimum(ties, most_ties), ties)
            low, target = high, tl.maximum(_count(row, vocabulary, high, BLOCK) - ties, 0.0)
        token = _locate(row, vocabulary, low, high, temperature, target, BLOCK)
    tl.store(picked + number, token)
    tl.store(picked + rows + number, is_finite.to(tl.int64))


def pick(logits: Tensor, settings: Tensor) -> Tensor:
    """[2, rows]: each row's token, and whether its largest logit is finite.

    `logits` is fp32. `settings` is fp32 [rows, 5]: the temperature (0 for the likeliest token),
    top-k, top-p, min-p and a draw from [0, 1]. With a top-k of 0, top-p is not applied and the draw
    goes through the tokens by id. Otherwise it goes from the likeliest down, and among equals from
    the last id.
    """
    rows, vocabulary = logits.shape
    picked = logits.new_empty(2, rows, dtype=torch.int64)
    pick_tokens[(rows,)](picked, logits.contiguous(), settings, rows, vocabulary, **TILE)
    return picked
