"""Norms, the gate and rotary, as one launch each where torch would take up to a dozen."""

import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import BLOCK_TOKENS, HeadLayout, KVCache

_ELEMENTS = 1024  # of a program, unless one row has more


@triton.jit(do_not_specialize=["rows", "own_gains", "step"])
def rms_norm(
    out, x, delta, gain, rows, own_gains, heads, first, step, stride, width, eps,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one of a token's `heads`. With ADD, `delta` is first added to `x` in place."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, columns = row // heads, tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (columns < width)
    at = token * stride + (first + row % heads * step) * width + columns
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(delta + at, live, 0.0).to(tl.float32)
        tl.store(x + at, values, live)
    values *= tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    values *= tl.load(gain + token * own_gains * width + columns, live, 0.0)
    tl.store(out + at, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["tokens"])
def gated(
    out, gate_up, tokens, width, factor,
    GELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (token < tokens) & (columns < width)
    at = gate_up + token * 2 * width + columns
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + width, live, 0.0).to(tl.float32)
    # GELU's tanh form is x sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)).
    opening = 1.5957691216 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    values = gate * tl.sigmoid(opening) * factor * up
    tl.store(out + token * width + columns, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["rows", "heads"])
def output_gate(out, qkv, rows, heads, stride, head_dim, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A row is one head of `out`, whose gate follows its query in `qkv`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, COLUMNS)[None, :]
    live, at = (row < rows) & (dims < head_dim), out + row * head_dim + dims
    gate = tl.load(qkv + row // heads * stride + (row % heads * 2 + 1) * head_dim + dims, live, 0.0)
    values = tl.load(at, live, 0.0).to(tl.float32) * tl.sigmoid(gate.to(tl.float32))
    tl.store(at, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["tokens", "kv_heads", "gated", "pairs", "scaled"])
def rotary(
    q, keys, values, qkv, angles, slots, tokens, stride, heads, kv_heads, head_dim,
    gated, pairs, scaled,
    INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row is one head of q, k or v. A token with a negative slot stores nothing in the cache."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (heads + 2 * kv_heads), row % (heads + 2 * kv_heads)
    dims = tl.arange(0, COLUMNS)[None, :]
    live = (token < tokens) & (dims < head_dim)
    if INTERLEAVED:
        pair, leads, other = dims // 2, dims % 2 == 0, dims ^ 1
    else:
        leads = dims < pairs
        pair, other = (
            tl.where(leads, dims, dims - pairs),
            tl.where(leads, dims + pairs, dims - pairs),
        )
    is_value = head >= heads + kv_heads
    turns = live & (dims < 2 * pairs) & ~is_value
    own_angles = angles + token * (2 * pairs + scaled)
    cos = tl.load(own_angles + pair, turns, 1.0)
    sin = tl.load(own_angles + pairs + pair, turns, 0.0)
    factor = tl.load(own_angles + 2 * pairs, (token < tokens) & (head < heads) & (scaled > 0), 1.0)
    source = qkv + (row + gated * (token * heads + tl.minimum(head, heads))) * head_dim
    own = tl.load(source + dims, live, 0.0).to(tl.float32)
    partner = tl.load(source + other, turns, 0.0).to(tl.float32)
    turned = (own * cos + tl.where(leads, -partner, partner) * sin) * factor
    turned = turned.to(q.dtype.element_ty)

    tl.store(q + (token * heads + head) * head_dim + dims, turned, live & (head < heads))
    slot = tl.load(slots + token, token < tokens, -1).to(tl.int64)
    kv_head = head - tl.where(is_value, heads + kv_heads, heads)
    page = slot // BLOCK * stride + kv_head * head_dim * BLOCK
    stored = live & (slot >= 0) & (head >= heads)
    tl.store(keys + page + dims * BLOCK + slot % BLOCK, turned, stored & ~is_value)
    tl.store(values + page + slot % BLOCK * head_dim + dims, turned, stored & is_value)


def tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    warps = 4 if columns <= 2048 else 8
    return {"ROWS": max(1, _ELEMENTS // columns), "COLUMNS": columns, "num_warps": warps}


def norm(
    out: Tensor,
    x: Tensor,
    delta: Tensor | None,
    gain: Tensor,
    eps: float,
    first: int = 0,
    heads: int = 1,
    step: int = 1,
) -> Tensor:
    rows, width = len(x) * heads, gain.shape[-1]
    sizes = tile(width)
    rms_norm[(triton.cdiv(rows, sizes["ROWS"]),)](
        out, x, x if delta is None else delta, gain,
        rows, gain.dim() - 1, heads, first, step, x.shape[1], width, float(eps),
        ADD=delta is not None, **sizes,
    )  # fmt: skip
    return out


def gate(gate_up: Tensor, gelu: bool, factor: float) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out, sizes = gate_up.new_empty(tokens, width), tile(min(width, _ELEMENTS))
    gated[triton.cdiv(tokens, sizes["ROWS"]), triton.cdiv(width, sizes["COLUMNS"])](
        out, gate_up, tokens, width, float(factor), GELU=gelu, **sizes
    )
    return out


def gate_heads(out: Tensor, qkv: Tensor) -> None:
    tokens, heads, head_dim = out.shape
    sizes = tile(head_dim)
    output_gate[(triton.cdiv(tokens * heads, sizes["ROWS"]),)](
        out, qkv, tokens * heads, heads, qkv.shape[1], head_dim, **sizes
    )


def rotate_and_store(
    qkv: Tensor,
    angles: Tensor,
    interleaved: bool,
    cache: KVCache,
    slots: Tensor,
    layout: HeadLayout,
) -> Tensor:
    (heads, kv_heads), head_dim = layout.counts(qkv, cache), cache.values.shape[3]
    q = qkv.new_empty(len(qkv), heads, head_dim)
    sizes = tile(head_dim)
    if qkv.is_cpu:  # the interpreter's time goes by programs, whatever their size
        sizes["ROWS"] *= 16
    rotary[(triton.cdiv(len(q) * (heads + 2 * kv_heads), sizes["ROWS"]),)](
        q, cache.keys, cache.values, qkv, angles, slots,
        len(q), cache.keys.stride(0), heads, kv_heads, head_dim,
        int(layout.gated), *divmod(angles.shape[1], 2),
        INTERLEAVED=interleaved, BLOCK=BLOCK_TOKENS, **sizes,
    )  # fmt: skip
    return q
