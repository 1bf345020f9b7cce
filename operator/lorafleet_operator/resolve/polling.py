"""Follows a source that moves, and takes a revision only once its upload looks complete."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources.files import CONFIG, WEIGHTS
from lorafleet_adapters.sources.revisions import changed_files
from lorafleet_fleet.cluster.changes import Changes

Look = Callable[[], Awaitable[str]]

_SETTLE_SECONDS = 30.0  # that a new revision must stand, unless the interval is shorter
_UPLOAD_SECONDS = 3600.0  # that new small files wait for new weights
# That new weights wait for a new config. It is short, since the config often stays the same.
_CONFIG_INTERVALS, _CONFIG_SECONDS = 6, 300.0
_SPREAD_SECONDS = 300.0  # over which the looks that are not polls are spread, after a restart


class Poll:
    def __init__(self, interval: float, start: str | None, stall: Refusal | None = None) -> None:
        """`stall` is from before this poll began, and may be about a revision after `start`."""
        self.stall = stall  # it stands until the source is seen to have the revision that is taken
        # The revision to serve. Until there is one, why the source gives none.
        self.taken: str | Refusal | None = start
        self.waiting: str | None = None  # for the rest of an upload: "" if not, None if unknown
        self._interval = interval
        self._seen: str | None = None
        self._seen_since = self._waiting_since = 0.0
        self._begun: Collection[str] = ()  # the files of the upload that was last taken
        self._begun_at = 0.0
        self._haste = Changes()

    def hurry(self) -> None:
        """A fetch has found that the source has moved on."""
        self._haste.notify()

    def follows(self, revision: str, at: float) -> None:
        """Notes that the revision that is taken took this one's place, at that time."""
        if isinstance(self.taken, str):
            self._begun, self._begun_at = changed_files(revision, self.taken) or (), at

    def note(self, seen: str | Refusal, now: float) -> float:
        """Takes what a look found, and returns the seconds until the next."""
        before, self._seen = self._seen, seen if isinstance(seen, str) else None
        if self._seen != before:
            self._seen_since = now
        soon, taken = min(self._interval, _SETTLE_SECONDS), self.taken
        if isinstance(seen, Refusal):
            if isinstance(taken, str):
                return self._interval  # a source in trouble is not asked more often
            self.taken = seen
            return soon if seen.retry else self._interval
        patience, waiting = self._patience(seen)
        # Further weights do not start the wait afresh, or a busy trainer's would never be taken.
        if waiting != self.waiting:
            self.waiting, self._waiting_since = waiting, now
        if (left := self._waiting_since + patience - now) > 0:
            return min(self._interval, left)
        # The first revision is what the person who applied the object asked for.
        first = taken is None or (isinstance(taken, Refusal) and taken.retry)
        if not first and seen not in (before, taken):
            return soon
        self.taken, self.waiting = seen, ""  # also if it is the same, for its marks
        if isinstance(taken, str) and taken != seen:
            changed = changed_files(taken, seen) or set()
            self._begun = changed | {*(self._begun if self._completes(changed) else ())}
            self._begun_at = now
        return self._interval

    def _patience(self, seen: str) -> tuple[float, str]:
        """How long a revision waits for the rest of its upload, and the words for that."""
        changed = changed_files(self.taken, seen) if isinstance(self.taken, str) else None
        if not changed or self._completes(changed) or {WEIGHTS[0], CONFIG} <= changed:
            return 0, ""
        if WEIGHTS[0] in changed:
            seconds = min(_CONFIG_INTERVALS * self._interval, _CONFIG_SECONDS)
            has, lacks = "new weights and the old config", "config"
        else:
            seconds, has, lacks = _UPLOAD_SECONDS, "new small files and the old weights", "weights"
        return seconds, f"the source has {has}. They wait up to {seconds:.0f} s for new {lacks}."

    def _completes(self, changed: Collection[str]) -> bool:
        """Whether these are the late part of the upload that was last taken."""
        begun, now = {*self._begun}, {*changed}
        recent = self._seen_since - self._begun_at < _UPLOAD_SECONDS
        return recent and bool(begun) and begun.isdisjoint(now) and WEIGHTS[0] in begun | now

    async def run(
        self, look: Look, warn: Callable[[Refusal], None], wake: Callable[[], None]
    ) -> None:
        # Each poll gets a phase of its own, or a restart or one apply would ask all at once.
        if spread := bool(self.taken):
            longest = min(self._interval, _SETTLE_SECONDS) if self.stall else self._interval
            await asyncio.sleep(random.uniform(0, longest))
        warned = None
        while True:
            seen: str | Refusal
            try:
                seen, warned = await look(), None
            except Refusal as refusal:
                seen = refusal
                if isinstance(self.taken, str) and warned != refusal.reason:
                    warned = refusal.reason
                    warn(refusal)
            before = self.taken, self.stall, self.waiting
            seconds = self.note(seen, asyncio.get_running_loop().time())
            if seen == self.taken:
                self.stall = None
                if not spread:
                    spread, seconds = True, random.uniform(0, seconds)
            if (self.taken, self.stall, self.waiting) != before:
                wake()
            settling = min(seconds, _SETTLE_SECONDS)
            mark = self._haste.count
            await asyncio.sleep(settling)
            await self._haste.wait(mark, seconds - settling)


class Lookout:
    """Watches the source of a version that `spec.digest` holds, only to say if it has changed."""

    def __init__(self) -> None:
        self.seen: str | None = None  # "" if the source gives no revision

    async def run(
        self, look: Look, interval: float, at_once: bool, wake: Callable[[], None]
    ) -> None:
        """It looks once if the interval is 0."""
        await asyncio.sleep(0 if at_once else random.uniform(0, interval or _SPREAD_SECONDS))
        while True:
            before = self.seen
            try:
                self.seen = await look()
            except Refusal as refusal:
                self.seen = before if refusal.retry else ""
            if self.seen != before:
                wake()
            if not interval:
                return
            await asyncio.sleep(interval)
