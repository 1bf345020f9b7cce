"""Made-up steps that a GPU runs at start-up: to compile, to measure memory and to check graphs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.recurrent import ZEROS
from lorafleet_kernels.selftest import KernelMismatch, compare
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    MATRIX_ALIGNMENT,
    NO_AFFINE,
    Bucket,
    KVCache,
    LoraWeights,
    PagedSequences,
    TableWriter,
)
from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.engine.execution.batch_builder import BatchBuilder, completed
from lorafleet_server.engine.execution.block_tables import BlockTables
from lorafleet_server.engine.execution.cuda_graphs import Adapted, Key, StepGraphs
from lorafleet_server.engine.execution.graph_tables import PaddingWriter
from lorafleet_server.engine.request import SamplingParams
from lorafleet_server.engine.sampling.sampler import sample, score
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora.arena import PAGE, paged
from lorafleet_server.lora.batch import Binding
from lorafleet_server.lora.own_weights import BASE_GAIN, EmbeddingOverride
from lorafleet_server.models.batch import Span
from lorafleet_server.models.interface import Cache, Model

_RANKS = (8, 3, 20)  # of the made-up adapters, each of which is named by its slot
_SIZE = 2.0**-6  # of their values, so that A x fits in float16 as a trained adapter's does
_PROMPTS = (1, 17, 65, 129)  # tokens: one for each tiling that a kernel has
_LATE_TOKENS = 256  # of a prompt, at the end of the longest context
_SCRATCH_BLOCKS = 9
_PROFILED_RANK = 256
_DRAFT_SPAN = 4  # tokens, all of which need logits
_CHECKED_SPANS = (_DRAFT_SPAN, 1, 19, 1)  # in a step with prompts; one more takes the rest
_CHECKED_STATE = 4096  # numbers of each slot, since whole ones could take gigabytes
_OWN = "own"  # the first adapter again, with gains and an embedding of its own


class WarmUp:
    """Runs a model with random adapters, which it puts in `weights` before any real one comes."""

    def __init__(self, model: Model, layout: CacheLayout, weights: LoraWeights) -> None:
        self._model = model
        self._layout = layout
        self._weights = weights
        self._builder = BatchBuilder(model.kernels, layout, weights)
        self._generator = torch.Generator().manual_seed(0)
        slots = range(len(weights.scales))[: len(_RANKS)]
        self._adapters = {str(slot): (slot, self._adapter(slot)) for slot in slots}
        for slot, binding in self._adapters.values():
            weights.places[slot], weights.scales[slot] = binding.places, binding.scales
        widest = max(map(max, model.modules.numbered.values()))
        self._matrices_end = (widest + MATRIX_ALIGNMENT) * max(_RANKS)
        self._randomise(weights.arena[: self._matrices_end]).mul_(_SIZE)
        self._noise = weights.arena[:0]  # for the cache, as much as the largest check has needed

    def compile(self) -> None:
        """Launches every variant of every kernel that a request can reach."""
        for tokens in _PROMPTS:
            tokens = min(tokens, self._model.spec.longest_context)
            logits = self._eager([self._span(0, 0, tokens, range(_SCRATCH_BLOCKS))])
        _sample(logits[:2])

    def largest_step(self, tokens: int, sampled: int, scored: int, context: int) -> None:
        """Takes as much memory as any step. All its blocks are one, so its logits are junk."""
        late, outputs = min(_LATE_TOKENS, tokens, context), min(tokens, sampled + scored)
        start = 0 if self._layout.has_state else context - late  # a `State` cannot be made up
        blocks = [0] * -(-max(context, tokens) // BLOCK_TOKENS)
        spans = [self._span(0, start, late, blocks)._replace(output_count=min(outputs, late))]
        longest = self._model.spec.longest_context  # where a table of learned positions ends
        for done in range(late, tokens, longest):
            count = min(longest, tokens - done)
            wanted = min(count, max(0, outputs - done))
            spans.append(self._span(len(spans), 0, count, blocks)._replace(output_count=wanted))
        logits = self._eager(spans, max_rank=_PROFILED_RANK)
        score(logits, [0] * outputs, 1)
        kept_for_masks = logits[:sampled].clone()
        _sample(kept_for_masks.clone())

    def largest_graphs(self, settings: EngineSettings, step_tokens: int, context: int) -> None:
        """Takes as much memory as the graphs do, with their buffers and the block tables."""
        model, groups = self._model, len(self._layout.windows)
        tables = BlockTables(settings.adapter_slots, groups, context, model.kernels.device)
        graphs = StepGraphs(
            model, self._builder, tables, self._small_cache(), settings, step_tokens
        )

        def run_only(function: Callable[[], object]) -> Callable[[], None]:
            function()
            return lambda: None

        for has_prompts in (True, False):
            largest = max(key for key in graphs.keys if key.has_prompts == has_prompts)
            with contextlib.suppress(Exception):  # its capture will fail too, and say why
                graphs.capture(largest, run_only)

    def check(self, graphs: StepGraphs, key: Key, blocks: int) -> None:
        """Raises unless a graph gives an eager step's logits and cache, and pads harmlessly.

        It compares only once both have run, so that no rank leaves the others in an all-reduce.
        It writes to the first `blocks` alone, since those after them may hold its adapters.
        """
        groups = len(self._layout.windows)
        spans = self._checked_step(graphs, key, blocks // groups)
        used = 1 + max(span.blocks[-1][-1] for span in spans)
        pages = [part[:used].flatten(1) for part in _tensors(graphs.cache)]
        states = [part[: len(spans) + 1].flatten(1) for part in _states(graphs.cache)]
        if len(self._noise) < (size := max(map(Tensor.numel, pages))):
            self._noise = self._randomise(self._noise.new_empty(size))

        def unused() -> Tensor:
            """Block 0 and slot 0, to which a table's zeros would lead."""
            parts = [part[:groups] for part in pages] + [part[0] for part in states]
            return torch.cat([part.flatten() for part in parts])

        def after(step: Callable[[], Tensor]) -> tuple[dict[str, Tensor], Tensor]:
            """What a step gives and writes, and what was `unused` before it."""
            for part in pages:
                part.copy_(self._noise[: part.numel()].view_as(part))
            for part in states:
                part.copy_(torch.linspace(-0.1, 0.2, len(part), device=part.device)[:, None])
            before = unused()
            results = {"logits": step()}
            results["cache"] = torch.cat([part[groups:].flatten() for part in pages[-2:]])
            if states:
                results["state"] = torch.cat([s[1:, :_CHECKED_STATE] for s in states[-2:]], dim=1)
            return results, before

        # The eager step has the graph's tokens and output rows and takes its kernels, so that both
        # round alike. A router could make another expert of the least difference.
        filled = [*spans, *self._filler(len(spans), key.tokens - sum(len(s.tokens) for s in spans))]
        buckets = Bucket(key.tokens, len(filled), has_prompts=True), graphs.buckets(key)[1]
        eager, _ = after(lambda: self._eager(filled, graphs.cache, buckets=buckets))
        replayed, before = after(lambda: self._replay(graphs, key, spans))
        name = f"the graph of {key.tokens} tokens"
        if not unused().equal(before):
            raise KernelMismatch(f"{name} writes its padding to the cache")
        for what, ours in replayed.items():
            message = f"{name} differs from an eager step in its {what}"
            compare(message, ours, eager[what], self._model.kernels.dtype)

    def _checked_step(self, graphs: StepGraphs, key: Key, blocks: int) -> list[Span]:
        """All but fills a graph, if the cache has room. It leaves out block 0 and slot 0."""
        tables = graphs.block_tables
        counts = [1] * key.tokens
        if key.has_prompts:
            counts = [*_CHECKED_SPANS[: tables.sequences - 1], key.tokens]
        if states := _states(graphs.cache):
            counts = counts[: len(states[0]) - 1]
        adapters: dict[Adapted, list[str | None]] = {
            Adapted.NOT: [None],
            Adapted.BY_LORA: [*self._adapters, None],
            Adapted.BY_OWN_WEIGHTS: [_OWN, "0", _OWN, None],
        }
        names = itertools.cycle(adapters[key.adapted])
        spans, left, block = [], max(1, key.tokens - 1), 1
        for row, (wanted, name) in enumerate(zip(counts, names, strict=False)):
            start = (5 + 3 * row) % min(BLOCK_TOKENS, tables.context)
            room = min(tables.context, (blocks - block) * BLOCK_TOKENS) - start
            if (count := min(wanted, left, room)) <= 0:
                break
            table = range(block, block - (start + count) // -BLOCK_TOKENS)
            rounds = [count] if count <= _DRAFT_SPAN else [2, count - 2]
            slots = [(tokens, 1 + row, 1 + row) for tokens in rounds]
            span = self._span(row, start, count, table, name)._replace(slots=slots)
            spans.append(span if count <= _DRAFT_SPAN else span._replace(output_count=1 - row % 2))
            left, block = left - count, table.stop
        if not spans:
            raise KernelMismatch("the KV cache is too small to check a graph")
        return spans

    def _filler(self, number: int, tokens: int) -> Iterator[Span]:
        """Spans that need no logits, and write only to block 0 and slot 0."""
        longest = self._model.spec.longest_context
        for done in range(0, tokens, longest):
            count = min(longest, tokens - done)
            blocks = [0] * -(-count // BLOCK_TOKENS)
            yield self._span(number + done, 0, count, blocks, None)._replace(output_count=0)

    def _replay(self, graphs: StepGraphs, key: Key, spans: Sequence[Span]) -> Tensor:
        """Its first token comes from the device, as one that has just been sampled does."""
        (token, *rest), tables = spans[0].tokens, graphs.block_tables
        sampled = upload([0, token], self._model.kernels.device)
        spans = [spans[0]._replace(tokens=(~1, *rest)), *spans[1:]]
        try:
            return graphs.run(key, spans, tables.missing(spans), self._find, sampled)
        finally:
            for span in spans:
                tables.forget(span.request_id)

    def _adapter(self, slot: int) -> Binding:
        """Its matrices overlap, so that any arena holds it."""
        offset = slot * MATRIX_ALIGNMENT
        places, scales = [], []
        for shape in self._model.modules.numbered.values():
            rank = min(_RANKS[slot], max(0, len(self._weights.arena) - offset) // max(shape))
            places.append([offset, offset, rank, NO_AFFINE])
            scales.append(0.2 / _SIZE**2 / (shape[1] * _RANKS[slot]) ** 0.5)
        return Binding(torch.tensor(places), torch.tensor(scales), max(_RANKS))

    @functools.cached_property
    def _with_own_weights(self) -> Binding:
        """It changes a few gains by up to a half, so that activations stay in range."""
        norms, arena = self._model.modules.norms, self._weights.arena
        names, offset = list(norms), paged(self._matrices_end)
        pages = np.full(len(norms), BASE_GAIN, np.int32)

        def ramp(width: int) -> Tensor:
            return torch.linspace(0.5, 1.25, width, device=arena.device)

        width = self._model.modules.numbered[HEAD][1]
        overrides: dict[str, object] = {EMBEDDING: EmbeddingOverride(gain=ramp(width))}
        for number in (0, 1, len(norms) - 1):
            gain = norms[names[number]]
            room = arena[offset : offset + paged(gain.nbytes // arena.itemsize)]
            place = room.view(torch.float32)[: len(gain)]
            overrides[names[number]] = place.copy_(gain * ramp(len(gain)))
            pages[number], offset = offset // PAGE, offset + len(room)
        return replace(self._adapters["0"][1], overrides=overrides, gain_pages=pages)

    def _find(self, name: str) -> tuple[int, Binding]:
        return (0, self._with_own_weights) if name == _OWN else self._adapters[name]

    def _span(
        self, number: int, start: int, count: int, blocks: Sequence[int], adapter: str | None = "0"
    ) -> Span:
        """Each of `blocks` stands for a run of real ones, one for each cache group."""
        vocabulary, groups = self._model.spec.vocab_size, len(self._layout.windows)
        end = start + count
        tokens = [(7 + 31 * number + position) % vocabulary for position in range(start, end)]
        tables = [[block * groups + group for block in blocks] for group in range(groups)]
        return Span(
            number, start, tokens, end, end, tables, adapter, count, slots=[(count, ZEROS, 0)]
        )

    def _eager(
        self,
        spans: Sequence[Span],
        cache: Cache | None = None,
        max_rank: int = max(_RANKS),
        buckets: tuple[Bucket, Bucket] | None = None,
    ) -> Tensor:
        """Without a cache, it makes a small one. `buckets` are for its tokens and its outputs."""
        model, layout = self._model, self._layout

        def find(name: str) -> tuple[int, Binding]:
            slot, binding = self._find(name)
            return slot, replace(binding, max_rank=max_rank)

        by_group = [
            PagedSequences.of(
                [(s.start, len(s.tokens), s.blocks[group]) for s in spans], model.kernels.device
            )
            for group in range(len(layout.windows))
        ]
        writer = output_writer = TableWriter(model.kernels.device)
        if buckets:
            writer.bucket = buckets[0]  # which it pads nothing for
            output_writer = PaddingWriter(buckets[1], model.kernels.device)
        batch = completed(self._builder.plan(spans, by_group, find, writer, output_writer), None)
        hidden = model.forward(batch, cache or self._small_cache())
        return model.head(hidden[: sum(span.output_count for span in spans)], batch)

    def _small_cache(self) -> Cache:
        blocks = _SCRATCH_BLOCKS * len(self._layout.windows)
        cache = self._layout.allocate(blocks, self._model.kernels.device, slots=1)
        for part in _tensors(cache):
            part.zero_()
        return cache

    def _randomise(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.randn(tensor.shape, generator=self._generator))


def _tensors(cache: Cache) -> list[Tensor]:
    return [part for one in cache if isinstance(one, KVCache) for part in (one.keys, one.values)]


def _states(cache: Cache) -> list[Tensor]:
    return [part for one in cache if isinstance(one, tuple) for part in one]


def _sample(logits: Tensor) -> None:
    sampling = SamplingParams(max_tokens=1, temperature=1, top_p=0.9, logprobs=1)
    sample(logits, [sampling] * len(logits), [0.5] * len(logits))
