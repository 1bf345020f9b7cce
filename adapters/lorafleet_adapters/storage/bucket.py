"""Artifacts by digest in an object store, under the names that a `Store` gives them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path

from lorafleet_adapters.refusal import Reason, Refusal, disk_errors
from lorafleet_adapters.sources.buckets.clients import Access, BucketPath
from lorafleet_adapters.sources.buckets.errors import explained
from lorafleet_adapters.sources.buckets.providers import Client
from lorafleet_adapters.sources.credentials import Settings
from lorafleet_adapters.storage.store import (
    OWNERS,
    RECORDS,
    Store,
    digests_among,
    file_name,
    records_name,
)

# A part must be sent within the idle timeout, so they are small and few at once.
_PART_BYTES = 5 << 20
_PARTS_AT_ONCE = 4


class Bucket:
    """The artifact store's copy in S3, Google Cloud Storage or Azure."""

    def __init__(self, url: str, defaults: Callable[[], Awaitable[Mapping[str, str]]]) -> None:
        """`defaults` gives the operator's Secret as it is now, so that a key can be rotated."""
        self._place = BucketPath.parse(url)
        self._start = f"{self._place.prefix}/" if self._place.prefix else ""
        self._defaults = defaults
        self._not_copied = f"an artifact could not be copied to or from {self._place}"

    async def digests(self) -> tuple[set[str], set[str]]:
        """The digests that have an artifact, and those that have records."""
        async with self._client() as client:
            listing = await client.list_with_delimiter_async(self._place.prefix or None)
        files = (entry["path"].removeprefix(self._start) for entry in listing["objects"])
        folders = (path.removeprefix(self._start) for path in listing["common_prefixes"])
        return digests_among(files), digests_among(folders, RECORDS)

    async def names_in(self, folder: str) -> list[str]:
        """The names of the objects directly in one of the store's folders."""
        async with self._client() as client:
            listing = await client.list_with_delimiter_async(self._start + folder)
        return [entry["path"].rpartition("/")[2] for entry in listing["objects"]]

    async def sign(self, owner: str) -> list[str]:
        """Records that an installation uses this store, and returns all that do."""
        if owner not in (owners := await self.names_in(OWNERS)):
            await self.put(f"{OWNERS}/{owner}", b"")
        return [*{*owners, owner}]

    async def put(self, name: str, data: Path | bytes) -> None:
        """Writes one object."""
        async with self._client() as client:
            await client.put_async(
                self._start + name, data, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )

    async def get(self, name: str, path: Path) -> None:
        """Copies one object to a file."""
        async with self._client() as client:
            result = await client.get_async(self._start + name)
            with path.open("wb") as file:
                async for chunk in result.stream(_PART_BYTES):
                    await asyncio.to_thread(file.write, chunk)

    async def upload(self, digest: str, store: Store) -> None:
        """Copies an artifact from the local store, after checking its digest."""
        if not await asyncio.to_thread(store.holds, digest):  # else it could replace a good copy
            message = f"there is no intact copy of {digest} to upload to {self._place}."
            raise Refusal(Reason.LOAD_FAILED, message, retry=True)
        await self.put(file_name(digest), store.path(digest))

    async def download(self, digest: str, store: Store) -> None:
        """Copies an artifact into the local store, and checks its digest."""
        with disk_errors(self._not_copied), store.incoming() as path:
            await self.get(file_name(digest), path)
            await asyncio.to_thread(store.keep, path, digest)

    async def remove(self, digest: str) -> None:
        """Removes an artifact and its records."""
        folder = records_name(digest)
        names = [file_name(digest), *(f"{folder}/{name}" for name in await self.names_in(folder))]
        async with self._client() as client:
            for name in (*names, folder):  # some stores keep an empty folder
                with contextlib.suppress(FileNotFoundError):
                    await client.delete_async(self._start + name)

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        access = Access(self._place, Settings(None, await self._defaults()))
        with explained(self._place, building=True):
            client, _ = await asyncio.to_thread(access.client, access.to_write)
        with disk_errors(self._not_copied), explained(self._place):
            yield client
