"""A leader and its followers as threads of the test's process. Only the all-reduce is not real."""

import contextlib
import socket
import threading
from dataclasses import dataclass, replace

import torch

from lorafleet_kernels.cpu.backend import CpuKernels, integer_variants, variants
from lorafleet_server.engine.ipc.rpc import Broadcast, Channel
from lorafleet_server.engine.parallel.follower import Follower
from lorafleet_server.engine.parallel.group import Channels, Rank
from lorafleet_server.engine.parallel.leader import start_leader
from lorafleet_server.models.load import load_decoder
from support.engines import Driver

_running = []  # each follower's channels and thread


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
class _Thread(Rank):
    sums: Sums

    def load(self):
        kernels = CpuKernels(variants()[0], getattr(torch, self.settings.dtype), threads=1)
        kernels.use_integers(integer_variants()[0] if self.settings.quantization else None)
        return load_decoder(self.base, kernels, self.number, self.settings.tensor_parallel_size)

    def all_reduce(self, tensor):
        self.sums.all_reduce(self.number, tensor)

    def join(self):
        pass


class Ranks(Driver):
    """`last_rank` has the settings in which that rank differs from the others."""

    def __init__(self, base, size, last_rank=None, **settings):
        self.sums, self.followers = Sums(size), []
        self._last_rank = last_rank or {}
        super().__init__(base, tensor_parallel_size=size, **settings)

    def _start(self, files, _, settings, overlap):
        size, sums, ours = settings.tensor_parallel_size, self.sums, []
        each = [settings] * (size - 1) + [replace(settings, **self._last_rank)]
        leader, *others = (_Thread(rank, files, each[rank], None, sums) for rank in range(size))

        def fail(error):
            sums.barrier.abort()
            raise error

        for rank in others:
            near, far = zip(*(map(Channel, socket.socketpair()) for _ in range(3)), strict=True)
            ours.append(near)
            self.followers.append(Follower(rank, Channels(*far), fail))
            thread = threading.Thread(target=far[0].serve, args=(self.followers[-1],), daemon=True)
            thread.start()
            _running.append((near, thread))
        followers = Channels(*map(Broadcast, zip(*ours, strict=True)))
        return start_leader(leader, followers, contextlib.nullcontext, self._loaded.set, overlap)
