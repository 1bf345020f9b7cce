"""A GPU that computes nothing, and counts what it is asked to do.

Its tensors are meta tensors that call their device "cuda", so the engine takes a GPU's branches.
Every value read from it is 1. Streams, events and graphs follow CUDA's rules, and what breaks one
is noted as a fault, not raised, since the engine would catch that and take a slow path.
"""

import contextlib
import threading
import time
import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import compile as really_compile

CUDA, META = torch.device("cuda", 0), torch.device("meta")
# Their result's size depends on values, so the host waits for it.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_LAUNCH = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "resize_",
    "set_",
    "lift_fresh",
    "scalar_tensor",
)


class Card(NamedTuple):
    """A model of GPU."""

    name: str
    capability: int
    memory_gib: int
    shared_kib: int  # the most for one block
    multiprocessors: int


H100, T4 = Card("H100", 90, 79, 227, 132), Card("T4", 75, 15, 64, 40)


@dataclass
class Counts:
    """What the host asked for over some time. Each list has the lines that asked."""

    launches: Counter = field(default_factory=Counter)  # by kernel, operation, "copy" or "replay"
    syncs: list = field(default_factory=list)
    drains: list = field(default_factory=list)  # the syncs that left the GPU with nothing to do
    compiles: list = field(default_factory=list)
    seconds: float = 0.0  # of this thread, spent on standing in for the GPU


class NullGpu:
    """Takes the place of torch.cuda and of Triton's driver, within `installed`."""

    def __init__(self, card):
        self.card = card
        self.thread = threading.current_thread()
        self.counts = Counts()
        self.faults = Counter()
        self.all_equal = True  # the answer of `torch.equal`
        self.launched = set()  # of `_Kernel`s
        self.default_stream = self.stream = _Stream(self)
        self.capture = None
        self.held = self.peak = 0  # bytes
        self._streams = {self.stream}
        self._done = Counter()  # by stream, the launches that the host has seen end
        self._storages = {}  # by address: the line that made it, if it is pinned or on the device

    @contextlib.contextmanager
    def installed(self):
        """Makes it this thread's GPU."""
        driver = SimpleNamespace(
            get_current_device=lambda: self,  # Triton's key for compiled kernels
            get_current_stream=lambda _=None: 0,
            get_current_target=lambda: GPUTarget("cuda", self.card.capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        with (
            mock.patch.multiple(torch.cuda, **self._cuda()),
            mock.patch("triton.compiler.compile", lambda *a, **k: _Kernel(self, *a, **k)),
            mock.patch("torch.fx.experimental._config.meta_nonzero_assume_all_nonzero", True),
            _AsCuda(self),
            _Operations(self),
        ):
            yield self

    @contextlib.contextmanager
    def counting(self):
        """Gives the counts of the block alone."""
        self.counts = Counts()
        try:
            yield self.counts
        finally:
            self.counts = Counts()

    def build(self):
        """Has Triton compile each kernel in `launched` to a cubin, which must fit the card."""
        for kernel in self.launched:
            built = really_compile(kernel.source, **kernel.settings)
            if built.metadata.shared > self.card.shared_kib << 10:
                self.faults[
                    f"{built.name} takes {built.metadata.shared} bytes of shared memory"
                ] = 1

    def fault(self, what):
        self.faults[f"{what} at {_caller()}"] += 1

    def launch(self, name, tensors=()):
        self.stream.clock[self.stream] += 1
        self._streams.add(self.stream)
        if self.capture is None:
            self.counts.launches[name] += 1
        elif self.stream not in self.capture.streams:
            self.fault(f"{name} on a stream that is not part of the capture")
        else:
            self.capture.note(name, tensors)

    def sync(self, clock=None):
        """The host waits for these launches: by default, those of the current stream."""
        if self.capture is not None:
            self.fault("a sync in a capture")
        elif clock is None or not clock <= self._done:
            self._done |= self.stream.clock if clock is None else clock
            self.counts.syncs.append(_caller())
            if self.default_stream.clock <= self._done:
                self.counts.drains.append(self.counts.syncs[-1])

    def hold(self, tensor):
        """Notes a tensor's memory, on the device or pinned, until it is freed."""
        storage = tensor.untyped_storage()
        if (address := storage._cdata) not in self._storages:
            size = storage.nbytes() if tensor.is_meta else 0
            self._storages[address] = weakref.ref(storage, lambda _: self._free(address, size))
            self.held += size
            self.peak = max(self.peak, self.held)
            if self.capture is not None and tensor.is_meta:
                self.capture.own.add(address)
        return tensor

    def is_pinned(self, tensor):
        return tensor.untyped_storage()._cdata in self._storages

    def _free(self, address, size):
        del self._storages[address]
        self.held -= size

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream or self.stream
        try:
            yield
        finally:
            self.stream = before

    @contextlib.contextmanager
    def _capturing(self, graph, pool=None, stream=None, capture_error_mode=None):
        self._sync_all()  # as torch does
        with self._on_stream(stream or _Stream(self)):
            self.capture, graph.streams = graph, {self.stream}
            try:
                yield
            finally:
                self.capture = None
            if any(one.clock[one] > self.stream.clock[one] for one in graph.streams):
                self.fault("a capture that ends before a second stream has joined it")

    def _sync_all(self, device=None):
        self.sync(Counter({stream: stream.clock[stream] for stream in self._streams}))

    def _cuda(self):
        card, total = self.card, self.card.memory_gib << 30
        major, minor = divmod(card.capability, 10)
        properties = SimpleNamespace(
            name=card.name,
            major=major,
            minor=minor,
            total_memory=total,
            multi_processor_count=card.multiprocessors,
        )
        return {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "get_device_capability": lambda _=None: (major, minor),
            "get_device_properties": lambda _=None: properties,
            "mem_get_info": lambda _=None: (total - self.held, total),
            "memory_reserved": lambda _=None: self.held,
            "max_memory_reserved": lambda _=None: self.peak,
            "reset_peak_memory_stats": lambda _=None: setattr(self, "peak", self.held),
            "empty_cache": lambda: None,
            "synchronize": self._sync_all,
            "Stream": _bound(_Stream, self),
            "Event": _bound(_Event, self),
            "CUDAGraph": _bound(_Graph, self),
            "graph": self._capturing,
            "graph_pool_handle": object,
            "stream": self._on_stream,
            "current_stream": lambda _=None: self.stream,
            "default_stream": lambda _=None: self.default_stream,
            "is_current_stream_capturing": lambda: self.capture is not None,
        }


def _bound(kind, gpu):
    """A class, since annotations name these, that takes any of torch's arguments."""
    return type(
        kind.__name__, (kind,), {"__init__": lambda self, *_, **__: kind.__init__(self, gpu)}
    )


def _caller():
    """The innermost line that is neither a library's nor this file's."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if path != __file__ and "/lib/python" not in path:
            return f"{Path(path).name}:{line}"
    return "?"


class _Stream:
    def __init__(self, gpu):
        self._gpu = gpu
        self.clock = Counter()  # by stream, the launches that its next one comes after

    def record_event(self, event=None):
        (event := event or _Event(self._gpu)).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        other.record_event().wait(self)

    def synchronize(self):
        self._gpu.sync(self.clock)


class _Event:
    def __init__(self, gpu):
        self._gpu, self._clock, self._capture = gpu, Counter(), None

    def record(self, stream=None):
        stream, capture = stream or self._gpu.stream, self._gpu.capture
        self._clock = stream.clock.copy()
        self._capture = capture if capture and stream in capture.streams else None

    def wait(self, stream=None):
        stream, capture = stream or self._gpu.stream, self._gpu.capture
        stream.clock |= self._clock
        if capture and self._capture is capture:
            capture.streams.add(stream)
        elif capture and stream in capture.streams:
            self._gpu.fault("a capture that waits for work outside it")

    def query(self):
        return True

    def synchronize(self):
        if threading.current_thread() is self._gpu.thread:  # another's wait holds up no step
            self._gpu.sync(self._clock)


class _Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self.streams = set()
        self.own = set()  # the memory of its pool, which stays its own
        self._inputs = {}  # all other memory that it uses, with the first kernel to do so

    def note(self, name, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage._cdata not in self.own and storage.nbytes():
                self._inputs.setdefault(storage._cdata, (weakref.ref(storage), name))

    def replay(self):
        started = time.thread_time()
        for storage, name in self._inputs.values():
            if storage() is None:
                self._gpu.fault(f"a replay whose {name} uses freed memory")
        self._gpu.launch("replay")
        self._gpu.counts.seconds += time.thread_time() - started


class _Kernel:
    """One variant of a kernel, as Triton's JIT asked for it. `NullGpu.build` compiles it."""

    function = packed_metadata = None

    def __init__(self, gpu, source, **settings):
        self._gpu, self.source, self.settings = gpu, source, settings
        gpu.counts.compiles.append(f"{source.name} at {_caller()}")
        if gpu.capture is not None:
            gpu.fault(f"a compile of {source.name} in a capture")

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, *arguments):
        gpu, name = self._gpu, self.source.name
        with torch._C.DisableTorchFunction():
            tensors = [one for one in arguments if isinstance(one, torch.Tensor)]
            if any(one.is_cpu and not gpu.is_pinned(one) for one in tensors):
                gpu.fault(f"mixed devices in {name}")
            if x >= 1 << 31 or max(y, z) >= 1 << 16:
                gpu.fault(f"a grid of {x, y, z} for {name}")
            gpu.launched.add(self)
            gpu.launch(name, tensors)


def _on_meta(value):
    is_device = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return META if is_device else value


class _AsCuda(TorchFunctionMode):
    """Says "cuda" to the caller and "meta" to torch."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, name, kwargs = self._gpu, function.__name__, kwargs or {}
        if name == "__get__":
            if args[0].is_meta and (asked := function.__self__.__name__) in ("device", "is_cuda"):
                return CUDA if asked == "device" else True
            return function(*args)
        if name == "device":
            return function(*args, **kwargs)
        if name == "pin_memory":
            return gpu.hold(args[0].clone())
        if name == "record_stream":
            return None
        if name == "tolist":
            return args[0].cpu().tolist()
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            if any(isinstance(part, list) for part in index):  # which torch uploads, and waits
                gpu.sync()
        args, kwargs = map(_on_meta, args), {key: _on_meta(value) for key, value in kwargs.items()}
        if name in ("tensor", "as_tensor") and kwargs.get("device") == META:
            return function(*args, **kwargs | {"device": None}).to(META)
        if kwargs.pop("pin_memory", False):
            return gpu.hold(function(*args, **kwargs))
        return function(*args, **kwargs)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Operations(TorchDispatchMode):
    """Counts torch's operations on the device, and answers those that read from it."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would take seconds to import

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = list(_tensors((*args, *kwargs.values())))
        targets = [kwargs.get("device"), *args[1:2] * (operation._opname == "to")]
        if META not in targets and not any(tensor.is_meta for tensor in given):
            return operation(*args, **kwargs)
        counts, started = self._gpu.counts, time.thread_time()
        before = counts.seconds
        result = self._on_device(operation, args, kwargs, given)
        counts.seconds = before + time.thread_time() - started
        return result

    def _on_device(self, operation, args, kwargs, given):
        gpu, name = self._gpu, operation._opname
        if name != "scaled_dot_product_attention":  # which is one kernel on a GPU, but not here
            with self:
                if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if name in ("_local_scalar_dense", "equal", "allclose"):
            gpu.sync()
            return torch.ones((), dtype=args[0].dtype).item() if len(args) == 1 else gpu.all_equal
        if name == "_to_copy" and kwargs.get("device") not in (None, args[0].device):
            like = {"dtype": kwargs.get("dtype"), "device": kwargs["device"]}
            target = torch.empty_like(args[0], **like)
            if target.is_meta or kwargs.get("non_blocking"):
                gpu.hold(target)
            return self._copy(target, args[0], kwargs.get("non_blocking"))
        if name == "copy_" and args[0].device != args[1].device:
            return self._copy(*args, **kwargs)
        on_host = any(tensor.is_cpu and tensor.dim() for tensor in given)
        indices = list(_tensors(args[1])) if name in _INDEXING else []
        if name in _SIZED_BY_VALUES or any(i.is_cpu or i.dtype == torch.bool for i in indices):
            gpu.sync()
        elif on_host:
            gpu.fault(f"mixed devices in {name}")
            args = [one.to(META) if isinstance(one, torch.Tensor) else one for one in args]
        if name == "_weight_int4pack_mm":  # whose meta function takes only fake tensors
            result = args[0].new_empty(len(args[0]), 8 * len(args[1]))
        else:
            result = operation(*args, **kwargs)
        if not operation.is_view:
            made = [gpu.hold(tensor) for tensor in _tensors([result]) if tensor.is_meta]
            if not name.startswith(_NO_LAUNCH) and any(tensor.numel() for tensor in made):
                gpu.launch(name, [tensor for tensor in given if tensor.is_meta])
        return result

    def _copy(self, target, source, non_blocking=False):
        gpu, host = self._gpu, source if target.is_meta else target
        torch.broadcast_to(source, target.shape)
        if target.numel():
            gpu.launch("copy", [target, source])
            if not (non_blocking and gpu.is_pinned(host)):
                gpu.sync()
        return target if target.is_meta else target.fill_(1)
