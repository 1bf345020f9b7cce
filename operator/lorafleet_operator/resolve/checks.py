"""Runs an adapter's `spec.checks` on a pod, by digest, before its name leads there."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.validation import patterns
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import Check, LoraAdapter
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.version import Target, Version, is_ready
from lorafleet_operator.work_queue import WorkQueue

_REGEX_SECONDS = 0.1  # it runs on the operator's loop

_Key = tuple[int, Version]  # a generation, and the version that is checked for it


class Checker:
    """Runs `spec.checks` on each new version, as a job, once a pod holds it."""

    def __init__(self, admin: AdminClient, queue: WorkQueue) -> None:
        self._admin = admin
        self._jobs: Jobs[_Key, bool] = Jobs(queue.add, queue.throttle)
        # These are for the object that is being resolved.
        self._keys: set[_Key] = set()
        self._unchecked: dict[str, Refusal | None] = {}

    @contextlib.contextmanager
    def working_on(self, uid: str) -> Iterator[dict[str, Refusal | None]]:
        """Collects an object's `DesiredState.unchecked`, and then cancels its stale checks."""
        self._keys, self._unchecked = set(), {}
        yield self._unchecked
        self._jobs.keep_only(uid, self._keys)

    def check(self, adapter: LoraAdapter, pool: Pool, target: Target) -> Target:
        """The target, or its refusal if it has failed a check. Call it within `working_on`."""
        if not isinstance(target, Version) or not adapter.spec.checks:
            return target
        self._keys.add(key := (adapter.generation, target))
        if is_ready(adapter, target):
            return target
        outcome = job.outcome if (job := self._jobs.of(adapter.uid).get(key)) else None
        if holders := pool.holders(target.digest):
            pod = holders[(job.failures if job else 0) % len(holders)]
            work = functools.partial(_run, self._admin, pod.url, target.digest, adapter.spec.checks)
            outcome = self._jobs.ensure(adapter.uid, key, work)
        if isinstance(outcome, Refusal) and not outcome.retry:
            return outcome
        if not isinstance(outcome, bool):
            self._unchecked[target.digest] = outcome
        return target

    def forget(self, uid: str) -> None:
        """Cancels a deleted object's checks."""
        self._jobs.keep_only(uid)

    def close(self) -> None:
        """Cancels all checks."""
        self._jobs.close()


async def _run(admin: AdminClient, url: str, digest: str, checks: Sequence[Check]) -> bool:
    """Returns True if every check passes, and raises a `Refusal` if one does not."""
    for number, check in enumerate(checks):
        body: dict[str, Any] = {"model": digest, "max_tokens": check.max_tokens, "temperature": 0}
        body |= check.model_dump(include={"prompt", "messages"}, exclude_none=True)
        try:
            answer = await admin.generate(url, digest, body)
            if patterns.compiled(check.matches).search(answer, timeout=_REGEX_SECONDS):
                continue
            problem = f"answered {answer!r}, which does not match {check.matches!r}"
        except patterns.ERRORS as error:
            problem = f"has a pattern that cannot be used ({error})"
        except Refusal as refusal:
            if refusal.retry:
                raise
            problem = f"could not be asked: {refusal.message}"
        message = f"spec.checks[{number}] {problem}. Correct the adapter or the check."
        raise Refusal(Reason.CHECK_FAILED, message)
    return True
