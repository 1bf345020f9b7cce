"""A leader and its followers as threads of the test's process. Only the all-reduce is not real."""

import contextlib
import multiprocessing
import threading
from dataclasses import dataclass, replace

import torch

from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_server.engine.parallel.follower import Follower
from lorafleet_server.engine.parallel.group import Member
from lorafleet_server.engine.parallel.lanes import Lane, Lanes, serve
from lorafleet_server.engine.parallel.leader import Leader
from lorafleet_server.models.load import load_decoder
from support.engines import Driver

_running = []  # each follower's lanes and thread


def stop_followers():
    """A thread that is freeing tensors when the interpreter exits aborts the process."""
    while _running:
        links, thread = _running.pop()
        for link in links:
            link.close()
        thread.join(30)


class Sums:
    def __init__(self, size):
        self.barrier, self._parts = threading.Barrier(size, timeout=30), [None] * size
        self.count = 0

    def all_reduce(self, rank, tensor):
        self._parts[rank] = tensor
        self.barrier.wait()
        total = torch.stack(self._parts).sum(0)
        self.barrier.wait()
        tensor.copy_(total)
        self.count += not rank


@dataclass(frozen=True)
class _Thread(Member):
    sums: Sums

    def load(self):
        kernels = CpuKernels(variants()[0], getattr(torch, self.settings.dtype), threads=1)
        return load_decoder(self.base, kernels, self.rank, self.settings.tensor_parallel_size)

    def all_reduce(self, tensor):
        self.sums.all_reduce(self.rank, tensor)

    def join(self):
        pass


class Ranks(Driver):
    """`last_rank` has the settings in which that rank differs from the others."""

    def __init__(self, base, size, last_rank=None, **settings):
        self.sums, self.followers = Sums(size), []
        self._last_rank = last_rank or {}
        super().__init__(base, tensor_parallel_size=size, **settings)

    def _start(self, model, _, settings):
        size, sums, ours = settings.tensor_parallel_size, self.sums, []
        each = [settings] * (size - 1) + [replace(settings, **self._last_rank)]
        own, *others = (_Thread(rank, model, each[rank], None, sums) for rank in range(size))

        def fail(error):
            sums.barrier.abort()
            raise error

        for member in others:
            near, far = zip(*(multiprocessing.Pipe() for _ in range(3)), strict=True)
            ours.append(near)
            self.followers.append(Follower(member, Lanes(*far), fail))
            thread = threading.Thread(target=serve, args=(far[0], self.followers[-1]), daemon=True)
            thread.start()
            _running.append((near, thread))
        lanes = Lanes(*map(Lane, zip(*ours, strict=True)))
        return Leader(own, lanes, contextlib.nullcontext, self._loaded.set)
