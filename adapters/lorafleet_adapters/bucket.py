"""Artifacts by digest in an object store, under the names that a `Store` gives them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.cloud_faults import explained
from lorafleet_adapters.sources.clouds import Access, Client, Place
from lorafleet_adapters.sources.keys import Settings
from lorafleet_adapters.store import Store, digests_among, file_name

# A part must be sent within the idle timeout, so they are small and few at once.
_PART_BYTES = 5 << 20
_PARTS_AT_ONCE = 4


class Bucket:
    def __init__(self, url: str, defaults: Callable[[], Awaitable[Mapping[str, str]]]) -> None:
        """`defaults` gives the operator's Secret as it is now, so that a key can be rotated."""
        self._place = Place.parse(url)
        self._start = f"{self._place.prefix}/" if self._place.prefix else ""
        self._defaults = defaults

    async def digests(self) -> set[str]:
        async with self._client() as client:
            listing = await client.list_with_delimiter_async(self._place.prefix or None)
        return digests_among(e["path"].removeprefix(self._start) for e in listing["objects"])

    async def upload(self, digest: str, store: Store) -> None:
        key = self._key(digest)
        if not await asyncio.to_thread(store.holds, digest):  # else it could replace a good copy
            message = f"there is no intact copy of {digest} to upload to {self._place}."
            raise Refusal(Reason.LOAD_FAILED, message, retry=True)
        async with self._client() as client:
            await client.put_async(
                key, store.path(digest), chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )

    async def download(self, digest: str, store: Store) -> None:
        key = self._key(digest)
        async with self._client() as client:
            result = await client.get_async(key)
            with store.incoming() as path:
                with path.open("wb") as file:
                    async for chunk in result.stream(_PART_BYTES):
                        await asyncio.to_thread(file.write, chunk)
                await asyncio.to_thread(store.keep, path, digest)

    async def remove(self, digest: str) -> None:
        key = self._key(digest)
        async with self._client() as client:
            with contextlib.suppress(FileNotFoundError):
                await client.delete_async(key)

    def _key(self, digest: str) -> str:
        return self._start + file_name(digest)

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        access = Access(self._place, Settings(None, await self._defaults()))
        with explained(self._place, building=True):
            client, _ = await asyncio.to_thread(access.client, access.to_write)
        try:
            with explained(self._place):
                yield client
        except OSError as error:
            message = f"an artifact could not be copied to or from {self._place}: {error.strerror}."
            raise Refusal(Reason.LOAD_FAILED, message, retry=True) from None
