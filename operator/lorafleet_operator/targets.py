"""The version that each object's spec asks for: fetched if it is not known, and then checked."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_operator import checks
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.publisher import Publisher
from lorafleet_operator.status import Target, is_settled
from lorafleet_operator.supply import Supply
from lorafleet_operator.version import Version, input_hash, name_owners, objection, suspension

_Key = tuple[str, int, str]  # UID, generation, input hash


class Targets:
    def __init__(
        self, admin: AdminClient, supply: Supply, publisher: Publisher, changes: Changes
    ) -> None:
        self.unchecked: dict[str, Refusal | None] = {}  # as in `World`
        self._admin = admin
        self._supply = supply
        self._publisher = publisher
        self._fetches: Jobs[_Key, Version] = Jobs(changes)
        self._checks: Jobs[_Key, bool] = Jobs(changes)

    def resolve(
        self, adapters: Mapping[str, LoraAdapter], pools: Mapping[str, Pool]
    ) -> dict[str, Target]:
        """Starts the work that is missing, and forgets what no spec asks for any more."""
        owners, keys = name_owners(adapters.values()), set()
        targets: dict[str, Target] = {}
        self.unchecked = {}
        for uid, adapter in adapters.items():
            if refusal := suspension(adapter, pools) or objection(adapter, pools, owners):
                targets[uid] = refusal
            else:
                pool = pools[adapter.spec.pool]
                keys.add(key := (uid, adapter.generation, input_hash(adapter, pool)))
                target = self._version(adapter, pool, key)
                if isinstance(target, Version) and adapter.spec.checks:
                    target = self._checked(adapter, target, pool, key)
                targets[uid] = target
        self._fetches.keep_only(keys)
        self._checks.keep_only(keys)
        return targets

    def close(self) -> None:
        self._fetches.keep_only(())
        self._checks.keep_only(())

    def _version(self, adapter: LoraAdapter, pool: Pool, key: _Key) -> Target:
        serving, inputs = Version.of(adapter.status), key[2]
        here: dict[str, Any] = {"served_name": adapter.wanted_name, "pool": adapter.spec.pool}
        if serving and serving.input_hash == inputs:
            return replace(serving, **here)
        for past in adapter.status.history:
            if (past.digest, past.base_fingerprint) == (adapter.spec.digest, pool.base.fingerprint):
                return Version(**dict(past), **here, input_hash=inputs)
        return self._fetches.ensure(key, functools.partial(self._fetch, adapter, pool, inputs))

    def _checked(self, adapter: LoraAdapter, version: Version, pool: Pool, key: _Key) -> Target:
        if is_settled(adapter, version):
            return version
        outcome = job.outcome if (job := self._checks.all.get(key)) else None
        if holders := pool.holders(version.digest):
            pod = holders[(job.failures if job else 0) % len(holders)]
            arguments = (self._admin, pod.url, version.digest, adapter.spec.checks)
            outcome = self._checks.ensure(key, functools.partial(checks.run, *arguments))
        if isinstance(outcome, Refusal) and not outcome.retry:
            return outcome
        if not isinstance(outcome, bool):
            self.unchecked[adapter.uid] = outcome
        return version

    async def _fetch(self, adapter: LoraAdapter, pool: Pool, inputs: str) -> Version:
        prepared = await self._supply.prepare(adapter.spec.source, pool)
        if adapter.spec.digest not in (None, prepared.digest):
            self._supply.discard(prepared.digest)
            raise Refusal(
                Reason.DIGEST_MISMATCH,
                f"the source gives {prepared.digest}. spec.digest must be that, or one that "
                "status.history has for this pool's base.",
            )
        for warning in prepared.summary.warnings:
            await self._publisher.warn(adapter, "AdapterWarning", warning)
        return Version(
            digest=prepared.digest,
            served_name=adapter.wanted_name,
            pool=adapter.spec.pool,
            base_fingerprint=pool.base.fingerprint,
            input_hash=inputs,
            revision=prepared.revision,
            rank=prepared.summary.rank,
            size_bytes=prepared.size_bytes,
            source=adapter.spec.source,
        )
