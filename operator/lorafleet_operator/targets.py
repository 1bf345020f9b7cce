"""The versions that each object's spec asks for: fetched if they are not known, then checked."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.location import shown
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter, PastVersion, SourceSpec
from lorafleet_operator import checks
from lorafleet_operator.canaries import withdrawal
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.polling import Poll
from lorafleet_operator.publisher import Publisher
from lorafleet_operator.status import standing_refusal
from lorafleet_operator.supply import Supply
from lorafleet_operator.version import (
    Target,
    Version,
    input_hash,
    is_settled,
    objection,
    served_versions,
    suspension,
)

_Key = tuple[object, ...]  # a UID, and whatever starts the work afresh when it changes


@dataclass(frozen=True)
class _Wish:
    """What `spec.source` or `spec.canary` asks for."""

    adapter: LoraAdapter
    pool: Pool
    source: SourceSpec
    inputs: str
    digest: str | None = None
    is_canary: bool = False

    def version(self, past: PastVersion | Version) -> Version:
        return Version(
            **{field: getattr(past, field) for field in PastVersion.model_fields},
            served_name=self.adapter.wanted_name,
            pool=self.adapter.spec.pool,
            input_hash=self.inputs,
        )


class Targets:
    def __init__(
        self, admin: AdminClient, supply: Supply, publisher: Publisher, changes: Changes
    ) -> None:
        self.unchecked: dict[tuple[str, str], Refusal | None] = {}  # as in `World`
        self._admin = admin
        self._supply = supply
        self._publisher = publisher
        self._changes = changes
        self._fetches: Jobs[_Key, Version] = Jobs(changes)
        self._checks: Jobs[_Key, bool] = Jobs(changes)
        self._polling: Jobs[_Key, None] = Jobs(changes)
        self._polls: dict[_Key, Poll] = {}
        self._keys: set[_Key] = set()  # of the work that this pass has asked for

    def resolve(
        self,
        adapters: Mapping[str, LoraAdapter],
        pools: Mapping[str, Pool],
        owners: Mapping[str, LoraAdapter],
    ) -> tuple[dict[str, Target], dict[str, Target]]:
        """Those of `spec.source` and of `spec.canary`, by UID. Other work is forgotten."""
        targets: dict[str, Target] = {}
        canaries: dict[str, Target] = {}
        self.unchecked, self._keys = {}, set()
        for uid, adapter in adapters.items():
            if refusal := suspension(adapter, pools) or objection(adapter, pools, owners):
                targets[uid] = refusal
                continue
            spec, pool = adapter.spec, pools[adapter.spec.pool]
            wish = _Wish(adapter, pool, spec.source, input_hash(adapter, pool), spec.digest)
            targets[uid] = self._checked(wish, self._version(wish, served_versions(adapter)))
            if spec.canary:
                source, known = spec.canary.source, Version.canary_of(adapter.status)
                inputs = input_hash(adapter, pool, source)
                wish = _Wish(adapter, pool, source, inputs, is_canary=True)
                canary = self._version(wish, [known] if known else [])
                ended = withdrawal(adapter.status.canary, canary)
                canaries[uid] = ended or self._checked(wish, canary)
        self._keep_only(self._keys)
        return targets, canaries

    def close(self) -> None:
        self._keep_only(set())

    def _keep_only(self, keys: set[_Key]) -> None:
        for jobs in (self._fetches, self._checks, self._polling):
            jobs.keep_only(keys)
        self._polls = {key: poll for key, poll in self._polls.items() if key in keys}

    def _version(self, wish: _Wish, known: list[Version]) -> Target:
        adapter = wish.adapter
        current = next((wish.version(v) for v in known if v.input_hash == wish.inputs), None)
        exact = (wish.digest, wish.pool.base.fingerprint)
        for past in (*adapter.status.history, adapter.status.canary):
            if past and not current and (past.digest, past.base_fingerprint) == exact:
                current = wish.version(past)
        key: _Key = (adapter.uid, wish.inputs, self._supply.secrets.changes(wish.source))
        poll, revision = None, None
        # A promotion serves the canary as it was tried, before it looks any further.
        promoting = current and known[0].input_hash != wish.inputs
        if wish.source.poll_interval and not (wish.digest or adapter.spec.suspend or promoting):
            # A new base is no reason to take whatever the source holds just then.
            asked_again = adapter.reconcile_request != (adapter.status.observed_reconcile or "")
            same = known[0] if known and known[0].source == wish.source else None
            start = current or (None if asked_again else same)
            poll = self._poll(key, wish, start.revision if start else None)
            if not isinstance(poll.taken, str):
                return current or poll.taken
            if current and poll.stall:
                return poll.stall
            revision = poll.taken
        if current and revision in (None, current.revision):
            return current
        self._keys.add(key := (*key, adapter.generation, revision))
        return self._fetches.ensure(key, functools.partial(self._fetch, wish, revision, poll))

    def _poll(self, key: _Key, wish: _Wish, start: str | None) -> Poll:
        def warn(refusal: Refusal) -> None:
            message = f"new versions cannot be looked for: {refusal.message}"
            self._publisher.warn(wish.adapter, refusal.reason, message)

        if (poll := self._polls.get(key)) is None:
            stall = standing_refusal(wish.adapter, wish.is_canary)
            poll = self._polls[key] = Poll(wish.source.poll_seconds, start, stall)
        self._keys.add(key)
        look = functools.partial(self._supply.look, wish.source)
        self._polling.ensure(key, functools.partial(poll.run, look, warn, self._changes))
        return poll

    def _checked(self, wish: _Wish, version: Target) -> Target:
        adapter = wish.adapter
        if not isinstance(version, Version) or not adapter.spec.checks:
            return version
        self._keys.add(key := (adapter.uid, adapter.generation, version))
        if is_settled(adapter, version):
            return version
        outcome = job.outcome if (job := self._checks.all.get(key)) else None
        if holders := wish.pool.holders(version.digest):
            pod = holders[(job.failures if job else 0) % len(holders)]
            arguments = (self._admin, pod.url, version.digest, adapter.spec.checks)
            outcome = self._checks.ensure(key, functools.partial(checks.run, *arguments))
        if isinstance(outcome, Refusal) and not outcome.retry:
            return outcome
        if not isinstance(outcome, bool):
            self.unchecked[adapter.uid, version.digest] = outcome
        return version

    async def _fetch(self, wish: _Wish, revision: str | None, poll: Poll | None) -> Version:
        prepared = await self._supply.prepare(wish.source, wish.pool, revision)
        if poll and prepared.revision != revision:
            poll.hurry()
            message = f"{shown(wish.source.uri)} has changed again, and is left to settle."
            raise Refusal(Reason.SOURCE_UNAVAILABLE, message)
        if wish.digest not in (None, prepared.digest):
            raise Refusal(
                Reason.DIGEST_MISMATCH,
                f"the source gives {prepared.digest}. spec.digest must be that, or one that "
                "status.history or status.canary has for this pool's base.",
            )
        for warning in prepared.summary.warnings:
            self._publisher.warn(wish.adapter, "AdapterWarning", warning)
        fetched = PastVersion(
            digest=prepared.digest,
            base_fingerprint=wish.pool.base.fingerprint,
            source=wish.source.shown(),
            revision=prepared.revision,
            rank=prepared.summary.rank,
            size_bytes=prepared.size_bytes,
        )
        return wish.version(fetched)
