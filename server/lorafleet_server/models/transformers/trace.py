"""Watches the unmodified class run a few tokens, to learn what each of its modules does.

Nothing here knows an architecture by name, so a class that is new to transformers needs no code.
"""

import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorafleet_kernels.selftest import AttentionShape
from lorafleet_server.models.interface import PagedSpec
from lorafleet_server.models.transformers import attention
from lorafleet_server.models.transformers.rows import wrap_forward

log = logging.getLogger(__name__)

# A prompt, its next token and another prompt. An axis with these sizes in turn counts tokens.
_STARTS, _TOKENS = (0, 11, 0), (11, 1, 5)
IRREGULAR = -1  # in place of an axis, for a value that varies in another way

Path = tuple[int | str, ...]  # of a value in a call's (args, kwargs), or in its result
Shapes = dict[Path, set[tuple[int, tuple[int, ...] | int]]]  # with the number of each pass


def map_leaves(change: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Rebuilds nested tuples, lists and dicts, with `change` applied to what they hold."""
    if type(value) in (tuple, list):
        return type(value)(map_leaves(change, v, (*path, i)) for i, v in enumerate(value))
    if type(value) is dict and len(path) < 2:  # a module may write to a dict that it is passed
        return {key: map_leaves(change, v, (*path, key)) for key, v in value.items()}
    return change(path, value)


@dataclass
class ModuleTrace:
    """What one module did."""

    caller: nn.Module | None = None
    inputs: Shapes = field(default_factory=lambda: defaultdict(set))
    outputs: Shapes = field(default_factory=lambda: defaultdict(set))
    cache_uses: set[str] = field(default_factory=set)  # the attributes of the cache that it used
    cache_layer: int | None = None  # whose keys and values it updated

    @functools.cached_property
    def input_axes(self) -> dict[Path, int]:
        return _token_axes(self.inputs)

    @functools.cached_property
    def output_axes(self) -> dict[Path, int]:
        return _token_axes(self.outputs)

    @property
    def is_divisible(self) -> bool:
        """Whether its arguments can be cut by token, and its results joined again."""
        result = self.output_axes.get((), self.output_axes.get((0,), IRREGULAR))
        return bool(self.input_axes) and IRREGULAR not in (*self.input_axes.values(), result)

    @property
    def has_row_for_each_token(self) -> bool:
        """Whether its first argument is a matrix of [tokens, features], but for axes of size 1."""
        axis = self.input_axes.get((0, 0), IRREGULAR)
        return axis != IRREGULAR and all(
            isinstance(shape, tuple) and torch.Size(shape[:-1]).numel() == shape[axis]
            for _, shape in self.inputs[0, 0]
        )


@dataclass
class Trace:
    """What a whole model did."""

    modules: dict[nn.Module, ModuleTrace] = field(default_factory=lambda: defaultdict(ModuleTrace))
    # By a tensor's id: the modules that computed with it, and those that so much as looked at it.
    readers: dict[int, set[nn.Module]] = field(default_factory=lambda: defaultdict(set))
    lookers: dict[int, set[nn.Module]] = field(default_factory=lambda: defaultdict(set))
    # Each call of the attention interface in one pass, and its cache if it can be paged.
    attention: list[tuple[nn.Module, PagedSpec | None]] = field(default_factory=list)
    attention_shapes: set[AttentionShape] = field(default_factory=set)  # of the paged ones
    new_cache: Callable[[], Any] | None = None  # None if the class cannot be given a cache

    def callers(self, module: nn.Module) -> list[nn.Module]:
        """The module, the one that called it, and so on up to the model."""
        chain = [module]
        while (caller := self.modules[chain[-1]].caller) is not None:
            chain.append(caller)
        return chain


@torch.inference_mode()
def trace_model(model: Any, token_ids: Tensor, context: int) -> Trace:
    """Traces it with a cache if it can take one, and otherwise without."""
    try:
        cache_class: Any = type(model(input_ids=token_ids[None, :2], use_cache=True).cache)
        new_cache = functools.partial(cache_class, config=model.config)
        return _Tracer(model, context, new_cache).run(token_ids)
    except Exception:  # any class's code, which may raise anything
        log.debug("Tracing %s with a cache failed.", type(model).__name__, exc_info=True)
        return _Tracer(model, context, None).run(token_ids)


def all_rows(tokens: Tensor) -> Tensor:
    """A `logits_to_keep` for every token. Given a number, Gemma 4 cuts up its masks."""
    return torch.arange(tokens.shape[-1], device=tokens.device)


def configs_of(model: nn.Module) -> list[Any]:
    """The configs that its modules read their attention implementation from."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return list({id(c): c for c in configs if hasattr(c, "_attn_implementation")}.values())


class _Tracer(TorchFunctionMode):
    def __init__(self, model: Any, context: int, new_cache: Callable[[], Any] | None) -> None:
        super().__init__()
        self.trace = Trace(new_cache=new_cache)
        self.running: list[nn.Module] = []
        self._model = model
        self._context = context
        self._tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._pass = 0

    def run(self, token_ids: Tensor) -> Trace:
        model, new_cache = self._model, self.trace.new_cache
        accepted = inspect.signature(model.forward).parameters
        for module in model.modules():
            for child in module.children():  # for those that no token reaches
                self.trace.modules[child].caller = module
            wrap_forward(module, functools.partial(self._call, module))
            module.attend = functools.partial(self._attend, module)
        self._use(attention.TRACED if new_cache else attention.EAGER)
        try:
            for self._pass, start in enumerate(_STARTS):
                count = _TOKENS[self._pass]
                positions = torch.arange(start, start + count, device=token_ids.device)
                given = {"use_cache": False, "logits_to_keep": all_rows(positions)}
                if new_cache:
                    if not start:
                        cache = _WatchedCache(new_cache(), self)
                    given |= {"use_cache": True, "cache": cache, "position_ids": positions[None]}
                with self:
                    options = {name: given[name] for name in given if name in accepted}
                    model(input_ids=token_ids[positions][None], **options)
        finally:
            self._use(attention.EAGER)
            for module in model.modules():
                del module.forward, module.attend
        return self.trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        computed = isinstance(result[0] if type(result) is tuple and result else result, Tensor)

        def note(_: Path, value: Any) -> None:
            if id(value) in self._tensors:
                self.trace.lookers[id(value)].add(self.running[-1])
                if computed:
                    self.trace.readers[id(value)].add(self.running[-1])

        map_leaves(note, (args, kwargs))
        return result

    def _use(self, implementation: str) -> None:
        for config in configs_of(self._model):
            attention.use_implementation(config, implementation)

    def _call(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        seen = self.trace.modules[module]
        seen.caller = self.running[-1] if self.running else None
        map_leaves(functools.partial(self._note_shape, seen.inputs), (args, kwargs))
        self.running.append(module)
        try:
            result = forward(*args, **kwargs)
        finally:
            self.running.pop()
        map_leaves(functools.partial(self._note_shape, seen.outputs), result)
        return result

    def _note_shape(self, shapes: Shapes, path: Path, value: Any) -> None:
        if type(value) is int:
            shapes[path].add((self._pass, value))
        elif isinstance(value, Tensor) and not hasattr(value, "rule"):
            shapes[path].add((self._pass, tuple(value.shape)))

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Any:
        if not self._pass:
            spec = attention.inspect_attention(module, q, k, v, mask, options, self._context)
            self.trace.attention.append((module, spec))
            if spec:
                self.trace.attention_shapes.add((q.shape[1], spec.kv_heads, spec.head_dim))
        return attention.eager_attention(module)(module, q, k, v, mask, **options)


class _WatchedCache:
    """Passes for one of transformers' caches, and notes which module uses which part of it."""

    def __init__(self, cache: Any, tracer: _Tracer) -> None:
        object.__setattr__(self, "watched", (cache, tracer))

    def __getattribute__(self, name: str) -> Any:
        cache, tracer = object.__getattribute__(self, "watched")
        value = getattr(cache, name)
        if name.startswith("__"):
            return value
        user = tracer.trace.modules[tracer.running[-1]]
        user.cache_uses.add(name)
        if name != "update":
            return value

        def update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            user.cache_layer = layer_idx
            return value(keys, values, layer_idx, *args, **kwargs)

        return update

    def __setattr__(self, name: str, value: Any) -> None:
        cache, tracer = object.__getattribute__(self, "watched")
        tracer.trace.modules[tracer.running[-1]].cache_uses.add(f"{name}=")
        setattr(cache, name, value)

    def __len__(self) -> int:
        return len(object.__getattribute__(self, "watched")[0])


def _token_axes(shapes: Shapes) -> dict[Path, int]:
    """For each value that varies from pass to pass, its axis of tokens."""
    axes = {}
    for path, seen in shapes.items():
        in_order = [shape for _, shape in sorted(seen, key=lambda one: one[0])]
        if len({number for number, _ in seen}) < len(_TOKENS):
            axes[path] = IRREGULAR
        elif len(set(in_order)) > 1 and not all(isinstance(shape, int) for shape in in_order):
            axes[path] = _token_axis(in_order)
        elif len(set(in_order)) > 1 and len(in_order) == len(_TOKENS):
            axes[path] = IRREGULAR  # a length, whereas a layer's number varies within each pass
    return axes


def _token_axis(shapes: list[Any]) -> int:
    if not all(isinstance(shape, tuple) and len(shape) == len(shapes[0]) for shape in shapes):
        return IRREGULAR
    by_axis = enumerate(zip(*shapes, strict=True))
    varying = {axis: sizes for axis, sizes in by_axis if len(set(sizes)) > 1}
    axis, sizes = varying.popitem()
    return axis if not varying and sizes == _TOKENS else IRREGULAR
