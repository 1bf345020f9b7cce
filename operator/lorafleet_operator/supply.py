"""Gets artifacts into the operator's store: from a source, or back from wherever a copy is."""

import asyncio
import functools
import weakref
from dataclasses import replace
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline, Prepared
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import fetching
from lorafleet_adapters.sources.guard import Guard
from lorafleet_adapters.sources.location import Source
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import RECONCILE_ANNOTATION, SourceSpec
from lorafleet_operator import metrics
from lorafleet_operator.keeping import Keeper
from lorafleet_operator.secrets import Secrets
from lorafleet_operator.version import Version


class Supply:
    def __init__(
        self,
        pipeline: Pipeline,
        keeper: Keeper,
        secrets: Secrets,
        admin: AdminClient,
        root: Path | None,
        url: str,
        guard: Guard | None,
    ) -> None:
        self.url = url  # where pods pull from the store
        self.keeper = keeper
        self.secrets = secrets
        self._pipeline = pipeline
        self._admin = admin
        self._root = root
        self._guard = guard
        self._bases: dict[str, BaseDescription] = {}
        self._restocks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def close(self) -> None:
        self.keeper.close()
        self.secrets.follow(())

    async def look(self, spec: SourceSpec) -> str:
        return await fetching.look(await self._source(spec, None))

    async def prepare(self, spec: SourceSpec, pool: Pool, revision: str | None) -> Prepared:
        """The next pass deletes the artifact, unless it is then in use."""
        key = pool.base.description_hash
        if key not in self._bases:
            url = next(iter(pool.pods)).url
            self._bases[key] = await self._admin.get(url, "/base", BaseDescription)
        with metrics.fetching():
            source = await self._source(spec, revision)
            prepared = await self._pipeline.prepare(source, self._bases[key])
            await self.keeper.save(prepared.digest)
        return prepared

    async def restock(self, version: Version, pool: Pool, peers: list[str]) -> None:
        """Makes sure that the local folder has the version's artifact, whole."""
        store, digest = self._pipeline.store, version.digest
        ways = [
            *([functools.partial(self._admin.pull, peers, digest, store)] if peers else []),
            functools.partial(self.keeper.restore, digest),
            functools.partial(self._fetch_again, version, pool),
        ]
        async with self._restocks.setdefault(digest, asyncio.Lock()):  # once for all its replicas
            if await asyncio.to_thread(store.holds, digest):
                return None
            faults = []
            for way in ways:
                try:
                    return await way()
                except Refusal as refusal:
                    faults.append(refusal)
        # A peer or a bucket that has a copy may yet give it.
        raise next((fault for fault in faults if fault.retry), faults[-1])

    async def _source(self, spec: SourceSpec, pinned: str | None) -> Source:
        source = Source(spec.uri, spec.revision, spec.subfolder, self._root, pinned=pinned)
        if spec.is_local:
            return source
        secret, defaults = await self.secrets.of(spec), await self.secrets.defaults()
        return replace(source, secret=secret, defaults=defaults, guard=self._guard)

    async def _fetch_again(self, version: Version, pool: Pool) -> None:
        source = self.secrets.as_asked(version.source, version.served_name)
        found = await self.prepare(source, pool, version.revision)
        if found.digest != version.digest:
            raise Refusal(
                Reason.DIGEST_MISMATCH,
                f"no copy of {version.digest} is left, and the source now gives another. To serve "
                f"that, unset any spec.digest and change the annotation {RECONCILE_ANNOTATION}.",
            )
