"""Which artifacts the store may delete: those that nothing has used for the grace period."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from lorafleet_adapters.storage.store import OWNERS

log = logging.getLogger(__name__)

_MIN_GRACE_SECONDS = 300  # by when an artifact that was just made is in use, if it ever will be


class Retention:
    """The store's garbage collection policy. It times how long each digest has been unused."""

    def __init__(self, grace_seconds: float, installation: Callable[[], Awaitable[str]]) -> None:
        self._grace = max(grace_seconds, _MIN_GRACE_SECONDS)
        self._installation = installation
        self._unused: dict[str, float] = {}  # since when, oldest first
        self._others: list[str] = []  # as last logged

    def set_used(self, digest: str, used: bool) -> None:
        """Starts a digest's grace period, or ends it if the digest is in use."""
        if used:
            self.forget(digest)
        else:
            self._unused.setdefault(digest, asyncio.get_running_loop().time())

    def forget(self, digest: str) -> None:
        """Stops timing a digest."""
        self._unused.pop(digest, None)

    def has_expired(self, digest: str) -> bool:
        """Whether a digest has been unused for the whole grace period."""
        return self._is_older(digest, self._grace)

    def expired(self) -> list[str]:
        """The digests that may be deleted."""
        return list(filter(self.has_expired, self._unused))

    def evictable(self) -> list[str]:
        """The digests that may be deleted early to make room, oldest first."""
        return [digest for digest in self._unused if self._is_older(digest, _MIN_GRACE_SECONDS)]

    async def is_sole_owner(self, sign: Callable[[str], Awaitable[Collection[str]]]) -> bool:
        """Whether no other installation has signed the store. If one has, it may use any digest."""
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
