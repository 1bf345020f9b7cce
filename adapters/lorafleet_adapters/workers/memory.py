"""Keeps workers within their container's memory limit.

Each worker has a cap of its own, but the caps add up to more than a container has, and Kubernetes
kills every process of a container that passes its limit. So while jobs run, a thread watches the
container, and kills the largest busy worker before the kernel would act.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
RESERVED_BYTES = 512 << 20  # what a pod's memory budget leaves for its workers
ORDINARY_BYTES = 128 << 20  # a worker that holds less is never killed
_POLL_SECONDS = 0.005
# The files of cgroup v2 and v1, and the counters of memory that the kernel cannot reclaim.
_LAYOUTS = (
    ("memory.max", "memory.stat", ("anon", "shmem", "kernel")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)
_NO_LIMIT = 1 << 60  # cgroup v1 gives a number above this


@dataclass(frozen=True)
class Container:
    """The memory limit of this process's cgroup, and the file that reports its use."""

    limit: int
    stat: Path
    counters: tuple[str, ...]

    def room(self) -> int:
        """The bytes that are free before the margin. Negative once the margin is in use."""
        return self.limit - margin(self.limit) - self._used()

    def _used(self) -> int:
        try:
            counts = dict(line.split() for line in self.stat.read_text().splitlines())
        except OSError:  # as under gVisor
            return held_bytes(os.getpid())
        return sum(int(counts.get(name, 0)) for name in self.counters)


@functools.cache
def container() -> Container | None:
    """Our container, or None if it has no limit: the kernel then kills the largest process."""
    for limit_file, stat_file, counters in _LAYOUTS:
        with contextlib.suppress(OSError, ValueError):
            if 0 < (limit := int((CGROUP / limit_file).read_text())) < _NO_LIMIT:
                return Container(limit, CGROUP / stat_file, counters)
    return None


def margin(limit: int) -> int:
    """The bytes to leave free under a limit, since workers keep growing between two polls."""
    return min(max(limit // 8, 96 << 20), 512 << 20)


def has_room() -> bool:
    """Whether one more worker may start, or one that has grown may stay while it is idle."""
    found = container()
    return found is None or found.room() >= 2 * ORDINARY_BYTES


def held_bytes(pid: int) -> int:
    """The private resident memory of a process and its descendants. It is 0 without /proc."""
    return sum(map(private_bytes, _family(pid)))


def private_bytes(pid: int) -> int:
    """The private resident memory of one process."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except OSError:
        return 0
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def _family(pid: int) -> list[int]:
    found = [pid]
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                for child in (thread / "children").read_text().split():
                    found += _family(int(child))
    return found


@dataclass(eq=False)
class Watched:
    """A busy worker, and what the watchdog has done to it."""

    pid: int
    killed: bool = False
    alone: bool = False  # no other job was large when it was killed, so it cannot fit


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: set[Watched] = set()
        self._lock = threading.Lock()
        self._running = False

    @contextlib.contextmanager
    def watching(self, pid: int) -> Iterator[Watched]:
        """Lets the watchdog kill that worker during the block, if the container runs short."""
        job = Watched(pid)
        with self._lock:
            self._jobs.add(job)
            if not self._running and (found := container()):
                self._running = True
                threading.Thread(target=self._run, args=(found,), daemon=True).start()
        try:
            yield job
        finally:
            with self._lock:
                self._jobs.remove(job)

    def _run(self, found: Container) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if not self._jobs:
                    self._running = False
                    return
            if (room := found.room()) < 0:
                self._free(-room)

    def _free(self, needed: int) -> None:
        with self._lock:
            sizes = {job: held_bytes(job.pid) for job in self._jobs}
            large = [job for job, size in sizes.items() if size > ORDINARY_BYTES]
            # One that has been killed takes a moment to give its memory back.
            dying = [job for job in sizes if job.killed]
            needed -= sum(sizes[job] for job in dying)
            for job in sorted(large, key=sizes.__getitem__, reverse=True):
                if needed > 0 and not job.killed:
                    job.killed, job.alone = True, len(large) == 1 and not dying
                    needed -= sizes[job]
                    kill(job.pid)


def kill(pid: int) -> None:
    """Kills a worker, and the workers that it has started."""
    for member in _family(pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


_watchdog = _Watchdog()
watching = _watchdog.watching
os.register_at_fork(after_in_child=_watchdog.reset)
