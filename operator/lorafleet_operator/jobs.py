"""Background work by key, so that one adapter's slow or failing step never holds up another's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.changes import Changes

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 60.0


@dataclass
class Job(Generic[T]):
    outcome: T | Refusal | None = None  # during a retry, the refusal before it
    running: bool = True
    due: bool = False  # its back-off has passed
    failures: int = 0
    task: asyncio.Task[None] | None = None


class Jobs(Generic[K, T]):
    def __init__(self, changes: Changes) -> None:
        self.all: dict[K, Job[T]] = {}
        self._changes = changes

    def ensure(self, key: K, work: Callable[[], Awaitable[T]]) -> T | Refusal | None:
        """Starts the work if it is new or due for a retry, and returns how it stands."""
        job = self.all.get(key)
        if job is None or job.due:
            job = self.all.setdefault(key, Job())
            job.running, job.due = True, False
            job.task = asyncio.create_task(self._run(job, work))
        return job.outcome

    def keep_only(self, keys: Collection[K]) -> None:
        """Cancels and forgets the rest, so that a stale result is never used."""
        for key in [key for key in self.all if key not in keys]:
            if task := self.all.pop(key).task:
                task.cancel()

    async def _run(self, job: Job[T], work: Callable[[], Awaitable[T]]) -> None:
        try:
            job.outcome = await work()
        except Refusal as refusal:
            job.outcome = refusal
        except Exception as error:
            log.exception("A step failed, and will be tried again")
            job.outcome = Refusal(Reason.LOAD_FAILED, f"the operator failed: {error!r}", retry=True)
        job.running = False
        self._changes.notify()
        if isinstance(job.outcome, Refusal) and job.outcome.retry:
            delay = FIRST_RETRY_SECONDS * 2 ** min(job.failures, 10)
            job.failures += 1
            await asyncio.sleep(min(delay, _LONGEST_RETRY_SECONDS))
            job.due = True
            self._changes.notify()
