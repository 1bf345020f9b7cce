"""Starts the followers' processes, and ends every rank when one is lost."""

import contextlib
import dataclasses
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import torch

from lorafleet_kernels.choose import UnusableDevice, choose_device, choose_dtype
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.ipc.rpc import Broadcast, Channel
from lorafleet_server.engine.parallel.group import Channels, Rank, visible_devices
from lorafleet_server.engine.parallel.leader import start_leader
from lorafleet_server.engine.parallel.watchdog import Task, Watchdog
from lorafleet_server.engine.settings import EngineSettings, usable_cores
from lorafleet_server.models.load import check_ranks
from lorafleet_server.models.spec import BaseFiles, ModelError

log = logging.getLogger(__name__)


def launch(base: BaseFiles, settings: EngineSettings, on_loaded: Callable[[], None]) -> Engine:
    """Starts an engine on several ranks. This process is rank 0, and exits if another is lost."""
    size = settings.tensor_parallel_size
    check_ranks(base, size, settings.model_impl)
    settings = _for_each_rank(settings, base)
    rendezvous = Path(tempfile.mkdtemp(prefix="lorafleet-ranks-"))
    leader, *others = (Rank(number, base, settings, rendezvous) for number in range(size))
    followers = _Followers(others)
    try:
        return start_leader(leader, followers.channels, followers.guard, on_loaded)
    except ConnectionError as error:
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
    )


class _Followers:
    def __init__(self, ranks: list[Rank]) -> None:
        self._rendezvous = ranks[0].rendezvous
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ending = threading.Lock()
        heartbeats, channels = {}, []
        for rank in ranks:
            heartbeats[rank.number], *ends = self._start(rank)
            channels.append([Channel(end) for end in ends])
            channels[-1][0].send(rank)
        self.channels = Channels(*map(Broadcast, zip(*channels, strict=True)))
        self._watchdog = Watchdog(heartbeats, ranks[0].settings.distributed_timeout_seconds)
        self._watchdog.start(lambda fault: self._end(fault.what))

    @contextlib.contextmanager
    def guard(self, task: Task) -> Iterator[None]:
        """See `leader.Guard`."""
        try:
            with self._watchdog.timing(task):
                yield
        except Exception as error:  # a lack of memory too, which one rank alone would survive
            self._end(f"the ranks could not finish {task.name}: {type(error).__name__}: {error}")

    def _start(self, rank: Rank) -> list[socket.socket]:
        """Starts a follower. Returns our end of its heartbeat, and then of each channel."""
        env, name = dict(os.environ), "CUDA_VISIBLE_DEVICES"
        if rank.settings.device == "cuda":
            env[name] = visible_devices(env.get(name), torch.cuda.device_count(), rank.number)
        pairs = [socket.socketpair() for _ in range(1 + len(dataclasses.fields(Channels)))]
        numbers = [theirs.fileno() for _, theirs in pairs]
        command = [sys.executable, "-P", "-m", "lorafleet_server.engine.parallel.follower"]
        command += map(str, [sys.getswitchinterval(), *numbers])
        self._processes.append(subprocess.Popen(command, pass_fds=numbers, env=env))
        for _, theirs in pairs:
            theirs.close()
        return [ours for ours, _ in pairs]

    def _end(self, what: str) -> NoReturn:
        """Ends every rank at once. An orderly exit would wait for the one that is lost."""
        with self._ending:
            log.error("Stopping: %s.", what)
            for process in self._processes:
                process.kill()
            shutil.rmtree(self._rendezvous, ignore_errors=True)
            os._exit(1)
