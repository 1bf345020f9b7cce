"""Gets artifacts into the operator's store: from a source, or back from the pods."""

import asyncio
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline, Prepared
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.location import Source
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import RECONCILE_ANNOTATION, LoraAdapter, SourceSpec
from lorafleet_operator.version import Version


class Supply:
    def __init__(self, pipeline: Pipeline, admin: AdminClient, root: Path | None, url: str) -> None:
        self.url = url  # where pods pull from the store
        self._pipeline = pipeline
        self._admin = admin
        self._root = root
        self._bases: dict[str, BaseDescription] = {}

    async def prepare(self, spec: SourceSpec, pool: Pool, commit: str | None = None) -> Prepared:
        key = pool.base.description_hash
        if key not in self._bases:
            self._bases[key] = await self._admin.base(next(iter(pool.pods)).url)
        source = Source(spec.uri, commit or spec.revision, spec.subfolder, self._root)
        return await self._pipeline.prepare(source, self._bases[key])

    async def restock(
        self, adapter: LoraAdapter, version: Version, pool: Pool, peers: list[str]
    ) -> None:
        """Makes sure that the store has the version's artifact, whole."""
        store = self._pipeline.store
        if await asyncio.to_thread(store.holds, version.digest):
            return
        try:
            await self._admin.pull(peers, version.digest, store)
        except Refusal:
            source = adapter.spec.source
            commit = version.revision if source.uri.startswith("hf://") else None
            found = await self.prepare(source, pool, commit)
            if found.digest != version.digest:
                raise Refusal(
                    Reason.DIGEST_MISMATCH,
                    f"no copy of {version.digest} is left, and the source now gives another. "
                    f"To serve that, change the annotation {RECONCILE_ANNOTATION}.",
                ) from None
