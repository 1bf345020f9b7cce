"""Made-up steps that a GPU runs at start-up: to compile, to measure memory and to check graphs."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorafleet_kernels.selftest import KernelMismatch, compare
from lorafleet_kernels.tables import BLOCK_TOKENS, MATRIX_ALIGNMENT, NO_AFFINE, KVCache, LoraWeights
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.engine.execution.batch_builder import BatchBuilder
from lorafleet_server.engine.execution.cuda_graphs import DecodeGraphs
from lorafleet_server.engine.request import SamplingParams
from lorafleet_server.engine.sampling.sampler import sample, score
from lorafleet_server.lora.batch import Binding
from lorafleet_server.models.batch import Span
from lorafleet_server.models.interface import Cache, Model

_RANKS = (8, 3, 20)  # of the made-up adapters, each of which is named by its slot
_SIZE = 2.0**-6  # of their values, so that A x fits in float16 as a trained adapter's does
_PROMPTS = (1, 17, 65)  # tokens: one for each tiling that a kernel has
_LATE_TOKENS = 256  # of a prompt, at the end of the longest context
_SCRATCH_BLOCKS = 8
_PROFILED_RANK = 256


class WarmUp:
    """Runs a model with random adapters, which it puts in `weights` before any real one comes."""

    def __init__(self, model: Model, layout: CacheLayout, weights: LoraWeights) -> None:
        self._model = model
        self._layout = layout
        self._weights = weights
        self._generator = torch.Generator().manual_seed(0)
        self._bindings = [self._adapter(slot) for slot in range(len(weights.scales))[: len(_RANKS)]]
        for slot, binding in enumerate(self._bindings):
            weights.places[slot], weights.scales[slot] = binding.places, binding.scales
        widest = max(map(max, model.modules.numbered.values()))
        self._randomise(weights.arena[: (widest + MATRIX_ALIGNMENT) * max(_RANKS)]).mul_(_SIZE)

    def compile(self) -> None:
        """Launches every variant of every kernel that a request can reach."""
        for tokens in _PROMPTS:
            logits = self._eager([self._span(0, 0, tokens, range(_SCRATCH_BLOCKS))])
        _sample(logits[:2])

    def largest_step(self, tokens: int, sampled: int, scored: int, context: int) -> None:
        """Takes as much memory as any step. All its blocks are one, so its logits are junk."""
        late, outputs = min(_LATE_TOKENS, tokens, context), min(tokens, sampled + scored)
        start = 0 if self._layout.has_state else context - late  # a state cannot be made up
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

    def decode(self, rows: int, max_rank: int) -> None:
        """Takes as much memory as a graph of so many rows."""
        self._eager([self._span(row, 0, 1, [0]) for row in range(rows)], max_rank=max_rank)

    def check(self, graphs: DecodeGraphs, cache: Cache) -> None:
        """Raises unless each graph gives an eager step's logits and cache, and pads harmlessly."""
        mixed = [*map(str, range(len(self._bindings))), None]
        for smaller, size in itertools.pairwise([0, *graphs.sizes]):
            rows = max(smaller + 1, size - 1)
            for adapters in ([None], ["0"], mixed)[: 2 + (rows > 1)]:
                # The last blocks, so that block 0, where zeros would point, is left to padding.
                spans = [
                    self._span(row, (5 + 3 * row) % BLOCK_TOKENS, 1, [size - 1 - row], adapter)
                    for row, adapter in zip(range(rows), itertools.cycle(adapters))
                ]
                self._compare(graphs, cache, spans, size)

    def _compare(self, graphs: DecodeGraphs, cache: Cache, spans: list[Span], size: int) -> None:
        groups, padding = len(self._layout.windows), size - len(spans)
        pages = [part[: size * groups].flatten(1) for part in _tensors(cache)]
        noise = self._randomise(torch.empty_like(max(pages, key=Tensor.numel)))
        unused, results = padding * groups, []
        # The eager step is as large as the graph, so that cuBLAS rounds both alike.
        filler = [self._span(len(spans) + n, 0, 1, [n], None) for n in range(padding)]
        for replayed in (True, False):
            for part in pages:
                part.copy_(noise[:, : part.shape[1]])
            if replayed:
                logits = graphs.run(spans, self._find)
                if not all(part[:unused].equal(noise[:unused, : part.shape[1]]) for part in pages):
                    message = f"the graph of {size} rows writes its padding to the cache"
                    raise KernelMismatch(message)
            else:
                logits = self._eager(spans + filler, cache)[: len(spans)]
            results.append((logits, torch.cat([part[unused:].flatten() for part in pages[-2:]])))
        for what, ours, eager in zip(("logits", "cache"), *results, strict=True):
            message = f"the graph of {size} rows differs from an eager step in its {what}"
            compare(message, ours, eager, self._model.kernels.dtype)

    def _adapter(self, slot: int) -> Binding:
        """Its matrices overlap, so that any arena holds it."""
        offset = slot * MATRIX_ALIGNMENT
        places, scales = [], []
        for shape in self._model.modules.numbered.values():
            rank = min(_RANKS[slot], max(0, len(self._weights.arena) - offset) // max(shape))
            places.append([offset, offset, rank, NO_AFFINE])
            scales.append(0.2 / _SIZE**2 / (shape[1] * _RANKS[slot]) ** 0.5)
        return Binding(torch.tensor(places), torch.tensor(scales), max(_RANKS))

    def _find(self, name: str) -> tuple[int, Binding]:
        return int(name), self._bindings[int(name)]

    def _span(
        self, number: int, start: int, count: int, blocks: Sequence[int], adapter: str | None = "0"
    ) -> Span:
        """Each of `blocks` stands for a run of real ones, one for each cache group."""
        vocabulary, groups = self._model.spec.vocab_size, len(self._layout.windows)
        end = start + count
        tokens = [(7 + 31 * number + position) % vocabulary for position in range(start, end)]
        tables = [[block * groups + group for block in blocks] for group in range(groups)]
        return Span(number, start, tokens, end, end, tables, adapter, count)

    def _eager(
        self, spans: Sequence[Span], cache: Cache | None = None, max_rank: int = max(_RANKS)
    ) -> Tensor:
        """Without a cache, it makes a small one."""
        model, layout = self._model, self._layout
        if cache is None:
            cache = layout.allocate(_SCRATCH_BLOCKS * len(layout.windows), model.kernels.device)
            for part in _tensors(cache):
                part.zero_()

        def find(name: str) -> tuple[int, Binding]:
            slot, binding = self._find(name)
            return slot, replace(binding, max_rank=max_rank)

        batch = BatchBuilder(model.kernels, layout, self._weights, find).build(spans)
        return model.head(model.forward(batch, cache), batch)

    def _randomise(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.randn(tensor.shape, generator=self._generator))


def _tensors(cache: Cache) -> list[Tensor]:
    return [part for one in cache if isinstance(one, KVCache) for part in (one.keys, one.values)]


def _sample(logits: Tensor) -> None:
    sampling = SamplingParams(max_tokens=1, temperature=1, top_p=0.9, logprobs=1)
    sample(logits, [sampling] * len(logits), [0.5] * len(logits))
