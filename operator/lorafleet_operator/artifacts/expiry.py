"""Which artifacts the store may delete: those that nothing has used for the grace period."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from lorafleet_adapters.storage.store import OWNERS

log = logging.getLogger(__name__)

_LEAST_SECONDS = 300  # by when an artifact that was just made is in use, if it ever will be


class Expiry:
    def __init__(self, grace_seconds: float, installation: Callable[[], Awaitable[str]]) -> None:
        self._grace = max(grace_seconds, _LEAST_SECONDS)
        self._installation = installation
        self._unused: dict[str, float] = {}  # since when, oldest first
        self._others: list[str] = []  # as last logged

    def note(self, digest: str, used: bool) -> None:
        if used:
            self.forget(digest)
        else:
            self._unused.setdefault(digest, asyncio.get_running_loop().time())

    def forget(self, digest: str) -> None:
        self._unused.pop(digest, None)

    def has_expired(self, digest: str) -> bool:
        return self._is_older(digest, self._grace)

    def expired(self) -> list[str]:
        return list(filter(self.has_expired, self._unused))

    def spare(self) -> list[str]:
        """Those that may go early to make room, oldest first."""
        return [digest for digest in self._unused if self._is_older(digest, _LEAST_SECONDS)]

    async def owns(self, sign: Callable[[str], Awaitable[Collection[str]]]) -> bool:
        """Whether no other installation has signed the store. What that one uses is unknown."""
        try:
            own = await self._installation()
        except Exception as error:  # the client raises its transport's errors as they are
            log.warning("The artifact store is not tidied: %s", type(error).__name__)
            return False
        others = sorted(set(await sign(own)) - {own})
        if others and others != self._others:
            log.warning(
                "Another installation uses the artifact store, so nothing is deleted from it. "
                "Once that one has gone, remove %r from the store.",
                f"{OWNERS}/{others[0]}",
            )
        self._others = others
        return not others

    def _is_older(self, digest: str, seconds: float) -> bool:
        since = self._unused.get(digest)
        return since is not None and asyncio.get_running_loop().time() - since >= seconds
