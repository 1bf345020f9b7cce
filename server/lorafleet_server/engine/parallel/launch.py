"""Starts the followers' processes, and ends every rank when one is lost."""

import contextlib
import dataclasses
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch

from lorafleet_kernels.choose import UnusableDevice, choose_device, choose_dtype
from lorafleet_server.engine.parallel.group import Member, visible_devices
from lorafleet_server.engine.parallel.lanes import Lane, Lanes
from lorafleet_server.engine.parallel.leader import Leader
from lorafleet_server.engine.parallel.watch import Task, Watch
from lorafleet_server.engine.settings import EngineSettings, usable_cores
from lorafleet_server.models.load import check_ranks
from lorafleet_server.models.spec import BaseFiles, ModelError

log = logging.getLogger(__name__)


def launch(base: BaseFiles, settings: EngineSettings, on_loaded: Callable[[], None]) -> Leader:
    """For the engine's own process, which this makes rank 0 and may end at any time."""
    size = settings.tensor_parallel_size
    check_ranks(base, size, settings.model_impl)
    settings = _for_each_rank(settings, base)
    meeting = Path(tempfile.mkdtemp(prefix="lorafleet-ranks-"))
    own, *others = (Member(rank, base, settings, meeting) for rank in range(size))
    followers = _Followers(others)
    try:
        return Leader(own, followers.lanes, followers.guard, on_loaded)
    except (EOFError, ConnectionError) as error:
        raise ModelError("a rank has stopped while loading. It may be short of memory.") from error


def _for_each_rank(settings: EngineSettings, base: BaseFiles) -> EngineSettings:
    size, device = settings.tensor_parallel_size, choose_device(settings.device)
    if device.type == "cuda" and (count := torch.cuda.device_count()) < size:
        raise UnusableDevice(f"--tensor-parallel-size is {size}, and torch sees {count} GPU(s).")
    dtype = choose_dtype(settings.dtype, base.spec.checkpoint_dtype, device)
    return dataclasses.replace(
        settings,
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        threads=max(1, (settings.threads or usable_cores()) // size),
        enforce_eager=True,
    )


class _Followers:
    def __init__(self, members: list[Member]) -> None:
        self._meeting = members[0].meeting
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ending = threading.Lock()
        pulses, links = {}, []
        for member in members:
            pulses[member.rank], *ends = self._start(member)
            links.append([Connection(end.detach()) for end in ends])
            links[-1][0].send_bytes(pickle.dumps(member))
        self.lanes = Lanes(*map(Lane, zip(*links, strict=True)))
        self._watch = Watch(pulses, members[0].settings.distributed_timeout_seconds)
        self._watch.start(lambda fault: self._end(fault.what))

    @contextlib.contextmanager
    def guard(self, task: Task) -> Iterator[None]:
        try:
            with self._watch.timing(task):
                yield
        except Exception as error:  # a lack of memory too, which one rank alone would survive
            self._end(f"the ranks could not finish {task.name}: {type(error).__name__}: {error}")

    def _start(self, member: Member) -> list[socket.socket]:
        """Returns our end of its pulse, and then of each lane."""
        env, name = dict(os.environ), "CUDA_VISIBLE_DEVICES"
        if member.settings.device == "cuda":
            env[name] = visible_devices(env.get(name), torch.cuda.device_count(), member.rank)
        pairs = [socket.socketpair() for _ in range(1 + len(dataclasses.fields(Lanes)))]
        numbers = [theirs.fileno() for _, theirs in pairs]
        command = [sys.executable, "-P", "-m", "lorafleet_server.engine.parallel.follower"]
        command += map(str, [sys.getswitchinterval(), *numbers])
        self._processes.append(subprocess.Popen(command, pass_fds=numbers, env=env))
        for _, theirs in pairs:
            theirs.close()
        return [ours for ours, _ in pairs]

    def _end(self, what: str) -> NoReturn:
        """With no orderly exit, which would wait for the rank that is lost."""
        with self._ending:
            log.error("Stopping: %s.", what)
            for process in self._processes:
                process.kill()
            shutil.rmtree(self._meeting, ignore_errors=True)
            os._exit(1)
