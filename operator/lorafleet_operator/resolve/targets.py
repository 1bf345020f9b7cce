"""The versions that each object's spec asks for, and what status should say of them."""

import functools
from collections.abc import Mapping, Sequence

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_operator.artifacts.supply import Supply
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.placement import checks
from lorafleet_operator.resolve.canaries import withdrawal
from lorafleet_operator.resolve.quotas import Quotas
from lorafleet_operator.resolve.resolver import Resolver, Wish
from lorafleet_operator.resolve.version import (
    Aims,
    Target,
    Version,
    is_settled,
    objection,
    suspension,
    trespass,
)
from lorafleet_operator.work_queue import Agenda


class Targets:
    def __init__(
        self, admin: AdminClient, supply: Supply, resolver: Resolver, quotas: Quotas, agenda: Agenda
    ) -> None:
        self.unchecked: dict[tuple[str, str], Refusal | None] = {}  # as in `World`
        self._admin = admin
        self._supply = supply
        self._resolver = resolver
        self._quotas = quotas
        self._checks: Jobs[tuple[int, Version], bool] = Jobs(agenda.wake, agenda.pace)
        self._doubted: dict[str, list[str]] = {}  # by UID, its digests in `unchecked`
        self._keys: set[tuple[int, Version]] = set()  # of the checks of the object in hand

    def resolve(
        self, adapter: LoraAdapter, pools: Mapping[str, Pool], owners: Mapping[str, LoraAdapter]
    ) -> Aims:
        """The object's other work is forgotten."""
        self._keys = set()
        self._forget_verdicts(adapter.uid)
        refusal = (
            suspension(adapter)
            or trespass(adapter, self._supply.tenancy)
            or self._quotas.admit(adapter)
            or objection(adapter, pools, owners)
        )
        with self._resolver.working_on(adapter.uid) as notices:
            targets: Sequence[Target] = (
                [refusal] if refusal else self._resolve(adapter, pools[adapter.spec.pool])
            )
            fallback = self._fallback(adapter, Version.of(adapter.status), pools)
            tried = Version.canary_of(adapter.status) if adapter.trial else None
            canary_fallback = self._fallback(adapter, tried, pools)
        self._quotas.settle(adapter, targets)
        self._checks.keep_only(adapter.uid, self._keys)
        canary = targets[1] if targets[1:] else None
        return Aims(targets[0], canary, fallback, notices, canary_fallback)

    def forget(self, uid: str) -> None:
        self._forget_verdicts(uid)
        self._checks.keep_only(uid)
        self._resolver.forget(uid)

    def close(self) -> None:
        self._checks.close()
        self._resolver.close()

    def _resolve(self, adapter: LoraAdapter, pool: Pool) -> Sequence[Target]:
        spec = adapter.spec
        targets = [self._resolver.version(Wish(adapter, pool, spec.source, spec.digest))]
        if spec.canary:
            canary = self._resolver.version(Wish(adapter, pool, spec.canary.source, is_canary=True))
            targets.append(withdrawal(adapter.status.canary, canary) or canary)
        return [self._checked(adapter, pool, t) for t in self._quotas.fit(adapter, targets)]

    def _fallback(
        self, adapter: LoraAdapter, served: Version | None, pools: Mapping[str, Pool]
    ) -> Version | None:
        """The last good version follows a change of its base, whatever holds up its successor."""
        if served is None or (pool := pools.get(served.pool)) is None:
            return None
        renewed = self._resolver.rechecked(adapter, served, pool)
        if renewed == served:
            return None
        checked = self._checked(adapter, pool, renewed)
        return checked if isinstance(checked, Version) else None

    def _forget_verdicts(self, uid: str) -> None:
        for digest in self._doubted.pop(uid, ()):
            self.unchecked.pop((uid, digest), None)

    def _checked(self, adapter: LoraAdapter, pool: Pool, version: Target) -> Target:
        if not isinstance(version, Version) or not adapter.spec.checks:
            return version
        self._keys.add(key := (adapter.generation, version))
        if is_settled(adapter, version):
            return version
        outcome = job.outcome if (job := self._checks.of(adapter.uid).get(key)) else None
        if holders := pool.holders(version.digest):
            pod = holders[(job.failures if job else 0) % len(holders)]
            arguments = (self._admin, pod.url, version.digest, adapter.spec.checks)
            outcome = self._checks.ensure(
                adapter.uid, key, functools.partial(checks.run, *arguments)
            )
        if isinstance(outcome, Refusal) and not outcome.retry:
            return outcome
        if not isinstance(outcome, bool):
            self.unchecked[adapter.uid, version.digest] = outcome
            self._doubted.setdefault(adapter.uid, []).append(version.digest)
        return version
