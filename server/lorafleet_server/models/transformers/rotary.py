"""Rotary scalings that depend on a sequence's length, for a batch of several sequences.

transformers takes the length from the highest position that it is given, and remembers it.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorafleet_server.models.transformers.rows import Context
from lorafleet_server.models.transformers.trace import map_leaves


@dataclass(frozen=True)
class Scaling:
    """Dynamic NTK or LongRoPE, as `generate` applies them: see `layers.rotary.Rotary`."""

    is_dynamic: bool
    trained_length: int

    def regime(self, prompt_length: int, length: int) -> int:
        """The length that the frequencies of a sequence's prompt are made for."""
        if self.is_dynamic:
            return max(prompt_length, self.trained_length)
        return self.trained_length + (length > self.trained_length)


def scalings_of(module: Any) -> dict[str | None, Scaling]:
    """A rotary module's scalings that depend on the length, by layer type if it has several."""
    kinds = getattr(module, "rope_type", None) or {}
    scalings = {}
    for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
        if "dynamic" in kind:
            scalings[layer_type] = Scaling(True, module.original_max_seq_len)
        elif kind == "longrope":
            rope = module.config.rope_parameters
            rope = rope[layer_type] if layer_type else rope
            scalings[layer_type] = Scaling(False, rope["original_max_position_embeddings"])
    return scalings


@dataclass(frozen=True)
class ByLength:
    """Runs a rotary module once for each run of tokens that share their frequencies."""

    context: Context
    scalings: dict[str | None, Scaling]

    def __call__(
        self, forward: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> Any:
        options = {} if layer_type is None else {"layer_type": layer_type}
        if (scaling := self.scalings.get(layer_type)) is None:
            return forward(x, position_ids, **options)
        lengths = (
            scaling.regime(max(span.prompt_length, span.start + offset + 1), span.length)
            for span, _, _ in self.context.rows.pieces
            for offset in range(len(span.tokens))
        )
        parts: dict[Any, list[Tensor]] = {}
        zero, end = torch.zeros_like(position_ids[..., :1]), 0
        for length, run in itertools.groupby(lengths):
            start, end = end, end + len(list(run))
            forward(x, zero, **options)  # which makes it forget the last length
            # One more position tells it the length, and is then dropped.
            positions = torch.cat([position_ids[..., start:end], zero + length - 1], dim=-1)
            angles = forward(x, positions, **options)
            map_leaves(lambda path, v: parts.setdefault(path, []).append(v[..., :-1, :]), angles)
        return map_leaves(lambda path, _: torch.cat(parts[path], dim=-2), angles)
