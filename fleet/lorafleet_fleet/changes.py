"""A counter that tasks wait on, so that they act on each change and never poll."""

import asyncio
import contextlib


class Changes:
    def __init__(self) -> None:
        self.count = 0
        self._event = asyncio.Event()

    def notify(self) -> None:
        self.count += 1
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seen: int, seconds: float | None = None) -> None:
        """Returns once the count is past `seen`, or the time is up."""
        if self.count == seen:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):  # `wait_for` can swallow a cancellation
                    await self._event.wait()
