"""Gets artifacts into the operator's store: from a source, or back from wherever a copy is."""

import asyncio
import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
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
from lorafleet_fleet.resource import RECONCILE_ANNOTATION, LoraAdapter, SourceSpec
from lorafleet_fleet.tenants import Tenancy
from lorafleet_operator import metrics
from lorafleet_operator.keeping import Keeper
from lorafleet_operator.register import Claim
from lorafleet_operator.secrets import Secrets
from lorafleet_operator.version import Version

# Of each kind, for each namespace, so that sources that hang delay no other namespace or update.
_CALLS_AT_ONCE = 64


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
        tenancy: Tenancy,
    ) -> None:
        self.url = url  # where pods pull from the store
        self.keeper = keeper
        self.secrets = secrets
        self.tenancy = tenancy
        self._pipeline = pipeline
        self._admin = admin
        self._root = root
        self._guard = guard
        self._bases: dict[str, BaseDescription] = {}
        self._restocks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._seats: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CALLS_AT_ONCE)
        )

    def close(self) -> None:
        self.keeper.close()
        self.secrets.close()

    async def look(self, adapter: LoraAdapter, spec: SourceSpec) -> str:
        async with self._seats[adapter.namespace, "look"]:
            return await fetching.look(await self._source(adapter, spec, None))

    async def prepare(
        self, adapter: LoraAdapter, spec: SourceSpec, pool: Pool, revision: str | None
    ) -> Prepared:
        """The artifact is soon deleted, unless it is then in use."""
        key = pool.base.description_hash
        if key not in self._bases:
            url = next(iter(pool.pods)).url
            self._bases[key] = await self._admin.get(url, "/base", BaseDescription)
        async with self._seats[adapter.namespace, "update" if adapter.status.digest else "new"]:
            with metrics.fetching():
                source = await self._source(adapter, spec, revision)
                prepared = await self._pipeline.prepare(source, self._bases[key])
                await self.keeper.save(prepared.digest)
        return prepared

    async def restock(self, claims: Sequence[Claim], pool: Pool, peers: list[str]) -> None:
        """Makes sure that the local folder has the artifact that these claim, whole."""
        store, digest = self._pipeline.store, claims[0].version.digest
        ways = [
            *([functools.partial(self._admin.pull, peers, digest, store)] if peers else []),
            functools.partial(self.keeper.restore, digest),
            functools.partial(self._fetch_for_any, claims, pool),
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

    async def _source(self, adapter: LoraAdapter, spec: SourceSpec, pinned: str | None) -> Source:
        tenant = self.tenancy.of(adapter.namespace)
        root = self._root if tenant.volumes else None
        source = Source(spec.uri, spec.revision, spec.subfolder, root, pinned=pinned)
        if spec.is_local:
            return source
        return replace(
            source,
            secret=await self.secrets.of(adapter, spec),
            defaults=await self.secrets.defaults(),  # without `ambient`, only its addresses
            ambient=tenant.operator_identity,
            guard=self._guard,
        )

    async def _fetch_for_any(self, claims: Sequence[Claim], pool: Pool) -> None:
        """Namespaces that have the same artifact share its copies, but not their sources' names."""
        by_namespace = {claim.adapter.namespace: claim for claim in reversed(claims)}
        for claim in by_namespace.values():
            try:
                return await self._fetch_again(claim.adapter, claim.version, pool)
            except Refusal as refusal:
                if len(by_namespace) == 1:
                    raise
                failure = refusal
        message = f"no copy of {claim.version.digest} is left, and no source gives it again."
        raise Refusal(failure.reason, message, failure.retry)

    async def _fetch_again(self, adapter: LoraAdapter, version: Version, pool: Pool) -> None:
        found = await self.prepare(
            adapter, as_asked(adapter, version.source), pool, version.revision
        )
        if found.digest != version.digest:
            raise Refusal(
                Reason.DIGEST_MISMATCH,
                f"no copy of {version.digest} is left, and the source now gives another. To serve "
                f"that, unset any spec.digest and change the annotation {RECONCILE_ANNOTATION}.",
            )


def as_asked(adapter: LoraAdapter, source: SourceSpec) -> SourceSpec:
    """A status's source, with the password or signature that only the spec has."""
    asked = (adapter.spec.source, adapter.spec.canary and adapter.spec.canary.source)
    return next((one for one in asked if one and one.shown() == source), source)
