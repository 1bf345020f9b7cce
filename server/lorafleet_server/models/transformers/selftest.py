"""Compares a `TransformersModel` with the unmodified class, before the pod serves anything.

Three sequences share a few steps: one on the base, and two on made-up adapters that change every
module. The class gives the right answers first, with those adapters merged into it by hand.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorafleet_adapters import artifact
from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE, ROW_IDS, ROWS
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.cpu.backend import CpuKernels
from lorafleet_kernels.tables import KVCache, LoraWeights, PagedSequences
from lorafleet_server.lora import binding
from lorafleet_server.lora.arena import paged
from lorafleet_server.lora.batch import AdapterBatch, AdapterRun, Binding
from lorafleet_server.models.batch import ForwardBatch, Span
from lorafleet_server.models.interface import Cache, Model, PagedSpec, State, StateSpec
from lorafleet_server.models.spec import ModelSpec
from lorafleet_server.models.transformers.experts import matrices_of
from lorafleet_server.models.transformers.parameters import Holder, compute_on_read
from lorafleet_server.models.transformers.probes import tensors_in
from lorafleet_server.models.transformers.rows import DoesNotFit

# For each step, each sequence's (tokens, outputs): prompts that are cut in chunks, and decoding.
# Classes often branch on having one token, so the first and the last step have just one.
_STEPS = (
    ((1, 0), (0, 0), (0, 0)),
    ((3, 3), (5, 2), (0, 0)),
    ((3, 3), (1, 1), (2, 0)),
    ((1, 1), (4, 4), (5, 5)),
    ((1, 1), (1, 1), (1, 1)),
    ((1, 1), (2, 2), (1, 1)),
    ((0, 0), (0, 0), (1, 1)),
)
_LENGTHS = [sum(count for count, _ in sequence) for sequence in zip(*_STEPS, strict=True)]
_LENGTH = max(_LENGTHS)  # which fits in one block of the cache
# Rounding picks another expert in a near tie, which can throw a short sequence far off. A fault
# shows on any tokens, so one trial that passes is enough.
_TRIALS = 3
_RANK = 2
_STRENGTH = 0.1  # of an adapter's change, as a share of the weight
# The quantile of a sequence's errors that is judged, and its limit, as a share of the logits.
_EXACT, _ROUNDED = (0.75, 1e-3), (0.5, 0.06)

Adapter = dict[str, dict[str, Tensor]]  # an artifact's tensors, by module and part


def made_up_tokens(spec: ModelSpec, device: torch.device) -> Tensor:
    """Ids as [sequences, trials, tokens]. Special tokens lie at the vocabulary's ends."""
    low, generator = spec.vocab_size // 4, torch.Generator().manual_seed(0)
    shape = (len(_LENGTHS), _TRIALS, _LENGTH)
    return torch.randint(low, 2 * low + 1, shape, generator=generator).to(device)


class SelfTest:
    """Takes the unmodified class's answers when it is made, and `run` compares ours with them."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Any,
        spec: ModelSpec,
        holders: Sequence[Holder],
        dtype: torch.dtype,
        folder: Path,
    ) -> None:
        self._spec = spec
        self._dtype = dtype
        self._folder = folder  # for artifacts
        self._ids = made_up_tokens(spec, model.device)
        self._generator = torch.Generator().manual_seed(0)
        self._expected = [_merged_logits(model, holders, {}, self._ids[0])]
        self._own_error = 0.0  # of the class itself, when it computes in `dtype`
        if dtype != torch.float32:
            rounded = model(input_ids=self._ids[0], use_cache=False, return_dict=True).logits
            errors = _error(rounded.flatten(0, 1).float().cpu(), self._expected[0].flatten(0, 1))
            self._own_error = errors.median().item()
        self._paths: list[Path] = []
        for ids in self._ids[1:]:
            adapter = dict(itertools.chain(*map(self._made_up_change, holders)))
            self._expected.append(_merged_logits(model, holders, adapter, ids))
            self._paths.append(self._save(adapter, str(len(self._paths))))

    @torch.inference_mode()
    def run(self, model: Model) -> StateSpec:
        """Raises unless the model gives the class's answers. Says how large its states are."""
        lora = _bind(self._paths, model)
        for trial in range(_TRIALS):
            cache = self._new_cache(model)
            quantile, limit = self._tolerance(model, cache)
            errors = [one.quantile(quantile) for one in self._errors(model, trial, cache, lora)]
            if all(error <= limit for error in errors):
                return _state_spec(cache[-1]) if isinstance(cache[-1], dict) else StateSpec(0)
        sequence = next(n for n, error in enumerate(errors) if not error <= limit)
        which = "with an adapter" if sequence else "without an adapter"
        raise DoesNotFit(f"its logits {which} are off by {errors[sequence]:.1%}")

    @torch.inference_mode()
    def takes_new_tokens(self, model: Model) -> bool:
        """Whether an adapter can add a token. A class may have other tables of the vocabulary."""
        new, shapes = self._spec.vocab_size, self._spec.shapes()
        adapter = {
            name: {ROW_IDS: torch.tensor([new]), ROWS: self._noise(1, shapes[name][1]) * 0.02}
            for name in (EMBEDDING, HEAD)
        }
        ids = self._ids[0, 0, :3].tolist()
        spans = [_span(0, 0, ids, 1), _span(1, 0, [*ids, new], 1)]
        try:
            lora = _bind([self._save(adapter, "new", new + 1)], model)
            base, grown = _forward(model, spans, self._new_cache(model), *lora)[:, new]
        except Exception:  # the class's code may raise anything
            return False
        return bool(base.isneginf() and grown.isfinite())

    def _errors(
        self, model: Model, trial: int, cache: Cache, lora: tuple[LoraWeights, list[Binding]]
    ) -> list[Tensor]:
        """Runs the steps, and gives each sequence's error at each of its outputs."""
        done = [0] * len(_LENGTHS)
        errors: list[list[Tensor]] = [[] for _ in done]
        for step in _STEPS:
            spans = []
            for sequence, (count, outputs) in enumerate(step):
                start, done[sequence] = done[sequence], done[sequence] + count
                tokens = self._ids[sequence, trial, start : start + count].tolist()
                spans += [_span(sequence, start, tokens, outputs)] if count else []
            logits = _forward(model, spans, cache, *lora).cpu()
            for span, ours in zip(
                spans, logits.split([s.output_count for s in spans]), strict=True
            ):
                theirs = self._expected[span.request_id][trial, : done[span.request_id]]
                errors[span.request_id].append(_error(ours, theirs[len(theirs) - len(ours) :]))
        return [torch.cat(parts) for parts in errors]

    def _tolerance(self, model: Model, cache: Cache) -> tuple[float, float]:
        quantile, limit = _ROUNDED
        if model.kernels.activation_dtype != torch.float32:
            return quantile, max(limit, 3 * self._own_error)
        if isinstance(model.kernels, CpuKernels) and model.kernels.rounds_inputs:
            return _ROUNDED
        # A CPU computes in fp32 whatever the dtype, and rounds only what it puts in paged caches.
        is_paged = any(isinstance(layer, KVCache) for layer in cache)
        return _ROUNDED if is_paged and self._dtype != torch.float32 else _EXACT

    def _made_up_change(self, holder: Holder) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """A low rank for a matrix or a stack of experts, and new values for anything else."""
        weight = holder.oriented(holder.held())
        # A buffer is often a table that must agree with others, such as the powers of a decay.
        if _is_second_vocabulary(holder) or holder.attribute in holder.module._buffers:
            return
        is_stack = weight.dim() == 3 and (matrices_of(holder.module) or weight.numel() > 1 << 20)
        if weight.dim() != 2 and not is_stack:
            factor, shift = self._noise(2, *weight.shape) * _STRENGTH
            values = weight.cpu().float() * (1 + factor) + shift * 0.1
            yield holder.name, {REPLACE: values.to(weight.dtype).float()}
            return
        size = weight[..., :16, :].float().square().mean().sqrt().item() or 0.02
        *stack, _, inputs = weight.shape
        for name, outputs in holder.parts.items():
            outputs = weight.shape[1] if is_stack else outputs
            a = self._noise(*stack, _RANK, inputs) * (_STRENGTH * size / _RANK) ** 0.5
            b = self._noise(*stack, outputs, _RANK) * (_STRENGTH * size) ** 0.5
            a, b = (x.to(self._dtype).float() for x in (a, b))
            a, b = (b.T, a.T) if name == EMBEDDING else (a, b)
            yield name, {LOW_RANK_A: a, LOW_RANK_B: b}

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _save(self, adapter: Adapter, name: str, vocab_size: int | None = None) -> Path:
        modules = {m: {p: t.numpy() for p, t in parts.items()} for m, parts in adapter.items()}
        scales = {module: 1.0 for module, parts in adapter.items() if LOW_RANK_A in parts}
        artifact.write(artifact.Contents(modules, scales, vocab_size), self._folder / name)
        return self._folder / name

    def _new_cache(self, model: Model) -> Cache:
        kernels = model.kernels
        return [
            KVCache.empty(
                len(_LENGTHS), spec.kv_heads, spec.head_dim, kernels.dtype, kernels.device
            )
            if isinstance(spec, PagedSpec)
            else {}
            for spec in model.cache_specs()
        ]


def _is_second_vocabulary(holder: Holder) -> bool:
    """Such as Gemma 4's table for each layer, which would take gigabytes to merge."""
    is_table = isinstance(holder.module, nn.Embedding) and holder.name != EMBEDDING
    return is_table and holder.held().numel() > 1 << 24


def _merged_logits(model: Any, holders: Sequence[Holder], adapter: Adapter, ids: Tensor) -> Tensor:
    """The class's logits in fp32. Each weight is widened and merged only while it is in use."""
    by_place = {(holder.module, holder.attribute): holder for holder in holders}

    def merged(module: nn.Module, attribute: str, tensor: Tensor) -> Tensor:
        holder = by_place.get((module, attribute))
        if holder is None or holder.name not in adapter:
            return tensor.float()
        if REPLACE in adapter[holder.name]:
            return holder.oriented(adapter[holder.name][REPLACE].to(tensor.device))
        weight = tensor.to(torch.float32, copy=True)
        parts = holder.oriented(weight).split(list(holder.parts.values()))
        for name, part in zip(holder.parts, parts, strict=True):
            a, b = (adapter[name][side].to(tensor.device) for side in (LOW_RANK_A, LOW_RANK_B))
            left, right = (a.T, b.T) if name == EMBEDDING else (b, a)
            (part.baddbmm_ if part.dim() == 3 else part.addmm_)(left, right)
        return weight

    recent = functools.lru_cache(2)(merged)  # a loop over experts reads a stack many times
    places, hooks = [], []
    for module in model.modules():
        if (holder := by_place.get((module, "weight"))) and _is_second_vocabulary(holder):
            hooks.append(module.register_forward_hook(lambda _, __, rows: rows.float()))
            continue
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_adapted = (module, attribute) in by_place
            if is_adapted or (tensor is not None and tensor.dtype in (torch.bfloat16, torch.half)):
                compute = recent if tensor.dim() == 3 else merged
                compute_on_read(
                    module, attribute, functools.partial(compute, module, attribute, tensor)
                )
                places.append((module, attribute))
    try:
        logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits.float().cpu()
    finally:
        for module, attribute in places:
            compute_on_read(module, attribute, None)
        for hook in hooks:
            hook.remove()


def _bind(paths: Sequence[Path], model: Model) -> tuple[LoraWeights, list[Binding]]:
    """Loads artifacts as a pod does, into an arena of their own."""
    kernels, layouts = model.kernels, [binding.measure(path, model) for path in paths]
    sizes = [paged(size) for layout in layouts for size in layout.sizes.values()]
    arena = torch.empty(sum(sizes), dtype=kernels.dtype, device=kernels.device)
    starts = itertools.accumulate(sizes, initial=0)
    bindings = [
        binding.fill(arena, {key: next(starts) for key in layout.sizes}, path, layout, model)
        for path, layout in zip(paths, layouts, strict=True)
    ]
    places = torch.stack([one.places for one in bindings]).to(kernels.device)
    scales = torch.stack([one.scales for one in bindings]).to(kernels.device)
    return LoraWeights(arena, places, scales), bindings


def _span(sequence: int, start: int, tokens: list[int], outputs: int) -> Span:
    adapter = str(sequence) if sequence else None
    return Span(sequence, start, tokens, _LENGTH, _LENGTH, [], adapter, outputs)


def _forward(
    model: Model, spans: list[Span], cache: Cache, weights: LoraWeights, bindings: list[Binding]
) -> Tensor:
    """One step. Sequence n has block n of the cache, and after the first, adapter n - 1."""
    kernels = model.kernels

    def adapters(counts: list[int]) -> AdapterBatch:
        runs = [
            AdapterRun(n, s.request_id - 1, bindings[s.request_id - 1])
            if s.adapter
            else AdapterRun(n)
            for s, n in zip(spans, counts, strict=True)
        ]
        return AdapterBatch.of([run for run in runs if run.tokens], weights, kernels)

    rows = [
        (
            token,
            s.start + offset,
            s.prompt_length,
            s.length,
            offset >= len(s.tokens) - s.output_count,
        )
        for s in spans
        for offset, token in enumerate(s.tokens)
    ]
    table = torch.tensor(rows, device=kernels.device)
    blocks = [(s.start, len(s.tokens), [s.request_id]) for s in spans]
    tables = kernels.plan_attention(PagedSequences.of(blocks, kernels.device))
    batch = ForwardBatch(
        spans=spans,
        token_ids=table[:, 0].contiguous(),
        positions=table[:, 1:4],
        attention=[tables] * len(cache),
        adapters=adapters([len(span.tokens) for span in spans]),
        output_rows=table[:, 4].nonzero()[:, 0],
        output_adapters=adapters([span.output_count for span in spans]),
    )
    return model.head(model.forward(batch, cache), batch)


def _error(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each row. A class may rule tokens out with a huge negative number, or leave them off."""
    possible = (theirs > -1e4).all(0).nonzero()[:, 0]
    ours, theirs = (x[:, possible] - x[:, possible].mean(1, keepdim=True) for x in (ours, theirs))
    return torch.div((ours - theirs).norm(dim=1), theirs.norm(dim=1).clamp(min=1e-12))


def _state_spec(states: State) -> StateSpec:
    """From the states of the shortest and the longest sequence."""
    short, long = (_LENGTHS.index(pick(_LENGTHS)) for pick in (min, max))
    small, large = (
        sum(t.nbytes for _, t in tensors_in(states[sequence])) for sequence in (short, long)
    )
    token_bytes = max(0, -(-(large - small) // (_LENGTHS[long] - _LENGTHS[short])))
    return StateSpec(max(0, large - token_bytes * _LENGTHS[long]), token_bytes)
