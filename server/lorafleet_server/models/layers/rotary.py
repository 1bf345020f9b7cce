"""Rotary angles. Two scalings depend on a sequence's length, so angles are made for each step."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """A rotary position embedding, with its scaling."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    trained_length: int = 0
    # LongRoPE: a longer sequence takes these at every position, so it is computed again then.
    long_frequencies: tuple[float, ...] = ()
    # Dynamic NTK: a token takes the frequencies of the length at which it joined its sequence.
    dynamic_factor: float = 0.0
    # Ministral 3: q is multiplied by 1 + this * ln(1 + position // trained_length).
    query_beta: float = 0.0

    def regime(self, prompt_tokens: int, tokens: int) -> int:
        """Two sequences with the same value have the same angle at each position."""
        if self.dynamic_factor:
            return max(prompt_tokens, self.trained_length)
        return int(bool(self.long_frequencies) and tokens > self.trained_length)

    def angles(self, positions: Tensor) -> Tensor:
        """Each token's cosines, its sines and any scale of q, given `ForwardBatch.positions`."""
        position, prompt_tokens, tokens = positions.float().split(1, dim=1)
        frequencies = _on_device(self.frequencies, positions.device)
        if self.long_frequencies:
            long = _on_device(self.long_frequencies, positions.device)
            frequencies = torch.where(tokens > self.trained_length, long, frequencies)
        elif self.dynamic_factor:
            excess = (torch.maximum(prompt_tokens, position + 1) / self.trained_length - 1).relu()
            depth = torch.linspace(0, 1, len(frequencies), device=positions.device)
            frequencies = frequencies / (1 + self.dynamic_factor * excess) ** depth
        turns = position * frequencies
        angles = torch.cat([turns.cos(), turns.sin()], dim=1) * self.magnitude
        if not self.query_beta:
            return angles
        scale = 1 + self.query_beta * (positions[:, :1] // self.trained_length).float().log1p()
        return torch.cat([angles, scale], dim=1)


NO_ROTARY = Rotary(())


@functools.cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
