"""The gated delta rule on a GPU: the convolution, the recurrence and the norm, a launch each.

A program of the recurrence holds a few rows of one head's matrix in registers for all of a
segment's tokens, so the state is read and written once. Everything between is fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.delta_rule.interface import LENGTH_EPS, DeltaShape, Rounds, State
from lorafleet_kernels.triton import pointwise


@triton.jit
def _inputs_at(inputs, history, token, count, dims, live, stride, channels, KEPT: tl.constexpr):
    """The convolution's inputs, which before the segment's first token are those in the slot."""
    new = tl.load(inputs + token * stride + dims, live & (token >= 0) & (token < count), 0.0)
    old = tl.load(history + (KEPT + token) * channels + dims, live & (token < 0), 0.0)
    return new.to(tl.float32) + old


@triton.jit
def convolve(
    mixed, gates, qkvz, ba, histories, segments, conv, a_log, dt_bias,
    k_first, v_first, key_stride, value_stride, a_first, gate_stride, length_eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEPT: tl.constexpr, KEPT_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one head of q, k or v in one segment. v's also work out their `gates`."""
    segment, head = segments + 4 * tl.program_id(0), tl.program_id(1)
    count = tl.load(segment + 1)
    if count > 0:
        first, read = tl.load(segment).to(tl.int64), tl.load(segment + 2).to(tl.int64)
        heads = KEY_HEADS * GROUP
        channels = 2 * KEY_HEADS * KEY_DIM + heads * VALUE_DIM
        stride, value_head = channels + heads * VALUE_DIM, head - 2 * KEY_HEADS
        is_value, key_head, member = value_head >= 0, value_head // GROUP, value_head % GROUP
        channel = tl.where(
            is_value, 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM, head * KEY_DIM
        )
        column = tl.where(
            is_value,
            v_first + key_head * value_stride + member * VALUE_DIM,
            head // KEY_HEADS * k_first + head % KEY_HEADS * key_stride,
        )
        dims = tl.arange(0, COLUMNS)[None, :]
        live = dims < tl.where(is_value, VALUE_DIM, KEY_DIM)
        inputs = qkvz + first * stride + column
        history = histories + read * KEPT * channels + channel
        earliest = tl.where(read < 0, 0, -KEPT)  # inputs before it are zeros
        length = tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        for start in range(0, count, ROWS):
            token = start + tl.arange(0, ROWS)[:, None]
            x = tl.zeros((ROWS, COLUMNS), tl.float32)
            for tap in tl.static_range(KEPT + 1):
                earlier = token - KEPT + tap
                seen = live & (earlier >= earliest)
                weight = tl.load(conv + tap * channels + channel + dims, live, 0.0)
                x += weight * _inputs_at(
                    inputs, history, earlier, count, dims, seen, stride, channels, KEPT
                )
            x *= tl.sigmoid(x)
            x *= tl.where(is_value, 1.0, length * tl.rsqrt(tl.sum(x * x, 1) + length_eps))[:, None]
            tl.store(mixed + (first + token) * channels + channel + dims, x, live & (token < count))
            if is_value:
                row, real = (first + token) * 2 * heads, token < count
                own = ba + row + key_head * gate_stride + member
                a = tl.load(own + a_first, real, 0.0).to(tl.float32) + tl.load(dt_bias + value_head)
                decay = tl.exp(-tl.exp(tl.load(a_log + value_head)) * _softplus(a))
                rate = tl.sigmoid(tl.load(own, real, 0.0).to(tl.float32))
                tl.store(gates + row + 2 * value_head, decay, real)
                tl.store(gates + row + 2 * value_head + 1, rate, real)

        place = tl.arange(0, KEPT_ROWS)[:, None]
        kept, last = live & (place < KEPT), count - KEPT + place
        latest = _inputs_at(
            inputs, history, last, count, dims, kept & (last >= earliest), stride, channels, KEPT
        )
        tl.debug_barrier()  # the slot that is written may be the one that other threads still read
        write = tl.load(segment + 3).to(tl.int64)
        tl.store(histories + (write * KEPT + place) * channels + channel + dims, latest, kept)


@triton.jit
def _softplus(x):
    # log(1 + small) loses the digits of a slow decay, which thousands of tokens then multiply.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * (0.25 - small * 0.2))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))


@triton.jit
def recur(
    reads, mixed, gates, matrices, segments,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """A head's matrix is kept as [value, key], and a program takes ROWS of one key head's rows.

    It holds them as [RUNS, ROWS, 16 keys]. Only four threads then share a row, so its sums take two
    shuffles, where a whole warp's would take five for each row.
    """
    segment, key_head = segments + 4 * tl.program_id(0), tl.program_id(1)
    count = tl.load(segment + 1)
    if count > 0:
        first, read = tl.load(segment).to(tl.int64), tl.load(segment + 2).to(tl.int64)
        key_width, value_width = KEY_HEADS * KEY_DIM, KEY_HEADS * GROUP * VALUE_DIM
        channels, gate_width = 2 * key_width + value_width, 2 * KEY_HEADS * GROUP
        own = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
        dims = tl.arange(0, RUNS)[:, None, None] * 16 + tl.arange(0, 16)[None, None, :]
        # So that q and k are loaded in the matrix's layout, and not the matrix moved to theirs.
        dims = tl.broadcast_to(dims, (RUNS, ROWS, 16))
        row = key_head * GROUP * VALUE_DIM + own
        is_row, is_dim = own < GROUP * VALUE_DIM, dims < KEY_DIM
        places = matrices + row[None, :, None] * KEY_DIM + dims
        live = is_row[None, :, None] & is_dim
        matrix = tl.load(places + read * value_width * KEY_DIM, live & (read >= 0), 0.0)

        q_at, v_at, gate_at = key_head * KEY_DIM + dims, 2 * key_width + row, row // VALUE_DIM * 2
        inputs, pairs = mixed + first * channels, gates + first * gate_width
        q, k = tl.load(inputs + q_at, is_dim, 0.0), tl.load(inputs + key_width + q_at, is_dim, 0.0)
        v, decay = tl.load(inputs + v_at, is_row, 0.0), tl.load(pairs + gate_at, is_row, 0.0)
        rate = tl.load(pairs + gate_at + 1, is_row, 0.0)
        for token in range(count):
            # The next token's inputs are on their way while this one's sums wait on each other.
            ahead = first + tl.minimum(token + 1, count - 1)
            inputs, pairs = mixed + ahead * channels, gates + ahead * gate_width
            next_q = tl.load(inputs + q_at, is_dim, 0.0)
            next_k = tl.load(inputs + key_width + q_at, is_dim, 0.0)
            next_v = tl.load(inputs + v_at, is_row, 0.0)
            next_decay = tl.load(pairs + gate_at, is_row, 0.0)
            next_rate = tl.load(pairs + gate_at + 1, is_row, 0.0)
            matrix *= decay[None, :, None]
            matrix += ((v - _by_row(matrix * k)) * rate)[None, :, None] * k
            tl.store(reads + (first + token) * value_width + row, _by_row(matrix * q), is_row)
            q, k, v, decay, rate = next_q, next_k, next_v, next_decay, next_rate
        tl.store(places + tl.load(segment + 3).to(tl.int64) * value_width * KEY_DIM, matrix, live)


@triton.jit
def _by_row(products):
    return tl.sum(tl.sum(products, 0), 1)


@triton.jit(do_not_specialize=["rows", "own_gains"])
def gated_norm(
    out, reads, qkvz, gain, rows, own_gains, stride, z_first, value_stride, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one value head of one token."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (KEY_HEADS * GROUP), row % (KEY_HEADS * GROUP)
    dims = tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (dims < VALUE_DIM)
    x = tl.load(reads + row * VALUE_DIM + dims, live, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_DIM + eps)[:, None]
    x *= tl.load(gain + token * own_gains * VALUE_DIM + dims, live, 0.0)
    column = z_first + head // GROUP * value_stride + head % GROUP * VALUE_DIM
    z = tl.load(qkvz + token * stride + column + dims, live, 0.0).to(tl.float32)
    tl.store(out + row * VALUE_DIM + dims, (x * z * tl.sigmoid(z)).to(out.dtype.element_ty), live)


def tiles(shape: DeltaShape, interpreted: bool = False) -> list[dict[str, int]]:
    """The constants of `convolve`, `recur` and `gated_norm`."""
    power = triton.next_power_of_2
    values = {"KEY_HEADS": shape.key_heads, "GROUP": shape.group, "VALUE_DIM": shape.value_dim}
    heads, kept = values | {"KEY_DIM": shape.key_dim}, shape.taps - 1
    columns = power(max(shape.key_dim, shape.value_dim))
    # One warp sums without a barrier. The interpreter's time goes by programs, whatever their size.
    rows = power(shape.group * shape.value_dim) if interpreted else 8
    return [
        heads | {"KEPT": kept, "KEPT_ROWS": power(kept), "ROWS": 8, "COLUMNS": columns},
        heads | {"ROWS": rows, "RUNS": power(triton.cdiv(shape.key_dim, 16)), "num_warps": 1},
        values | pointwise.tile(shape.value_dim),
    ]


class TritonDeltaRule:
    """A `DeltaRule` that reads nothing on the host. Its grids depend only on tensors' sizes."""

    def __init__(self, shape: DeltaShape, device: torch.device) -> None:
        self.shape = shape
        self._tiles = tiles(shape, interpreted=device.type == "cpu")

    def __call__(
        self, qkvz: Tensor, ba: Tensor, state: State, rounds: Rounds, gain: Tensor, eps: float
    ) -> Tensor:
        shape, (histories, matrices) = self.shape, state
        conv_tile, recur_tile, norm_tile = self._tiles
        _, k, v, z, _, a = shape.columns.values()
        mixed, gates, reads = (
            qkvz.new_empty(len(qkvz), width, dtype=torch.float32)
            for width in (shape.channels, 2 * shape.value_heads, shape.value_width)
        )
        parts = triton.cdiv(shape.group * shape.value_dim, recur_tile["ROWS"])
        for segments, weights in rounds:
            convolve[len(segments), 2 * shape.key_heads + shape.value_heads](
                mixed, gates, qkvz, ba, histories, segments, *weights,
                k.first, v.first, k.stride, v.stride, a.first, a.stride, LENGTH_EPS, **conv_tile,
            )  # fmt: skip
            recur[len(segments), shape.key_heads, parts](
                reads, mixed, gates, matrices, segments, **recur_tile
            )
        out, rows = torch.empty_like(reads, dtype=qkvz.dtype), len(qkvz) * shape.value_heads
        gated_norm[(triton.cdiv(rows, norm_tile["ROWS"]),)](
            out, reads, qkvz, gain,
            rows, gain.dim() - 1, qkvz.shape[1], z.first, z.stride, float(eps), **norm_tile,
        )  # fmt: skip
        return out
