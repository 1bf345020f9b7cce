"""Follows a source that moves, and takes a revision only once its upload looks complete."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources.fetching import may_be_unfinished
from lorafleet_fleet.changes import Changes

_SETTLE_SECONDS = 30.0  # that a new revision must stand, unless the interval is shorter
_UPLOAD_SECONDS = 3600.0  # that new small files wait for new weights


class Poll:
    def __init__(self, interval: float, start: str | None, stall: Refusal | None = None) -> None:
        """`stall` is from before this poll began, and may be about a revision after `start`."""
        self.stall = stall  # it stands until the source is seen to have the revision that is taken
        # The revision to serve. Until there is one, why the source gives none.
        self.taken: str | Refusal | None = start
        self._interval = interval
        self._seen: str | None = None
        self._seen_since = 0.0
        self._haste = Changes()

    def hurry(self) -> None:
        """A fetch has found that the source has moved on."""
        self._haste.notify()

    def note(self, seen: str | Refusal, now: float) -> float:
        """Takes what a look found, and returns the seconds until the next."""
        before, self._seen = self._seen, seen if isinstance(seen, str) else None
        if self._seen != before:
            self._seen_since = now
        soon = min(self._interval, _SETTLE_SECONDS)
        if isinstance(seen, Refusal):
            if not isinstance(self.taken, str):
                self.taken = seen
            return soon if seen.retry else self._interval
        unfinished = isinstance(self.taken, str) and may_be_unfinished(self.taken, seen)
        if seen == self.taken or (unfinished and now - self._seen_since < _UPLOAD_SECONDS):
            return self._interval
        # The first revision is what the person who applied the object asked for.
        first = self.taken is None or (isinstance(self.taken, Refusal) and self.taken.retry)
        if not first and seen != before:
            return soon
        self.taken = seen
        return self._interval

    async def run(
        self,
        look: Callable[[], Awaitable[str]],
        warn: Callable[[Refusal], None],
        wake: Callable[[], None],
    ) -> None:
        if self.taken:  # so that a restart does not ask every source at once
            await asyncio.sleep(random.uniform(0, min(self._interval, _SETTLE_SECONDS)))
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
            before = self.taken, self.stall
            seconds = self.note(seen, asyncio.get_running_loop().time())
            if seen == self.taken:
                self.stall = None
            if (self.taken, self.stall) != before:
                wake()
            settling = min(seconds, _SETTLE_SECONDS)
            mark = self._haste.count
            await asyncio.sleep(settling)
            await self._haste.wait(mark, seconds - settling)
