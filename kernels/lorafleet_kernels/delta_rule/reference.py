"""The gated delta rule in plain torch, token by token. The other backends are held to it."""

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.delta_rule.interface import LENGTH_EPS, DeltaShape, Rounds, State
from lorafleet_kernels.recurrent import ZEROS


class ReferenceDeltaRule:
    """A `DeltaRule` for any device. It reads its tables on the host."""

    def __init__(self, shape: DeltaShape) -> None:
        self.shape = shape

    def __call__(
        self, qkvz: Tensor, ba: Tensor, state: State, rounds: Rounds, gain: Tensor, eps: float
    ) -> Tensor:
        shape = self.shape
        q, k, v, z, b, a = self._parts(qkvz.float(), ba.float())
        inputs, rates = torch.cat([q, k, v], dim=1), b.sigmoid()
        y = z.new_zeros(len(z), shape.value_heads, shape.value_dim)
        for segments, (conv, a_log, dt_bias) in rounds:
            decays = (-a_log.exp() * functional.softplus(a + dt_bias)).exp()
            for first, count, read, write in segments.tolist():
                if not count:
                    continue
                own = slice(first, first + count)
                history, matrices = (
                    torch.zeros_like(slots[0]) if read == ZEROS else slots[read] for slots in state
                )
                seen = torch.cat([history, inputs[own]])
                mixed = functional.silu((seen.unfold(0, shape.taps, 1) * conv.T).sum(2))
                y[own], matrices = self._recur(matrices, mixed, decays[own], rates[own])
                state[0][write], state[1][write] = seen[count:], matrices
        y = y * (y.square().mean(2, keepdim=True) + eps).rsqrt() * gain.unsqueeze(-2)
        return (y.flatten(1) * functional.silu(z)).to(qkvz.dtype)

    def _parts(self, qkvz: Tensor, ba: Tensor) -> list[Tensor]:
        """q, k, v, z, b and a, each with its heads side by side."""
        shape = self.shape
        runs = shape.key_heads if shape.interleaved else 1
        keys, values = shape.key_heads * shape.key_dim // runs, shape.value_width // runs
        parts = qkvz.unflatten(1, (runs, -1)).split([keys, keys, values, values], dim=2)
        return [part.flatten(1) for part in (*parts, *ba.unflatten(1, (runs, -1)).chunk(2, dim=2))]

    def _recur(
        self, matrices: Tensor, mixed: Tensor, decays: Tensor, rates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What each token's query reads, and the matrices after the last token."""
        shape, reads = self.shape, []
        heads = mixed[:, : -shape.value_width].unflatten(1, (-1, shape.key_dim))
        heads = heads * (heads.square().sum(2, keepdim=True) + LENGTH_EPS).rsqrt()
        queries, keys = heads.repeat_interleave(shape.group, dim=1)[:, :, None].chunk(2, dim=1)
        values = mixed[:, -shape.value_width :].unflatten(1, (-1, 1, shape.value_dim))
        for q, k, v, decay, rate in zip(queries, keys, values, decays, rates, strict=True):
            matrices = matrices * decay[:, None, None]
            matrices = matrices + k.mT * ((v - k @ matrices) * rate[:, None, None])
            reads.append((q @ matrices)[:, 0] * shape.key_dim**-0.5)
        return torch.stack(reads), matrices
