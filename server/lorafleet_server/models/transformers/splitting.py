"""Runs the few modules that cannot take a mixed batch on one part of it at a time.

A layer with a state of its own, such as a Mamba mixer, runs sequence by sequence on transformers'
cache. A module that reads a weight directly runs adapter by adapter, when one changes that weight.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import nn

from lorafleet_server.models.transformers import attention
from lorafleet_server.models.transformers.rows import Context, Piece, Rows, by_adapter
from lorafleet_server.models.transformers.trace import (
    IRREGULAR,
    ModuleTrace,
    Path,
    Trace,
    map_leaves,
)

# What a model asks of its cache to make positions and masks. An empty cache can answer these.
_QUESTIONS = {
    "get_seq_length",
    "get_query_offset",
    "get_mask_sizes",
    "is_compileable",
    "is_sliding",
    "is_linear",
    "is_dummy",
}


def stateful_modules(trace: Trace) -> list[nn.Module]:
    """Those that keep anything in the cache but the keys and values of plain attention."""
    paged = {module for module, _ in trace.attention}
    found = {module for module, spec in trace.attention if spec is None}
    for module, seen in trace.modules.items():
        harmless = _QUESTIONS if isinstance(module, transformers.PreTrainedModel) else set()
        if seen.cache_uses - ({"update"} if module in paged else harmless):
            found.add(module)
    return [module for module in trace.modules if module in found]


def outermost_divisible(trace: Trace, modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules to run in parts, so that each of these does. None is inside another."""
    found = {divisible_caller(trace, module) for module in modules}
    return [m for m in trace.modules if m in found and found.isdisjoint(trace.callers(m)[1:])]


def divisible_caller(trace: Trace, module: nn.Module) -> nn.Module:
    """The innermost module around this one that can run on some of the tokens, or the model."""
    *inner, model = trace.callers(module)
    return next((one for one in inner if trace.modules[one].is_divisible), model)


@dataclass
class ByAdapter:
    """Runs a module once for each adapter, in the steps that need it."""

    context: Context
    seen: ModuleTrace
    reads: set[str] = field(default_factory=set)  # the weights that it reads directly
    always: bool = False  # since it gives one of our layers other rows than the tokens

    def is_needed(self, rows: Rows) -> bool:
        if rows.has_one_adapter:
            return False
        overriding = rows.adapters(rows.tokens).overriding
        return self.always or any(not self.reads.isdisjoint(b.overrides) for _, b in overriding)

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = self.context
        if not self.is_needed(context.rows):
            return forward(*args, **kwargs)
        results, first_layer = [], context.paged_layer
        parts = _cut(self.seen, (args, kwargs), context.rows, by_adapter(context.rows.pieces))
        for rows, (part_args, part_kwargs) in parts:
            context.paged_layer = first_layer
            results.append(context.run(rows, functools.partial(forward, *part_args, **part_kwargs)))
        return _join(self.seen, results)


class BySequence:
    """Runs a module once for each sequence, with that sequence's cache and mask."""

    def __init__(
        self,
        context: Context,
        trace: Trace,
        module: nn.Module,
        chunks: Callable[[Piece], Iterator[Piece]],
        cache_of: Callable[[Piece], Any],
    ) -> None:
        self._context = context
        self._seen = trace.modules[module]
        self._chunks = chunks
        self._cache_of = cache_of
        layers = (trace.modules[inner].cache_layer for inner in module.modules())
        self._cache_layer = next((layer for layer in layers if layer is not None), None)
        for inner in module.modules():
            if hasattr(getattr(inner, "config", None), "_attn_implementation"):
                inner.config = copy.copy(inner.config)
                attention.use_implementation(inner.config, attention.EAGER)

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        context, results = self._context, []
        if context.in_one_sequence:
            return forward(*args, **kwargs)
        groups = [[chunk] for piece in context.rows.pieces for chunk in self._chunks(piece)]
        for rows, given in _cut(self._seen, (args, kwargs), context.rows, groups):
            part_args, part_kwargs = map_leaves(
                functools.partial(self._for_sequence, rows.pieces[0]), given
            )
            call = functools.partial(forward, *part_args, **part_kwargs)
            results.append(context.run(rows, call, in_one_sequence=True))
        return _join(self._seen, results)

    def _for_sequence(self, piece: Piece, _: Path, value: Any) -> Any:
        """The sequence's own cache or mask, in place of the batch's."""
        if isinstance(value, transformers.Cache):
            return self._cache_of(piece)
        if not isinstance(value, attention.MaskRule):
            return value
        if self._cache_layer is None:  # so it does not attend
            return None
        count = len(piece.span.tokens)
        sizes = self._cache_of(piece).get_mask_sizes(count, self._cache_layer)
        return value.build(piece.span.start, count, *sizes)


def _cut(
    seen: ModuleTrace, given: Any, rows: Rows, groups: Sequence[Sequence[Piece]]
) -> Iterator[tuple[Rows, Any]]:
    """Each group's rows, and its part of a call's arguments."""
    sizes = []

    def note(path: Path, value: Any) -> None:
        if path in seen.input_axes:
            sizes.append(value.shape[seen.input_axes[path]])

    def narrow(start: int, count: int, path: Path, value: Any) -> Any:
        axis = seen.input_axes.get(path)
        return value if axis is None else value.narrow(axis, start, count)

    map_leaves(note, given)
    counts = iter(rows.part([piece for group in groups for piece in group]).counts(sizes[0]))
    start = 0
    for group in groups:
        if count := sum(next(counts) for _ in group):
            yield rows.part(group), map_leaves(functools.partial(narrow, start, count), given)
        start += count


def _join(seen: ModuleTrace, results: list[Any]) -> Any:
    """The results as one. What cannot be joined, such as attention's weights, becomes None."""
    leaves: dict[Path, list[Any]] = {}
    for result in results:
        map_leaves(lambda path, value: leaves.setdefault(path, []).append(value), result)

    def join(path: Path, first: Any) -> Any:
        if first is None or (axis := seen.output_axes.get(path)) is None:
            return first
        return None if axis == IRREGULAR else torch.cat(leaves[path], dim=axis)

    return map_leaves(join, results[0])
