"""Notices a rank that has died or frozen, while the main thread may be stuck in an all-reduce.

The leader and each follower exchange heartbeats, busy or idle. Time is counted in beats, so a
pause of the whole pod does not look like the silence of one rank.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

STARTING_SECONDS = 120  # more time for a first beat, after torch's import, and for NCCL's start
_BEAT_SECONDS = 0.25


class Fault(NamedTuple):
    """Why the ranks cannot go on."""

    what: str
    has_exited: bool = False


class Task(NamedTuple):
    """Work in which the ranks wait for each other."""

    name: str
    more_seconds: float = 0


STEP, JOINING = Task("a step"), Task("the first all-reduce", STARTING_SECONDS)
CAPTURING = Task("the capture of CUDA graphs", 4 * STARTING_SECONDS)


class Watchdog:
    """Gives a peer, or a task, `seconds` to show life. `links` are by their peer's rank."""

    def __init__(self, links: Mapping[int, socket.socket], seconds: float) -> None:
        self._links = links
        self._seconds = seconds
        self._now = 0.0
        self._heard = dict.fromkeys(links, float(STARTING_SECONDS))
        self._timed: list[tuple[Task, float]] = []  # each with when its time starts to count
        for link in links.values():
            link.setblocking(False)

    def start(self, on_fault: Callable[[Fault], None]) -> None:
        """Beats on a thread of its own, until the first fault."""

        def run() -> None:
            while not (fault := self.beat()):
                time.sleep(_BEAT_SECONDS)
            on_fault(fault)

        threading.Thread(target=run, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def timing(self, task: Task) -> Iterator[None]:
        """Limits a task's time. A rank whose device hangs still beats, and shows only here."""
        self._timed.append(timed := (task, self._now + task.more_seconds))
        try:
            yield
        finally:
            self._timed.remove(timed)

    def beat(self) -> Fault | None:
        """Sends a heartbeat and reads the peers'. Returns what is overdue, if anything is."""
        self._now += _BEAT_SECONDS
        limit = f"{self._seconds:g} s (--distributed-timeout-seconds)"
        for rank, link in self._links.items():
            try:
                with contextlib.suppress(BlockingIOError):
                    link.send(b".")
                with contextlib.suppress(BlockingIOError):
                    if not link.recv(4096):
                        raise ConnectionResetError
                    self._heard[rank] = self._now
            except ConnectionError:
                return Fault(f"rank {rank} has exited", has_exited=True)
            if self._now - self._heard[rank] > self._seconds:
                return Fault(f"rank {rank} has been silent for {limit}")
        for task, since in self._timed.copy():
            if self._now - since > self._seconds:
                return Fault(f"{task.name} has not ended in {limit}")
        return None
