"""The tokens that the running module was given, and how to run a module on some of them.

transformers' modules pass only tensors to each other. So the layers that replace theirs find the
adapters and the cache in a `Context`, which the model sets for each step.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import AttentionBatch
from lorafleet_server.lora.batch import AdapterBatch, AdapterRun
from lorafleet_server.models.batch import ForwardBatch, Span
from lorafleet_server.models.interface import Cache

# transformers' own attention holds every score at once, so it gets no more tokens than this.
CHUNK_TOKENS = 256


class DoesNotFit(Exception):
    """The class does something that this way of running it would get wrong."""


class Piece(NamedTuple):
    """A span, or consecutive tokens of one."""

    span: Span
    place: int  # of the whole span, in the step
    adapter: AdapterRun

    def chunks(self, size: int) -> Iterator["Piece"]:
        """Cuts it into pieces of `size` tokens. A sequence's first piece may always be longer."""
        span, done = self.span, 0
        while done < len(span.tokens):
            start = span.start + done
            tokens = span.tokens[done : done + (size if start else CHUNK_TOKENS)]
            done += len(tokens)
            outputs = min(len(tokens), max(0, span.output_count - (len(span.tokens) - done)))
            yield self._replace(
                span=span._replace(start=start, tokens=tokens, output_count=outputs)
            )


class Rows:
    """Consecutive tokens of a step, with the kernels' tables for them."""

    def __init__(self, batch: ForwardBatch, pieces: Sequence[Piece], kernels: Kernels) -> None:
        self.batch = batch
        self.pieces = pieces
        self.tokens = sum(len(piece.span.tokens) for piece in pieces)
        self.has_one_adapter = len({piece.adapter.slot for piece in pieces}) == 1
        self._kernels = kernels
        self._adapters: dict[int, AdapterBatch] = {}  # by the number of rows
        self._attention: dict[int, AttentionBatch] = {}  # by the id of the whole step's
        self._is_whole = len(pieces) == len(batch.spans) and all(
            piece.span is span for piece, span in zip(pieces, batch.spans, strict=True)
        )
        if self._is_whole:
            self._adapters[self.tokens] = batch.adapters

    def part(self, pieces: Sequence[Piece]) -> "Rows":
        return Rows(self.batch, pieces, self._kernels)

    def counts(self, rows: int) -> list[int]:
        """How many of a module's rows each piece has. The head has only the output rows."""
        counts = [
            len(p.span.tokens) if rows == self.tokens else p.span.output_count for p in self.pieces
        ]
        if sum(counts) != rows:
            raise DoesNotFit(f"a module was given {rows} rows for {self.tokens} tokens")
        return counts

    def adapters(self, rows: int) -> AdapterBatch:
        """The adapters of a module's rows. With one adapter, the rows may be any at all."""
        if rows not in self._adapters:
            self._adapters[rows] = self._group(rows)
        return self._adapters[rows]

    def override(self, module: str) -> Any:
        """What the rows' one adapter has for a module, if anything."""
        found = [override for _, override in self.adapters(self.tokens).overrides(module)]
        if found and not self.has_one_adapter:
            raise DoesNotFit(f"{module} is read for several adapters at once")
        return found[0] if found else None

    def attention(self, layer: int) -> AttentionBatch:
        """The tables for a paged layer."""
        whole = self.batch.attention[layer]
        assert whole is not None
        if self._is_whole:
            return whole
        if id(whole) not in self._attention:  # once for all its layers
            paged = whole.sequences
            spans = [
                (p.span.start, len(p.span.tokens), paged.spans[p.place][2]) for p in self.pieces
            ]
            self._attention[id(whole)] = self._kernels.plan_attention(paged._replace(spans=spans))
        return self._attention[id(whole)]

    def _group(self, rows: int) -> AdapterBatch:
        if (lora := self.batch.adapters.lora) is None:
            return AdapterBatch()
        if self.has_one_adapter:
            runs = [self.pieces[0].adapter._replace(tokens=rows)]
        else:
            counted = zip(self.pieces, self.counts(rows), strict=True)
            runs = [piece.adapter._replace(tokens=count) for piece, count in counted if count]
        return AdapterBatch.of(runs, lora.weights, self._kernels)


def pieces_of(batch: ForwardBatch) -> list[Piece]:
    """A step's spans, each with its adapter."""
    pieces, runs, left = [], iter(batch.adapters.runs), 0
    for place, span in enumerate(batch.spans):
        while not left:
            run = next(runs, AdapterRun(len(span.tokens)))
            left = run.tokens
        left -= len(span.tokens)
        pieces.append(Piece(span, place, run))
    return pieces


def by_adapter(pieces: Sequence[Piece]) -> list[list[Piece]]:
    return [list(run) for _, run in itertools.groupby(pieces, lambda piece: piece.adapter.slot)]


class Context:
    """What is running now. Steps run one at a time, on one thread."""

    rows: Rows
    cache: Cache
    paged_layer = 0  # the next to attend: layers are counted as they run, since some run twice
    in_one_sequence = False  # whether transformers' own cache and attention are in use

    def __init__(self) -> None:
        # A loop over experts reads the same few weights again and again. Each step clears this.
        self.recent = functools.lru_cache(3)(lambda parameter, override: parameter.value(override))

    def run(self, rows: Rows, call: Callable[[], Any], *, in_one_sequence: bool = False) -> Any:
        """Makes a call for some of the present rows."""
        before = self.rows, self.in_one_sequence
        self.rows, self.in_one_sequence = rows, self.in_one_sequence or in_one_sequence
        try:
            return call()
        finally:
            self.rows, self.in_one_sequence = before


def wrap_forward(module: Any, wrapper: Callable[..., Any]) -> None:
    """Sends the module's calls to `wrapper(forward, *args, **kwargs)`."""
    forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(wrapper, forward), forward)
