"""Steps as CUDA graphs: one for each bucket of sizes, and each kind of adapter that a step has.

A step is padded to the next bucket. Padding rows have no chunk and no cache slot. They hold junk,
which is harmless while no operation mixes rows.

A graph ends before the head, whose rows and width differ from step to step.
"""

import bisect
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.interface import Capture
from lorafleet_kernels.tables import Bucket, TableWriter
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.engine.execution.batch_builder import BatchBuilder, FindAdapter, completed
from lorafleet_server.engine.execution.block_tables import BlockTables, NewBlocks
from lorafleet_server.engine.execution.graph_tables import GraphTables, Writers
from lorafleet_server.engine.scheduling.scheduler import SCORED_TOKENS
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora.batch import MOST_GRAPH_RANK, AdapterBatch, AdapterRun
from lorafleet_server.lora.own_weights import BASE_GAIN, OwnWeights, OwnWeightTables
from lorafleet_server.models.batch import ForwardBatch, Span
from lorafleet_server.models.interface import Cache, CapturableModel, Model

MOST_ROWS = 512  # of a graph for decodes alone; more of them take a graph for prompts


class Adapted(enum.IntEnum):
    """What a graph does for adapters. Each does all that the one before does, and more slowly."""

    NOT = 0
    BY_LORA = 1  # with DoRA and biases
    BY_OWN_WEIGHTS = 2  # norms' gains, and rows of the embedding


class Key(NamedTuple):
    """Which steps a graph is for."""

    tokens: int
    has_prompts: bool  # or drafts: any span but a single token with its logits
    adapted: Adapted

    @property
    def mechanism(self) -> str:
        """The set of graphs that is given up with it."""
        if self.adapted is Adapted.BY_OWN_WEIGHTS:
            return "CUDA graphs for adapters' own weights"
        return "CUDA graphs for prompts" if self.has_prompts else "CUDA graphs for decoding"


def can_capture(model: Model, layout: CacheLayout, settings: EngineSettings) -> bool:
    """Whether graphs are to be used. No graph can follow the Python objects of a `State`."""
    allowed = model.capturable and not layout.has_state and not settings.enforce_eager
    return allowed and model.kernels.capture is not None


def batch_sizes(most: int) -> list[int]:
    """The numbers of decodes that get a graph."""
    most = min(most, MOST_ROWS)
    sizes = (1, 4, 8, 16, 24, 32, 48, *range(64, most, 32))
    return [*(size for size in sizes if size < most), most]


def token_sizes(most: int) -> list[int]:
    """The numbers of tokens that get a graph with prompts.

    Up to a few hundred, a step's time is that of reading the weights. From there on padding costs,
    so each size is at most a quarter more than the last.
    """
    sizes = [16, 32, 64]
    while (last := sizes[-1]) < most:
        sizes.append(last + max(64, 1 << (last.bit_length() - 3)))
    return [*(size for size in sizes if size < most), most]


def graph_keys(settings: EngineSettings, step_tokens: int, most_tokens: int | None) -> list[Key]:
    """Every graph. The largest are first, so that the others fit in their memory."""
    by_kind = {
        True: token_sizes(min(step_tokens, most_tokens or step_tokens)),
        False: batch_sizes(min(settings.max_num_seqs, step_tokens)),
    }
    keys = [
        Key(tokens, has_prompts, adapted)
        for has_prompts, sizes in by_kind.items()
        for adapted in Adapted
        for tokens in sizes
    ]
    return sorted(keys, reverse=True)


class _Plan(NamedTuple):
    batch: ForwardBatch
    new_blocks: Tensor
    own: OwnWeightTables | None


class _Graph(NamedTuple):
    tables: GraphTables
    replay: Callable[[], None]


class StepGraphs:
    """Captures the model's forward pass, and replays it.

    It keeps every graph, in use or not, since freeing one frees the cuBLAS workspace of all.
    """

    def __init__(
        self,
        model: Model,
        builder: BatchBuilder,
        block_tables: BlockTables,
        cache: Cache,
        settings: EngineSettings,
        step_tokens: int,
    ) -> None:
        kernels, (_, width) = model.kernels, model.modules.numbered[HEAD]
        self.keys = graph_keys(settings, step_tokens, kernels.most_graph_tokens)
        self.block_tables = block_tables
        self.cache = cache
        self._model = cast(CapturableModel, model)
        self._builder = builder
        self._outputs = block_tables.sequences + SCORED_TOKENS  # drafts take only spare rows
        # What a replay is given and what it leaves, outside the graphs' pool of memory.
        self._sampled = torch.zeros(self._outputs, dtype=torch.int64, device=kernels.device)
        self._embedded = self._sampled.new_empty(self.keys[0].tokens, width, dtype=torch.float32)
        self._hidden = self._sampled.new_empty(self._outputs, width, dtype=kernels.activation_dtype)
        self._graphs: dict[Key, _Graph] = {}
        self._sizes: dict[tuple[bool, Adapted], list[int]] = {}  # of the graphs in use, ascending

    def capture(self, key: Key, capture: Capture) -> None:
        """Records a graph on a step that is all padding. No step gets it until `use`."""
        empty = functools.partial(self._plan, key, (), [], _no_adapter)
        tables = GraphTables(self._model.kernels.device, empty)
        forward = functools.partial(self._forward, tables.fill(empty))
        self._graphs[key] = _Graph(tables, capture(forward))

    def use(self, key: Key) -> None:
        """Lets steps take a captured graph."""
        bisect.insort(self._sizes.setdefault((key.has_prompts, key.adapted), []), key.tokens)

    def buckets(self, key: Key) -> list[Bucket]:
        """The bounds of a graph's tables: of those by token, and of those by output."""
        return [
            Bucket(rows, min(rows, self.block_tables.sequences), key.has_prompts)
            for rows in (key.tokens, min(key.tokens, self._outputs))
        ]

    def key_for(self, spans: Sequence[Span], find: FindAdapter) -> Key | None:
        """The cheapest graph that can run a step, if any can."""
        needed = Adapted.NOT
        for digest in {span.adapter for span in spans if span.adapter}:
            binding = find(digest)[1]
            if binding.replaces_rows or binding.max_rank > MOST_GRAPH_RANK:
                return None
            is_own = binding.gain_pages is not None or EMBEDDING in binding.overrides
            needed = max(needed, Adapted.BY_OWN_WEIGHTS if is_own else Adapted.BY_LORA)
        outputs = sum(span.output_count for span in spans)
        if outputs > self._outputs:
            return None
        tokens = sum(len(span.tokens) for span in spans)
        for has_prompts in (False, True) if tokens == outputs == len(spans) else (True,):
            sizes = self._sizes.get((has_prompts, needed), ())
            if sizes and tokens <= sizes[-1]:
                return Key(sizes[bisect.bisect_left(sizes, tokens)], has_prompts, needed)
        return None

    def run(
        self,
        key: Key,
        spans: Sequence[Span],
        new_blocks: NewBlocks,
        find: FindAdapter,
        sampled: Tensor | None,
    ) -> Tensor:
        """Replays a step, and gives its logits. For `sampled`, see `completed`."""
        graph, model, entries = self._graphs[key], self._model, self.block_tables.extend(new_blocks)
        batch = graph.tables.fill(functools.partial(self._plan, key, spans, entries, find)).batch
        if sampled is not None:
            self._sampled[: len(sampled)].copy_(sampled)
        if any(batch.adapters.overrides(EMBEDDING)):
            self._embedded[: key.tokens].copy_(model.embed(completed(batch, sampled)))
        graph.replay()
        if not any(run.binding and run.binding.changes_head for run in batch.output_adapters.runs):
            batch = replace(batch, output_adapters=AdapterBatch())
        return model.head(self._hidden[: sum(span.output_count for span in spans)], batch)

    def _plan(
        self,
        key: Key,
        spans: Sequence[Span],
        entries: list[int],
        find: FindAdapter,
        writers: Writers,
    ) -> _Plan:
        tables = self.block_tables
        writer, output_writer = map(writers, self.buckets(key))
        finder = None if key.adapted is Adapted.NOT else find
        batch = self._builder.plan(spans, tables.paged(spans), finder, writer, output_writer)
        own = None
        if key.adapted is Adapted.BY_OWN_WEIGHTS:
            own = _plan_own_weights(batch.adapters.runs, len(self._model.modules.norms), writer)
        return _Plan(batch, tables.plan(entries, writer), own)

    def _forward(self, plan: _Plan) -> None:
        self.block_tables.write(plan.new_blocks)
        batch = completed(plan.batch, self._sampled)
        if plan.own:
            embedded = self._embedded[: len(batch.token_ids)]
            own = OwnWeights.of(plan.own, self._builder.weights, embedded)
            batch = replace(
                batch,
                adapters=replace(batch.adapters, own=own),
                output_adapters=replace(batch.output_adapters, own=own.at(batch.output_rows)),
            )
        hidden = self._model.forward(batch, self.cache)
        self._hidden[: len(hidden)].copy_(hidden)


def _plan_own_weights(
    runs: Sequence[AdapterRun], norms: int, writer: TableWriter
) -> OwnWeightTables:
    assert writer.bucket
    pages = np.full((len(runs), norms), BASE_GAIN, np.int32)
    tokens: list[tuple[int, bool]] = []
    for row, (count, _, binding) in enumerate(runs):
        if binding and binding.gain_pages is not None:
            pages[row] = binding.gain_pages
        tokens += [(row, binding is not None and EMBEDDING in binding.overrides)] * count
    return OwnWeightTables(
        writer.put(tokens, 2, writer.bucket.tokens),
        writer.put(pages, norms, writer.bucket.sequences, BASE_GAIN),
    )


def _no_adapter(digest: str) -> NoReturn:
    raise KeyError(digest)
