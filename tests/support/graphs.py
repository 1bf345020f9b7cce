"""A stand-in for CUDA's graph capture, for Triton's interpreter, that is as strict as the real one.

It records torch's operations and Triton's launches with their arguments. A replay runs no Python of
the function: it repeats those on the same memory. What a capture forbids, or gets wrong, raises.
"""

import threading
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

READS = {"tolist", "numpy", "item", "cpu", "equal", "nonzero", "__bool__", "__int__", "__index__"}
CROSSES = {"_local_scalar_dense", "item", "lift_fresh", "nonzero", "masked_select", "is_nonzero"}

_interpreter = threading.RLock()  # it patches its own modules as it runs
_this_thread = threading.local()


class CaptureError(Exception):
    pass


def memory(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Address:
    """All that a graph knows of a tensor. It keeps no memory alive."""

    def __init__(self, tensor):
        self.memory, self.dtype = memory(tensor), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.memory.cdata)
        if storage is None:
            raise CaptureError("a replay uses memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            raise CaptureError(f"{function.__name__} reads the device during a capture")
        return function(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.pool, self.overwritten = [], {}, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in tensors(args[1:]))
        if name in CROSSES or masks:
            raise CaptureError(f"{name} crosses between the host and the device during a capture")
        if operation._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operation(*args, **kwargs)
        given = {memory(tensor) for tensor in tensors((args, kwargs))}
        made = [tensor for tensor in tensors(result) if memory(tensor) not in given]
        self.pool |= {memory(tensor): tensor for tensor in made}
        if "empty" in name:  # no launch fills it yet, and torch may take it for indices
            result.zero_()
        if (made and "empty" not in name) or operation._schema.is_mutable:
            self.record(operation, args, kwargs, made)
        return result

    def record(self, function, args, kwargs, made=()):
        known = tree_map(lambda x: Address(x) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        self.calls.append((function, known, made))

    def replay(self):
        for tensor in self.pool.values():  # which other graphs have used meanwhile
            tensor.untyped_storage().fill_(0xFF)
        for function, known, made in self.calls:
            args, kwargs = tree_map(lambda x: x.tensor() if isinstance(x, Address) else x, known)
            result = function(*args, **kwargs)
            for place, value in zip(made, tensors(result) if made else (), strict=True):
                place.copy_(value)


def _alone(function):
    def run(*args, **kwargs):
        with _interpreter:
            return function(*args, **kwargs)

    return run


def capture(function):
    function()
    with _interpreter:
        graph, launch = Graph(), _alone(InterpretedFunction.run)

        def record_launch(kernel, *args, **kwargs):
            graph.record(launch, (kernel, *args), kwargs)

        with (
            mock.patch.object(InterpretedFunction, "run", record_launch),
            mock.patch.object(_this_thread, "graph", graph, create=True),
            NoReads(),
            graph,
        ):
            function()
    while graph.overwritten:  # a capture runs nothing
        place, before = graph.overwritten.pop()
        place.copy_(before)
    return graph.replay


def share_between_ranks(monkeypatch, sums):
    """Lets ranks that are threads launch kernels, and capture `sums.all_reduce`."""
    launcher, all_reduce = InterpretedFunction.__getitem__, sums.all_reduce

    def capturable(*args):
        if graph := getattr(_this_thread, "graph", None):
            return graph.record(all_reduce, args, {})
        return all_reduce(*args)

    monkeypatch.setattr(InterpretedFunction, "__getitem__", lambda *args: _alone(launcher(*args)))
    monkeypatch.setattr(sums, "all_reduce", capturable)
