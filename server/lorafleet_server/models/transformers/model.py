"""A `Model` that runs transformers' own class."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.transfer import upload
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import Cache, CacheSpec, PagedSpec, State, StateSpec
from lorafleet_server.models.spec import ModelSpec
from lorafleet_server.models.transformers import attention, probes, rotary
from lorafleet_server.models.transformers.layers import Layers, is_placeholder
from lorafleet_server.models.transformers.parameters import Holder
from lorafleet_server.models.transformers.rows import (
    CHUNK_TOKENS,
    Context,
    Piece,
    Rows,
    by_adapter,
    pieces_of,
    wrap_forward,
)
from lorafleet_server.models.transformers.splitting import (
    BySequence,
    divisible_caller,
    outermost_divisible,
    stateful_modules,
)
from lorafleet_server.models.transformers.trace import Trace, all_rows, configs_of


@dataclass(frozen=True)
class Mode:
    """One way of running the class."""

    batched: bool  # all requests' tokens as one batch, or else request by request
    chunk: int = CHUNK_TOKENS  # how many tokens can continue one of transformers' caches at once
    positions: bool = True  # whether the class is told them. RoBERTa counts from elsewhere
    cached: bool = True  # or else each step computes the whole sequence again


_SLOWEST = Mode(batched=False, positions=False, cached=False)


class TransformersModel:
    """transformers' class for a base, with our layers in it. `use` chooses how it runs."""

    ranks = 1
    capturable = False  # the class's own code reads tensors on the host

    def __init__(
        self, model: Any, spec: ModelSpec, holders: Sequence[Holder], trace: Trace, kernels: Kernels
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.modules = Modules(kernels)
        self.state_spec = StateSpec(0)  # which the self-test measures
        self._model = model
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache_argument = probes.cache_argument(model)
        self._new_cache = trace.new_cache
        self._configs = configs_of(model)
        self._context = context = Context()
        self._layers = Layers(model, holders, trace, self.modules, context)
        self._scalings: set[rotary.Scaling] = set()
        for module in model.modules():
            if scalings := rotary.scalings_of(module):
                self._scalings.update(scalings.values())
                wrap_forward(module, rotary.ByLength(context, scalings))
        self._whole_by_adapter = self._layers.by_adapter.pop(model, None)
        for module, split in self._layers.by_adapter.items():
            wrap_forward(module, split)
        self.stateful = outermost_divisible(trace, stateful_modules(trace))
        self._paged: list[PagedSpec] = []
        self.why_not_batched = self._why_not_batched(trace)
        if not self.why_not_batched:
            self._prepare_batching(trace)
        self.use(_SLOWEST)

    def modes(self, continues_in_chunks: bool) -> list[Mode]:
        """The ways that may suit the class, fastest first."""
        chunks, modes = (CHUNK_TOKENS, 1) if continues_in_chunks else (1,), []
        if not self.why_not_batched:
            sizes = chunks if self.stateful else (CHUNK_TOKENS,)  # paged layers take any number
            modes += [Mode(batched=True, chunk=size) for size in sizes]
        if self._cache_argument:
            choices = (True, False) if "position_ids" in self._accepted else (False,)
            modes += [
                Mode(batched=False, chunk=size, positions=positions)
                for size in chunks
                for positions in choices
            ]
        return [*modes, _SLOWEST]

    def use(self, mode: Mode) -> None:
        """Runs in that mode from now on. Only start-up may change it, as it sets `cache_specs`."""
        self._mode = mode
        self.implementation = "transformers-sequential"
        if mode.batched:
            self.implementation = "transformers-hybrid" if self.stateful else "transformers"
        for config in self._configs:
            attention.use_implementation(
                config, attention.OURS if mode.batched else attention.EAGER
            )

    @property
    def nbytes(self) -> int:
        held = (*self._model.parameters(), *self._model.buffers())
        return self.modules.nbytes + sum(t.nbytes for t in held if not is_placeholder(t))

    def cache_specs(self) -> list[CacheSpec]:
        """The paged layers in the order that they run, then one state for all the others."""
        if not self._mode.batched:
            return [self.state_spec]
        return [*self._paged, *([self.state_spec] if self.stateful else [])]

    def regime(self, prompt_length: int, length: int) -> str:
        return str(sorted(scaling.regime(prompt_length, length) for scaling in self._scalings))

    def forward(self, batch: ForwardBatch, cache: Cache) -> Tensor:
        """Gives logits, since the class scales or caps them in the same call."""
        context, pieces = self._context, pieces_of(batch)
        context.cache, context.in_one_sequence = cache, not self._mode.batched
        for piece in pieces:  # a sequence that starts again must not find its old state
            if not piece.span.start and isinstance(cache[-1], dict):
                cache[-1].pop(piece.span.request_id, None)
        step, end, results = Rows(batch, pieces, self.kernels), 0, []
        for group in self._groups(step):
            context.rows = rows = step.part(_with_an_output(group))
            tokens = slice(end, end := end + rows.tokens)
            ids, positions = batch.token_ids[None, tokens], batch.positions[None, tokens, 0]
            run = self._run_batch if self._mode.batched else self._run_sequence
            logits = run(ids.long(), positions.long().contiguous())
            results.append(logits[: sum(piece.span.output_count for piece in group)].float())
        context.recent.cache_clear()
        width = max(self.spec.vocab_size, *(logits.shape[1] for logits in results))
        results = [_widened(logits, width) for logits in results]
        return torch.cat(results) if results[1:] else results[0].contiguous()

    def head(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        head = self._layers.head
        return head.mask(hidden, batch.output_adapters) if head else hidden

    def _why_not_batched(self, trace: Trace) -> str:
        if not (self._new_cache and (trace.attention or self.stateful)):
            return "it does not take transformers' usual cache"
        has_keys = any(seen.cache_layer is not None for seen in trace.modules.values())
        if has_keys and "position_ids" not in self._accepted:
            return "it cannot be told its tokens' positions"
        for module in stateful_modules(trace):
            if divisible_caller(trace, module) is self._model:
                return f"{type(module).__name__} needs a whole sequence to itself"
        return ""

    def _prepare_batching(self, trace: Trace) -> None:
        """Pages the attention that can be paged, and runs stateful modules sequence by sequence."""
        assert self._new_cache
        # The class sees an empty cache, which hands a paged layer's keys and values straight back.
        self._empty_cache = self._new_cache()
        self._empty_cache.update = lambda keys, values, *_, **__: (keys, values)
        attend = attention.PagedAttention(self._context, self.kernels, self._paged)
        for module, spec in trace.attention:
            if spec and set(self.stateful).isdisjoint(trace.callers(module)):
                self._paged.append(spec)
                module.attend = attend  # type: ignore[assignment]
        for module in self.stateful:
            split = BySequence(self._context, trace, module, self._chunks, self._cache_of)
            wrap_forward(module, split)
        wrap_forward(self._model.get_output_embeddings(), self._on_output_rows)

    def _groups(self, step: Rows) -> Iterator[Sequence[Piece]]:
        """The parts of a step that each take one call of the class."""
        if not self._mode.batched:
            for piece in step.pieces:
                chunks = self._chunks(piece) if self._mode.cached else [piece]
                yield from ([chunk] for chunk in chunks)
            return
        apart = self._whole_by_adapter and self._whole_by_adapter.is_needed(step)
        for pieces in by_adapter(step.pieces) if apart else [step.pieces]:
            # The class takes the batch for one sequence, and may have tables no longer than one.
            group: list[Piece] = []
            tokens = 0
            for piece in pieces:
                tokens += len(piece.span.tokens)
                if group and tokens > self.spec.longest_context:
                    yield group
                    group, tokens = [], len(piece.span.tokens)
                group.append(piece)
            yield group

    def _run_batch(self, ids: Tensor, positions: Tensor) -> Any:
        self._context.paged_layer = 0
        options = {"position_ids": positions, "cache": self._empty_cache, "use_cache": True}
        return self._call(ids, logits_to_keep=all_rows(ids), **options).logits[0]

    def _on_output_rows(self, head: Any, hidden: Tensor) -> Any:
        """Runs the head on the rows that are wanted, which not every class can pick by itself."""
        if self._context.in_one_sequence:
            return head(hidden)
        spans = [piece.span for piece in self._context.rows.pieces]
        ends = zip(spans, itertools.accumulate(len(span.tokens) for span in spans), strict=True)
        rows = [row for span, end in ends for row in range(end - span.output_count, end)]
        return head(hidden.index_select(-2, upload(rows, hidden.device, torch.int64)))

    def _run_sequence(self, ids: Tensor, positions: Tensor) -> Any:
        """One sequence's logits. Its state is transformers' cache, or else its ids so far."""
        context, states = self._context, self._states()
        [piece] = context.rows.pieces
        span = piece.span
        options: dict[str, Any] = {
            "use_cache": self._mode.cached,
            "logits_to_keep": span.output_count,
        }
        if self._mode.positions:
            options["position_ids"] = positions
        if self._mode.cached and self._cache_argument:
            output = self._call(
                ids, **options, **{self._cache_argument: states.get(span.request_id)}
            )
            states[span.request_id] = output[self._cache_argument]
        else:
            states[span.request_id] = ids = torch.cat(
                [states.get(span.request_id, ids[:, :0]), ids], 1
            )
            whole = span._replace(start=0, tokens=range(ids.shape[1]))
            context.rows = context.rows.part([piece._replace(span=whole)])
            output = self._call(ids, **options)
        return output.logits[0, -span.output_count :]

    def _call(self, ids: Tensor, **options: Any) -> Any:
        accepted = {name: value for name, value in options.items() if name in self._accepted}
        return self._model(input_ids=ids, return_dict=True, **accepted)

    def _chunks(self, piece: Piece) -> Iterator[Piece]:
        return piece.chunks(self._mode.chunk)

    def _states(self) -> State:
        states = self._context.cache[-1]
        assert isinstance(states, dict)
        return states

    def _cache_of(self, piece: Piece) -> Any:
        states, sequence = self._states(), piece.span.request_id
        if sequence not in states:
            assert self._new_cache
            states[sequence] = self._new_cache()
        return states[sequence]


def _with_an_output(pieces: Sequence[Piece]) -> Sequence[Piece]:
    """Adds an output row if there is none, since a class need not cope with that."""
    *others, last = pieces
    if any(piece.span.output_count for piece in pieces):
        return pieces
    return [*others, last._replace(span=last.span._replace(output_count=1))]


def _widened(logits: Tensor, width: int) -> Tensor:
    missing = width - logits.shape[1]
    return functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits
