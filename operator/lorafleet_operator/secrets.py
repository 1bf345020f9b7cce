"""Sources' Secrets. Each is read when it is needed, so the operator's Role needs only `get`."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.cluster import Cluster
from lorafleet_fleet.resource import LoraAdapter, SourceSpec
from lorafleet_operator.jobs import Jobs

_FRESH_SECONDS = 1.0  # many objects that are applied at once share a read
_FOLLOW_SECONDS = 3.0


class Secrets:
    def __init__(self, cluster: Cluster, default: str | None) -> None:
        self._cluster = cluster
        self._default = default
        self._reads: dict[str, tuple[float, asyncio.Task[Mapping[str, str] | Refusal]]] = {}
        self._stamps: dict[str, int] = {}
        self._changes: Counter[str] = Counter()
        self._followers: Jobs[str, None] = Jobs(cluster.changes)

    async def defaults(self) -> Mapping[str, str]:
        return await self._read(self._default) if self._default else {}

    async def of(self, source: SourceSpec) -> Mapping[str, str] | None:
        return await self._read(source.secret_ref.name) if source.secret_ref else None

    def as_asked(self, source: SourceSpec, name: str) -> SourceSpec:
        """A status's source, with the password or signature that only its object's spec has."""
        specs = (a.spec for a in self._cluster.adapters.values() if a.wanted_name == name)
        asked = (one for spec in specs for one in (spec.source, spec.canary and spec.canary.source))
        return next((one for one in asked if one and one.shown() == source), source)

    def changes(self, source: SourceSpec) -> int:
        """Grows when a Secret that the source depends on is seen to have changed."""
        return sum(self._changes[name] for name in self._names(source))

    def follow(self, troubled: Iterable[LoraAdapter]) -> None:
        """Keeps reading the Secrets whose change may help these objects."""
        names: set[str] = set()
        for adapter in troubled:
            spec = adapter.spec
            for source in (spec.source, spec.canary and spec.canary.source, adapter.status.source):
                names.update(self._names(source) if source else ())
        self._followers.keep_only(names)
        for name in names:
            self._followers.ensure(name, functools.partial(self._follow, name))

    def _names(self, source: SourceSpec) -> list[str]:
        own = source.secret_ref.name if source.secret_ref else None
        return [name for name in (own, self._default) if name and not source.is_local]

    async def _follow(self, name: str) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            with contextlib.suppress(Refusal):
                await self._read(name)

    async def _read(self, name: str) -> Mapping[str, str]:
        begun, task = self._reads.get(name, (0.0, None))
        if task is None or (task.done() and time.monotonic() - begun > _FRESH_SECONDS):
            task = asyncio.create_task(self._ask(name))
            self._reads[name] = time.monotonic(), task
        outcome = await asyncio.shield(task)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.reason, outcome.message)
        return outcome

    async def _ask(self, name: str) -> Mapping[str, str] | Refusal:
        outcome: Mapping[str, str] | Refusal
        try:
            outcome = await self._cluster.read_secret(name)
        except Refusal as refusal:
            if refusal.retry:
                return refusal
            outcome = refusal
        stamp = hash(repr(outcome))
        if self._stamps.setdefault(name, stamp) != stamp:
            self._stamps[name] = stamp
            self._changes[name] += 1
            self._cluster.changes.notify()
        return outcome
