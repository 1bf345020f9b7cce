"""Background work, so that one adapter's slow or failing step never holds up another's."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.timescale import scaled
from lorafleet_operator.work_queue import Throttle

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = scaled(60)


@dataclass
class Job(Generic[T]):
    """One piece of background work, with its latest outcome."""

    outcome: T | Refusal | None = None  # during a retry, the refusal before it
    running: bool = True
    due: bool = False  # its back-off has passed
    failures: int = 0
    task: asyncio.Task[None] | None = None


class Jobs(Generic[K, T]):
    """Runs jobs by owner (a UID or a digest) and key, and retries failures with back-off."""

    def __init__(self, wake: Callable[[str], object], throttle: Throttle | None = None) -> None:
        """`wake` gets the owner of a job that has ended, or is due to be tried again."""
        self._all: dict[str, dict[K, Job[T]]] = {}
        self._wake = wake
        self._throttle = throttle

    def of(self, owner: str) -> Mapping[K, Job[T]]:
        """An owner's jobs, running or ended."""
        return self._all.get(owner, {})

    def ensure(self, owner: str, key: K, work: Callable[[], Awaitable[T]]) -> T | Refusal | None:
        """Starts the work if it is new or due for a retry, and returns its latest outcome.

        That is None until the first try has ended. The owner is then woken, and calls again.
        """
        job = self.of(owner).get(key)
        if job is None or job.due:
            job = self._all.setdefault(owner, {}).setdefault(key, Job())
            job.running, job.due = True, False
            job.task = asyncio.create_task(self._run(owner, job, work))
        return job.outcome

    def keep_only(self, owner: str, keys: Container[K] = ()) -> None:
        """Cancels and forgets the owner's other jobs, so that a stale result is never used."""
        for key, job in self._all.pop(owner, {}).items():
            if key in keys:
                self._all.setdefault(owner, {})[key] = job
            elif job.task:
                job.task.cancel()

    def close(self) -> None:
        """Cancels all jobs."""
        for owner in list(self._all):
            self.keep_only(owner)

    async def _run(self, owner: str, job: Job[T], work: Callable[[], Awaitable[T]]) -> None:
        try:
            with self._throttle.slot() if self._throttle else contextlib.nullcontext():
                job.outcome = await work()
        except Refusal as refusal:
            job.outcome = refusal
        except Exception as error:
            log.exception("A step failed, and will be tried again")
            job.outcome = Refusal(Reason.LOAD_FAILED, f"the operator failed: {error!r}", retry=True)
        job.running = False
        self._wake(owner)
        if isinstance(job.outcome, Refusal) and job.outcome.retry:
            delay = FIRST_RETRY_SECONDS * 2 ** min(job.failures, 10)
            job.failures += 1
            await asyncio.sleep(min(delay, _LONGEST_RETRY_SECONDS))
            job.due = True
            self._wake(owner)
