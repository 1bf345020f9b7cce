"""Made-up steps that a GPU runs at start-up: to compile, to measure memory and to check graphs."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_kernels.selftest import KernelMismatch, compare
from lorafleet_kernels.tables import BLOCK_TOKENS, MATRIX_ALIGNMENT, NO_AFFINE, KVCache, LoraWeights
from lorafleet_server.engine.execution.cuda_graphs import Replays
from lorafleet_server.engine.execution.work import Work, eager_step
from lorafleet_server.engine.request import Sampling
from lorafleet_server.engine.sampling.sampler import sample, score
from lorafleet_server.lora.batch import AdapterRun, Binding
from lorafleet_server.models.interface import Cache, Model, PagedSpec

_RANKS = (8, 3, 20)
_SIZE = 2.0**-6  # of their values, so that A x fits in float16 as a trained adapter's does
_PROMPTS = (1, 17, 65)  # tokens: one for each tiling that a kernel has
_LATE_TOKENS = 256  # of a prompt, at the end of the longest context
_SCRATCH_BLOCKS = 8
_PROFILED_RANK = 256

Span = tuple[int, int, Sequence[int], int | None]  # position, tokens, blocks, adapter's slot


class Rehearsal:
    """Puts random adapters in `weights`, which must hold no real one yet."""

    def __init__(self, model: Model, weights: LoraWeights) -> None:
        self._model = model
        self._weights = weights
        self._generator = torch.Generator().manual_seed(0)
        self._entries = dict(enumerate(map(self._adapter, range(len(weights.scales))[:3])))
        for slot, (places, scales) in self._entries.items():
            weights.places[slot], weights.scales[slot] = places, scales
        widest = max(map(max, model.modules.numbered.values()))
        self._randomise(weights.arena[: (widest + MATRIX_ALIGNMENT) * max(_RANKS)]).mul_(_SIZE)

    def compile(self) -> None:
        """Launches every variant of every kernel that a request can reach."""
        for tokens in _PROMPTS:
            work = self._work([(0, tokens, range(_SCRATCH_BLOCKS), 0)])
            logits = self._forward(work, self._scratch())
        _sample(logits[:2])

    def largest_step(self, tokens: int, sampled: int, scored: int, context: int) -> None:
        """Takes as much memory as any step, so its blocks are reused and its logits are junk."""
        late = min(_LATE_TOKENS, tokens, context)
        blocks = [0] * -(-max(context, tokens) // BLOCK_TOKENS)
        spans = [(context - late, late, blocks, 0), (0, tokens - late, blocks, 0)]
        work = self._work([span for span in spans if span[1]], _PROFILED_RANK)
        kept = min(tokens, sampled + scored)
        grouping = [work.grouping[0]._replace(tokens=kept)]
        logits = self._forward(
            work._replace(kept=range(kept), kept_grouping=grouping), self._scratch()
        )
        score(logits, [0] * kept, 1)
        _sample(logits[:sampled].clone())

    def decode(self, rows: int, max_rank: int) -> None:
        self._forward(self._work([(0, 1, [0], 0)] * rows, max_rank), self._scratch())

    def check(self, replays: Replays, caches: Cache) -> None:
        """Raises unless each graph gives an eager step's logits and cache, and pads harmlessly."""
        for smaller, size in itertools.pairwise([0, *replays.sizes]):
            rows = max(smaller + 1, size - 1)
            for adapters in ([None], [0], [*self._entries, None])[: 2 + (rows > 1)]:
                slots = itertools.islice(itertools.cycle(adapters), rows)
                # The last blocks, so that block 0, where zeros would point, is left to padding.
                spans: list[Span] = [
                    ((5 + 3 * row) % BLOCK_TOKENS, 1, [size - 1 - row], slot)
                    for row, slot in enumerate(slots)
                ]
                self._compare(replays, caches, spans, size)

    def _compare(self, replays: Replays, caches: Cache, spans: list[Span], size: int) -> None:
        paged = [cache for cache in caches if isinstance(cache, KVCache)]
        pages = [part[:size] for cache in paged for part in (cache.keys, cache.values)]
        spare, results = size - len(spans), []
        before = self._randomise(torch.empty_like(pages[0])).flatten(1)
        # The eager step is as large as the graph, so that cuBLAS rounds both alike.
        filler: list[Span] = [(0, 1, [block], None) for block in range(spare)]
        for replayed in (True, False):
            for part in pages:
                part.flatten(1).copy_(before)
            if replayed:
                logits = replays.run(self._work(spans))
                if not all(part[:spare].flatten(1).equal(before[:spare]) for part in pages):
                    raise KernelMismatch(
                        f"the graph of {size} rows writes its padding to the cache"
                    )
            else:
                logits = self._forward(self._work(spans + filler), caches)[: len(spans)]
            results.append((logits, torch.cat([part[spare:].flatten() for part in pages[-2:]])))
        for what, ours, eager in zip(("logits", "cache"), *results, strict=True):
            message = f"the graph of {size} rows differs from an eager step in its {what}"
            compare(message, ours, eager, self._model.kernels.dtype)

    def _adapter(self, slot: int) -> tuple[Tensor, Tensor]:
        """Its matrices overlap, so that any arena holds it."""
        offset = slot * MATRIX_ALIGNMENT
        places, scales = [], []
        for shape in self._model.modules.numbered.values():
            rank = min(_RANKS[slot], max(0, len(self._weights.arena) - offset) // max(shape))
            places.append([offset, offset, rank, NO_AFFINE])
            scales.append(0.2 / _SIZE**2 / (shape[1] * _RANKS[slot]) ** 0.5)
        return torch.tensor(places), torch.tensor(scales)

    def _work(self, spans: Sequence[Span], max_rank: int = max(_RANKS)) -> Work:
        vocabulary = self._model.spec.vocab_size
        rows = [
            ((7 + 31 * index + position) % vocabulary, position, start + count, start + count)
            for index, (start, count, _, _) in enumerate(spans)
            for position in range(start, start + count)
        ]
        grouping = [
            AdapterRun(
                count, slot, None if slot is None else Binding(*self._entries[slot], max_rank)
            )
            for _, count, _, slot in spans
        ]
        return Work(rows, [span[:3] for span in spans], grouping, range(len(rows)), grouping)

    def _forward(self, work: Work, caches: Cache) -> Tensor:
        batch = eager_step(work, self._model, self._weights)
        return self._model.head(self._model.forward(batch, caches), batch)

    def _scratch(self) -> Cache:
        kernels, specs = self._model.kernels, self._model.cache_specs()
        pages = {}
        for spec in {spec for spec in specs if isinstance(spec, PagedSpec)}:
            shape = (_SCRATCH_BLOCKS, spec.kv_heads, spec.head_dim)
            cache = KVCache.empty(*shape, kernels.dtype, kernels.device)
            pages[spec] = KVCache(cache.keys.zero_(), cache.values.zero_())
        return [pages[spec] if isinstance(spec, PagedSpec) else {} for spec in specs]

    def _randomise(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.randn(tensor.shape, generator=self._generator))


def _sample(logits: Tensor) -> None:
    rule = Sampling(max_tokens=1, temperature=1, top_p=0.9, logprobs=1)
    sample(logits, [rule] * len(logits), [0.5] * len(logits))
