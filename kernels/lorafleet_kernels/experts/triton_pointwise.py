"""The experts' activation, and the weighted sum of each token's rows."""

import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.experts.interface import Choice, Gating
from lorafleet_kernels.triton import pointwise

# GELU's tanh form is x sigmoid(a x + b x^3).
_GELU = 1.5957691216, 1.5957691216 * 0.044715
_WIDEST = 1024  # columns of a program


@triton.jit(do_not_specialize=["rows"])
def activate(
    out, gate_up, rows, width, slope, cubic, limit, offset, factor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (columns < width)
    at = gate_up + row * 2 * width + columns
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + width, live, 0.0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)  # `minimum` would hide a NaN
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    values = gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + offset) * factor
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["tokens", "top_k", "count"])
def add_rows(
    out, y, chosen, shares, tokens, top_k, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Adds a token's rows in the order of its choices. One whose expert is not here is not read."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for place in range(top_k):
        row = token * top_k + place
        expert = tl.load(chosen + row, token < tokens, -1)
        here = (expert >= 0) & (expert < count)
        values = tl.load(y + row * width + columns, here & (columns < width), 0.0)
        total += values.to(tl.float32) * tl.load(shares + row, here, 0.0)
    live = (token < tokens) & (columns < width)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), live)


def gate(gate_up: Tensor, gating: Gating) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    grid, sizes = _cover(out)
    curve = _GELU if gating.gelu else (gating.alpha, 0)
    numbers = *curve, gating.limit, gating.offset, gating.factor
    activate[grid](out, gate_up, *out.shape, *map(float, numbers), **sizes)
    return out


def weighted_sum(rows: Tensor, choice: Choice, experts: int) -> Tensor:
    (tokens, top_k), width = choice.experts.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    grid, sizes = _cover(out)
    add_rows[grid](out, rows, *choice, tokens, top_k, experts, width, **sizes)
    return out


def _cover(out: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    rows, width = out.shape
    sizes = pointwise.tile(min(width, _WIDEST))
    return (triton.cdiv(rows, sizes["ROWS"]), triton.cdiv(width, sizes["COLUMNS"])), sizes
