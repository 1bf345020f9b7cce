"""Chooses each token's experts, and sorts a step's rows by expert, all on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.experts.interface import Choice, Routing

# Merits below any real one: of a NaN, of an expert whose group is out, and of one that is taken.
_UNKNOWN, _OUT, _TAKEN = tl.constexpr(-1e30), tl.constexpr(-2e30), tl.constexpr(-3e30)


class Groups(NamedTuple):
    """A step's rows in the order of their experts, cut into tiles that have one expert each.

    The sort is stable, so within an expert the rows of one adapter stay side by side.
    """

    order: Tensor  # int32 [rows], without the rows whose expert the stack lacks
    tiles: Tensor  # int32 [tiles, 3]: the expert, a place in `order`, and its rows: 0 in padding
    tile_rows: int  # the most that a tile has
    top_k: int  # rows for each token


@triton.jit
def _within_best_groups(merits, expert, count, groups, top_groups):
    group, worth = expert // (count // groups), tl.full(merits.shape, _TAKEN, tl.float32)
    for number in range(groups):
        own = tl.where(group == number, merits, _TAKEN)
        rest = tl.where(expert == tl.argmax(own, 1)[:, None], _TAKEN, own)
        worth = tl.where(group == number, (tl.max(own, 1) + tl.max(rest, 1))[:, None], worth)
    kept = tl.where(expert < count, tl.full(merits.shape, _OUT, tl.float32), _TAKEN)
    for _ in range(top_groups):
        best = group == tl.argmax(worth, 1)[:, None] // (count // groups)
        kept, worth = tl.where(best, merits, kept), tl.where(best, _TAKEN, worth)
    return kept


@triton.jit(
    do_not_specialize=[
        *("tokens", "top_k", "sigmoid", "renormalise", "groups", "top_groups", "bias_stride")
    ]
)
def choose_experts(
    chosen, shares, scores_in, merit_bias, tokens, count, top_k,
    sigmoid, renormalise, groups, top_groups, bias_stride, scale,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """`bias_stride` is from token to token, and -1 for no bias. A tie goes to the first."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    live = (token < tokens) & (expert < count)
    logits = tl.load(scores_in + token * count + expert, live, 0.0).to(tl.float32)
    if sigmoid > 0:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(expert < count, logits, float("-inf"))
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    bias = tl.load(merit_bias + token * bias_stride + expert, live & (bias_stride >= 0), 0.0)
    merits = tl.where(scores + bias > _UNKNOWN, scores + bias, _UNKNOWN)
    merits = tl.where(expert < count, merits, _TAKEN)
    if top_groups < groups:
        merits = _within_best_groups(merits, expert, count, groups, top_groups)
    places = tl.full((ROWS, EXPERTS), -1, tl.int32)
    for place in range(top_k):
        best = expert == tl.argmax(merits, 1)[:, None]
        places, merits = tl.where(best, place, places), tl.where(best, _TAKEN, merits)
    if renormalise > 0:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 1)[:, None] + 1e-20
    at, taken = token * top_k + places, live & (places >= 0)
    tl.store(chosen + at, expert, taken)
    tl.store(shares + at, scores * scale, taken)


@triton.jit(do_not_specialize=["rows", "tile_rows", "tile_count"])
def sort_rows(
    order, tiles, chosen, rows, tile_rows, tile_count, BLOCK: tl.constexpr, EXPERTS: tl.constexpr
):
    """A program lists one expert's rows. Each counts all experts' rows, so that none waits."""
    expert, count, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    sizes = tl.zeros((EXPERTS,), tl.int32)
    for start in range(0, rows, BLOCK):
        ids = tl.load(chosen + start + lanes, start + lanes < rows, -1)
        sizes += tl.histogram(ids, EXPERTS, (ids >= 0) & (ids < count))
    earlier = tl.where(tl.arange(0, EXPERTS) < expert, sizes, 0)
    first, first_tile = tl.sum(earlier), tl.sum((earlier + tile_rows - 1) // tile_rows)
    end = first
    for start in range(0, rows, BLOCK):
        own = tl.load(chosen + start + lanes, start + lanes < rows, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32)) - 1, start + lanes, own)
        end += tl.sum(own.to(tl.int32))
    # The last expert's tiles go on to the table's end, as its padding.
    own_tiles = (end - first + tile_rows - 1) // tile_rows
    own_tiles = tl.where(expert == count - 1, tile_count - first_tile, own_tiles)
    for start in range(0, own_tiles, BLOCK):
        tile, used = tiles + (first_tile + start + lanes) * 3, start + lanes < own_tiles
        place = first + (start + lanes) * tile_rows
        tl.store(tile, expert, used)
        tl.store(tile + 1, place, used)
        tl.store(tile + 2, tl.maximum(tl.minimum(end - place, tile_rows), 0), used)


def choice_tile(experts: int) -> dict[str, int]:
    """A warp for each token, so that its many reductions wait for no other."""
    return {"ROWS": 1, "EXPERTS": max(32, triton.next_power_of_2(experts)), "num_warps": 1}


def sort_tile(experts: int) -> dict[str, int]:
    return {"BLOCK": 512, "EXPERTS": choice_tile(experts)["EXPERTS"]}


def route(logits: Tensor, rule: Routing, bias: Tensor | None) -> Choice:
    tokens, count = logits.shape
    chosen, shares = (
        logits.new_empty(tokens, rule.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)
    )
    sizes = choice_tile(count)
    if logits.is_cpu:  # the interpreter's time goes by programs, whatever their size
        sizes["ROWS"] = 32
    bias_stride = -1 if bias is None else count * (bias.dim() - 1)
    choose_experts[(triton.cdiv(tokens, sizes["ROWS"]),)](
        chosen, shares, logits, shares if bias is None else bias, tokens, count, rule.top_k,
        int(rule.sigmoid), int(rule.renormalise), rule.groups, rule.top_groups, bias_stride,
        float(rule.scale), **sizes,
    )  # fmt: skip
    return Choice(chosen, shares)


def group(chosen: Tensor, experts: int, tile_rows: int) -> Groups:
    """The table has room for the worst choice, so its size depends only on the count of rows."""
    rows = chosen.numel()
    used = min(rows, experts)  # each of which may end in a tile of one row
    order, tiles = chosen.new_empty(rows), chosen.new_empty(used + (rows - used) // tile_rows, 3)
    sort_rows[(experts,)](order, tiles, chosen, rows, tile_rows, len(tiles), **sort_tile(experts))
    return Groups(order, tiles, tile_rows, chosen.shape[1])
