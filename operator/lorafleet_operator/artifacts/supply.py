"""Gets artifacts into the operator's store: from a source, or back from wherever a copy is."""

import asyncio
import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import READING, Pipeline, Prepared, Verdict, disk_faults
from lorafleet_adapters.refusal import Reason, Refusal, printable
from lorafleet_adapters.sources import fetching
from lorafleet_adapters.sources.location import Source, redacted
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.validation.stored import NeedsSource, Stored
from lorafleet_adapters.workers.pool import on_behalf_of
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import RECONCILE_ANNOTATION, LoraAdapter, PastVersion, SourceSpec
from lorafleet_fleet.tenants import Tenancy
from lorafleet_operator import metrics
from lorafleet_operator.artifacts.records import Record, is_of, record_name
from lorafleet_operator.artifacts.retention import Keeper
from lorafleet_operator.index import Claim
from lorafleet_operator.kube.secrets import Secrets
from lorafleet_operator.resolve.inputs import as_asked, base_hash
from lorafleet_operator.resolve.version import Version

# Of each kind, for each namespace, so that sources that hang delay no other namespace or update.
_CALLS_AT_ONCE = 64


@dataclass(frozen=True)
class Made:
    """An artifact that is in the store."""

    version: PastVersion
    checked_for: str  # as in `Version`
    other_base: str | None = None  # as in `Summary`
    read_anew: bool = False  # a re-check of an artifact that an earlier release had made


class FilesLost(Refusal):
    """Neither the store nor the source has the files of a version."""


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
            return await fetching.get_revision(await self._source(adapter, spec, None))

    async def prepare(
        self,
        adapter: LoraAdapter,
        spec: SourceSpec,
        pool: Pool,
        revision: str | None,
        accept: Callable[[Made], None],
    ) -> Made:
        """`accept` may refuse it. The artifact expires, unless it comes into use."""
        base = await self._base_of(pool)
        async with self._seats[adapter.namespace, "update" if adapter.status.digest else "new"]:
            with metrics.fetching(), self._scratch() as kept, on_behalf_of(adapter.namespace):
                source = await self._source(adapter, spec, revision)
                prepared = await self._pipeline.prepare(source, base, kept)
                await self.keeper.save(prepared.digest)
                accept(made := _made(prepared, spec, pool))
                await self._record(adapter, _record_of(made, prepared, base), kept)
        return made

    async def recheck(
        self,
        adapter: LoraAdapter,
        past: PastVersion,
        pool: Pool,
        peers: Callable[[str], list[str]],
    ) -> Made:
        """Makes the artifact of a version's own files for this pool, or raises `FilesLost`."""
        base = await self._base_of(pool)
        async with self._seats[adapter.namespace, "recheck"]:
            with self._scratch() as kept, on_behalf_of(adapter.namespace):
                name = record_name(adapter.namespace, past.source)
                await self.keeper.read_record(past.digest, name, kept)
                old = Record.read_from(kept)
                stored = old and await self._from_the_store(past, old, kept, base, peers)
                prepared = stored or await self._from_the_source(adapter, past, old, kept, base)
                made = _made(prepared, past.source, pool)
                if (record := _record_of(made, prepared, base)) != old or not stored:
                    await self.keeper.save(prepared.digest)
                    await self._record(adapter, record, kept)
        return replace(made, read_anew=not old or old.reading != READING)

    async def recall(
        self, adapter: LoraAdapter, digest: str, source: SourceSpec | None = None
    ) -> PastVersion | None:
        """A version that an object of this namespace has had, from this source or else any."""
        namespace = adapter.namespace
        with self._scratch() as kept:
            if source:
                names = [record_name(namespace, source)]
            else:
                names = [n for n in await self.keeper.record_names(digest) if is_of(n, namespace)]
            if names:
                await self.keeper.read_record(digest, min(names), kept)
            record = Record.read_from(kept)
        return record.version if record else None

    async def restock(self, claims: Sequence[Claim], pool: Pool, peers: list[str]) -> None:
        """Makes sure that the local folder has the artifact that these claim, whole."""
        fetch = functools.partial(self._fetch_for_any, claims, pool)
        await self._bring_back(claims[0].version.digest, peers, fetch)

    async def _bring_back(
        self, digest: str, peers: list[str], *last_resorts: Callable[[], Awaitable[None]]
    ) -> None:
        store = self._pipeline.store
        ways: list[Callable[[], Awaitable[None]]] = [
            *([functools.partial(self._admin.pull, peers, digest, store)] if peers else []),
            functools.partial(self.keeper.restore, digest),
            *last_resorts,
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

    async def _from_the_store(
        self,
        past: PastVersion,
        record: Record,
        kept: Path,
        base: BaseDescription,
        peers: Callable[[str], list[str]],
    ) -> Prepared | None:
        """None if the store has too little."""
        try:
            await self._bring_back(past.digest, peers(past.digest))
        except Refusal as refusal:
            if refusal.retry:
                raise
            return None
        stored = Stored(self._pipeline.store.path(past.digest), record.tied_head, record.vocab_size)
        try:
            prepared = await self._pipeline.recheck(stored, kept, past.revision or "", base)
        except NeedsSource:
            return None
        warnings = [*filter(None, [record.left_out]), *prepared.summary.warnings]
        summary = replace(prepared.summary, warnings=warnings, left_out=record.left_out)
        return replace(prepared, summary=summary)

    async def _from_the_source(
        self,
        adapter: LoraAdapter,
        past: PastVersion,
        old: Record | None,
        kept: Path,
        base: BaseDescription,
    ) -> Prepared:
        """At the recorded revision. Files that have only been touched give the same artifact."""
        cause = Refusal(
            Reason.DIGEST_MISMATCH, f"{redacted(past.source.uri)} now gives other files."
        )
        try:
            with metrics.fetching():
                source = await self._source(adapter, as_asked(adapter, past.source), past.revision)
                prepared = await self._pipeline.prepare(source, base, kept)
        except Verdict as verdict:
            if verdict.revision == past.revision or verdict.retry:
                raise
        except Refusal as refusal:
            cause = refusal
        else:
            if prepared.revision == past.revision or prepared.digest == past.digest:
                if not old and prepared.digest != past.digest:
                    await self._record(adapter, Record(version=past), kept)
                return prepared
            await self.keeper.save(prepared.digest)  # so that it expires
        if not old:  # so that `recall` finds it
            kept.unlink(missing_ok=True)
            await self._record(adapter, Record(version=past), kept)
        raise FilesLost(
            cause.reason,
            f"{past.digest[:19]} cannot be checked against {base.name}, since the store lacks the "
            f"files that this takes, and {cause.message} To serve what the source has now, unset "
            f"any spec.digest and change the annotation {RECONCILE_ANNOTATION}.",
            cause.retry,
        )

    async def _record(self, adapter: LoraAdapter, record: Record, kept: Path) -> None:
        record.write_to(kept)
        name = record_name(adapter.namespace, record.version.source)
        await self.keeper.write_record(record.version.digest, name, kept)

    async def _base_of(self, pool: Pool) -> BaseDescription:
        key = base_hash(pool)
        if key not in self._bases:
            url = next(iter(pool.pods)).url
            self._bases[key] = await self._admin.get(url, "/base", BaseDescription)
        return self._bases[key]

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        with disk_faults(), self._pipeline.store.incoming() as path:
            yield path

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
        def accept(made: Made) -> None:
            if made.version.digest != version.digest:
                raise Refusal(
                    Reason.DIGEST_MISMATCH,
                    f"no copy of {version.digest} is left, and the source now gives another. To "
                    "serve that, unset any spec.digest and change the annotation "
                    f"{RECONCILE_ANNOTATION}.",
                )

        source = as_asked(adapter, version.source)
        await self.prepare(adapter, source, pool, version.revision, accept)


def _made(prepared: Prepared, source: SourceSpec, pool: Pool) -> Made:
    summary = prepared.summary
    version = PastVersion(
        digest=prepared.digest,
        base_fingerprint=pool.base.fingerprint,
        source=source.redacted(),
        revision=str(prepared.revision),
        rank=summary.rank,
        size_bytes=prepared.size_bytes,
        warnings=summary.warnings,
    )
    return Made(version, base_hash(pool), summary.other_base and printable(summary.other_base))


def _record_of(made: Made, prepared: Prepared, base: BaseDescription) -> Record:
    return Record(
        version=made.version.model_copy(update={"warnings": []}),
        reading=READING,
        tied_head=base.tied_head,
        vocab_size=base.vocab_size,
        left_out=prepared.summary.left_out,
    )
