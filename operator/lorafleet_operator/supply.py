"""Keeps the operator's store: artifacts come from a source or back from the pods, and go unused."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline, Prepared
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.location import Source
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import RECONCILE_ANNOTATION, SourceSpec
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.version import Version

_COPIES_AT_ONCE = 4


class Supply:
    def __init__(
        self, pipeline: Pipeline, admin: AdminClient, root: Path | None, url: str, changes: Changes
    ) -> None:
        self.url = url  # where pods pull from the store
        self._pipeline = pipeline
        self._admin = admin
        self._root = root
        self._bases: dict[str, BaseDescription] = {}
        pipeline.store.remove_unfinished()
        self._known = pipeline.store.digests()
        self._copies: Jobs[str, None] = Jobs(changes)
        self._seats = asyncio.Semaphore(_COPIES_AT_ONCE)

    def keep_only(self, holders: Mapping[str, list[str]]) -> None:
        """Takes each digest that is in use, with the pods that hold it.

        One that the store lacks is copied at once, since its last holder may go at any time.
        """
        for digest in self._known - holders.keys():
            with contextlib.suppress(OSError):  # it only takes room
                self._pipeline.store.remove(digest)
        self._known = set(holders)
        for digest, peers in holders.items():
            if peers:
                self._copies.ensure(digest, functools.partial(self._copy, digest, peers))
        self._copies.keep_only(holders)

    def discard(self, digest: str) -> None:
        """The next pass deletes it, unless it is in use."""
        self._known.add(digest)

    def close(self) -> None:
        self._copies.keep_only(())

    async def prepare(self, spec: SourceSpec, pool: Pool, commit: str | None = None) -> Prepared:
        key = pool.base.description_hash
        if key not in self._bases:
            self._bases[key] = await self._admin.base(next(iter(pool.pods)).url)
        source = Source(spec.uri, commit or spec.revision, spec.subfolder, self._root)
        return await self._pipeline.prepare(source, self._bases[key])

    async def restock(self, version: Version, pool: Pool, peers: list[str]) -> None:
        """Makes sure that the store has the version's artifact, whole."""
        store = self._pipeline.store
        if await asyncio.to_thread(store.holds, version.digest):
            return
        try:
            await self._admin.pull(peers, version.digest, store)
        except Refusal as from_peers:
            try:
                await self._fetch_again(version, pool)
            except Refusal as from_source:  # a peer that has a copy may yet give it
                raise (from_peers if peers and from_peers.retry else from_source) from None

    async def _fetch_again(self, version: Version, pool: Pool) -> None:
        found = await self.prepare(version.source, pool, version.revision)
        if found.digest != version.digest:
            self.discard(found.digest)
            raise Refusal(
                Reason.DIGEST_MISMATCH,
                f"no copy of {version.digest} is left, and the source now gives another. To serve "
                f"that, unset any spec.digest and change the annotation {RECONCILE_ANNOTATION}.",
            )

    async def _copy(self, digest: str, peers: list[str]) -> None:
        async with self._seats:
            if not self._pipeline.store.path(digest).exists():
                await self._admin.pull(peers, digest, self._pipeline.store)
