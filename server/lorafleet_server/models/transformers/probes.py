"""Experiments on the unmodified class, which find what would go wrong only on a long text."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.addmm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class WideProducts(TorchFunctionMode):
    """Computes `x @ weight` in fp32 on a CPU, where torch's half precision is 40 times slower."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs and all(x.is_cpu and x.itemsize == 2 for x in args):
            return func(*(x.float() for x in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


@torch.inference_mode()
def continues_in_chunks(model: Any, token_ids: Tensor) -> bool:
    """Whether several tokens that follow a cache read all of it that a single token reads.

    Mamba forgets its recurrent state then, which changes a short text's logits too little to see.
    So each kind of tensor in the cache is spoilt in turn, to see if that reaches the logits.
    """
    if (argument := cache_argument(model)) is None:
        return False

    def run(count: int, cache: Any) -> Any:
        return model(input_ids=token_ids[None, :count], use_cache=True, **{argument: cache})

    def is_read(kind: str, count: int) -> bool:
        spoilt = copy.deepcopy(cache)
        for name, tensor in tensors_in(spoilt):
            if name == kind and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return bool(run(count, spoilt).logits.isnan().any())

    try:
        cache = run(5, None)[argument]
        kinds = {name for name, tensor in tensors_in(cache) if tensor.is_floating_point()}
        return all(is_read(kind, 3) or not is_read(kind, 1) for kind in kinds - {"keys", "values"})
    except Exception:  # any class's code, which may raise anything
        return False


@torch.inference_mode()
def position_limits(model: Any, token_ids: Tensor) -> list[int]:
    """How many positions each table of learned positions has. RoBERTa's has two fewer than rows."""
    limits = []

    class Lookups(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is functional.embedding and args[0].numel() == len(token_ids):
                rows = args[0].flatten()
                if (rows.diff() == 1).all():
                    limits.append(len(args[1]) - int(rows[0]))
            return func(*args, **(kwargs or {}))

    with Lookups():
        model(input_ids=token_ids[None], use_cache=False)
    return limits


def cache_argument(model: Any) -> str | None:
    """What the class calls its cache, in its arguments and its output. RWKV's is `state`."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "state") if name in accepted), None)


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors that a cache holds, each with the name of the attribute that it is under."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner, name)
    elif not callable(value):
        for attribute, inner in getattr(value, "__dict__", {}).items():
            yield from tensors_in(inner, attribute)
