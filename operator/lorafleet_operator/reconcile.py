"""The loop: on a change, compare what is wanted with what pods hold, and start what is missing.

A pass never waits, and costs what has changed, not what there is. Slow work runs as jobs, and the
end of each is one more change.
"""

import asyncio
from collections.abc import Collection, Iterable

from lorafleet_fleet import pools
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import Inventory, Names, Route
from lorafleet_fleet.admin.watcher import ReportWatcher
from lorafleet_fleet.cluster.index import Index
from lorafleet_fleet.cluster.state import Cluster, PodInfo
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter, timestamp
from lorafleet_operator import metrics
from lorafleet_operator.artifacts.supply import Supply
from lorafleet_operator.index import Register
from lorafleet_operator.placement.mover import Mover
from lorafleet_operator.placement.sharing import Sharing
from lorafleet_operator.resolve.inputs import migrated
from lorafleet_operator.resolve.quotas import Quotas
from lorafleet_operator.resolve.resolver import Resolver
from lorafleet_operator.resolve.targets import Targets
from lorafleet_operator.resolve.version import Aims
from lorafleet_operator.status.conditions import next_status
from lorafleet_operator.status.pool_records import Recorder
from lorafleet_operator.status.publisher import Publisher
from lorafleet_operator.work_queue import Agenda, Batch
from lorafleet_operator.world import World

_GATHER_SECONDS = (0.005, 0.025)  # between passes, so that changes share one: if idle, if busy
_POLL_PAUSE_SECONDS = 0.5  # the replies to our own calls bring most changes first
_BACKLOG_SECONDS = 0.25  # between looks for room, which a job also makes by growing old


class Reconciler:
    def __init__(
        self, cluster: Cluster, admin: AdminClient, supply: Supply, agenda: Agenda
    ) -> None:
        self._cluster = cluster
        self._supply = supply
        self._agenda = agenda
        self._pods = ReportWatcher(
            admin, "/inventory", Inventory, cluster.changes, self._pins_changed, _POLL_PAUSE_SECONDS
        )
        self._routers = ReportWatcher(admin, "/names", Names, cluster.changes, self._names_changed)
        self._register = Register()
        self._quotas = Quotas(cluster.tenancy, agenda)
        self._publisher = Publisher(cluster, agenda)
        self._recorder = Recorder(cluster)
        self._sharing = Sharing(self._register, agenda)
        self._mover = Mover(admin, self._pods, supply, self._register, agenda)
        resolver = Resolver(supply, self._publisher, agenda, self._mover.peers)
        self._targets = Targets(admin, supply, resolver, self._quotas, agenda)
        self._pools: dict[str, Pool] = {}
        self._views: dict[PodInfo, Names | None] = {}  # each router's
        self._routed: Index[Route] = Index()  # by name, wherever any router leads it
        self._spared: dict[str, None] = {}
        self._turnover: tuple[int, int] | None = None
        self._read = -1  # the count of changes at which the objects were last read

    async def run(self) -> None:
        cluster, informed, seen = self._cluster, False, -1
        try:
            while True:
                if cluster.pods.since(seen) != []:
                    self._pods.follow(m for m in cluster.pods.values() if m.pool is not None)
                    self._routers.follow(m for m in cluster.pods.values() if m.pool is None)
                seen = cluster.changes.count
                # Until then, a missing object or pod may only be one that has not been seen yet.
                informed = informed or (
                    cluster.synced and self._pods.has_polled_all and self._routers.has_polled_all
                )
                if informed:
                    with metrics.passes.time():
                        self._reconcile()
                await asyncio.sleep(_GATHER_SECONDS[self._agenda.pace.is_busy])
                if not (informed and self._agenda.has_backlog):
                    await cluster.changes.wait(seen)
                elif not self._agenda.pace.room():
                    await cluster.changes.wait(seen, _BACKLOG_SECONDS)
        finally:
            self._pods.follow(())
            self._routers.follow(())
            for part in (self._targets, self._supply, self._mover, self._publisher, self._recorder):
                part.close()

    def _reconcile(self) -> None:
        adapters, register, batch = self._cluster.adapters, self._register, self._gather()
        resolved: list[tuple[LoraAdapter, Aims]] = []
        for uid in filter(adapters.__contains__, batch.uids):
            adapter = migrated(adapters[uid])
            aims = self._targets.resolve(adapter, self._pools, register.owners)
            resolved.append((adapter, aims))
            self._supply.secrets.follow(uid, adapter)
            targets = (aims.target, aims.canary, aims.fallback, aims.canary_fallback)
            self._consider(register.aim(uid, targets), batch)
        self._spare_the_unseen(batch)
        for digest in batch.digests:
            peers = self._mover.peers(digest) if register.users(digest) else None
            self._supply.keeper.note(digest, peers)
        routed = self._routed if all(self._views.values()) else None
        self._mover.converge(self._sharing.due(batch.digests), self._pools, routed)
        world, now = self._world(), timestamp()
        for digest in batch.digests:
            for uid in self._sharing.concerned(digest, world):
                if uid not in batch.uids:
                    self._agenda.wake(uid)
        for adapter, aims in resolved:
            self._publisher.publish(adapters[adapter.uid], next_status(adapter, aims, world, now))

    def _world(self) -> World:
        return World(
            self._pools,
            self._views,
            self._mover.troubles,
            self._mover.overdue,
            self._targets.unchecked,
            self._register.routed_since,
        )

    def _gather(self) -> Batch:
        """What this pass looks at. The register is made complete first, so absence counts."""
        adapters, register, agenda = self._cluster.adapters, self._register, self._agenda
        batch, starting = agenda.take_due(), self._read < 0
        woken, changed = list(batch.digests), adapters.since(self._read)
        self._read = self._cluster.changes.count
        if starting:
            for adapter in sorted(adapters.values(), key=lambda adapter: adapter.seniority):
                self._note(adapter.uid, Batch())
                if not adapter.status.digest:
                    agenda.line_up(adapter.namespace, adapter.uid)
            register.award_names()
        else:
            changed = [*register.uids(), *adapters] if changed is None else changed
            for uid in dict.fromkeys([*batch.uids, *changed]):
                self._note(uid, batch)
            batch.uids |= dict.fromkeys(register.award_names())
        if self._turnover != (turnover := (self._pods.turnover, self._routers.turnover)):
            self._turnover = turnover
            self._look_at_everything()
        for digest in woken:
            batch.uids |= dict.fromkeys(self._sharing.concerned(digest, self._world()))
        for uid in [uid for uid in batch.uids if uid in adapters and not self._has_begun(uid)]:
            agenda.line_up(adapters[uid].namespace, uid)
            del batch.uids[uid]
        backlog = agenda.take_backlog()
        return Batch(batch.uids | backlog.uids, batch.digests | backlog.digests)

    def _note(self, uid: str, batch: Batch) -> None:
        adapter = self._cluster.adapters.get(uid)
        sent = self._publisher.unconfirmed(uid)
        digests = self._register.note(uid, [adapter, *sent] if adapter else [])
        batch.uids[uid] = None
        if adapter:
            self._quotas.note(adapter)
        else:
            self._supply.secrets.follow(uid, None)
            for part in (self._targets, self._quotas, self._publisher):
                part.forget(uid)
        self._consider(digests, batch)

    def _consider(self, digests: Collection[str], batch: Batch) -> None:
        """One that no object uses is in no hurry, and thousands may be deleted at once."""
        batch.digests |= dict.fromkeys(filter(self._register.users, digests))
        if unused := [digest for digest in digests if not self._register.users(digest)]:
            self._agenda.sweep_digests(unused)

    def _spare_the_unseen(self, batch: Batch) -> None:
        """A digest that no known object uses may be that of a tenant whose list is refused."""
        if self._cluster.unsynced_tenants:
            for digest in [digest for digest in batch.digests if not self._register.users(digest)]:
                self._spared[digest] = batch.digests.pop(digest)
        elif self._spared:
            self._agenda.sweep_digests(self._spared)
            self._spared = {}

    def _has_begun(self, uid: str) -> bool:
        return self._register.has_aimed(uid) or bool(self._cluster.adapters[uid].status.digest)

    def _look_at_everything(self) -> None:
        """A pod or a router has come, gone or started again."""
        self._pools = pools.group(self._pods.reports, self._mover.going)
        self._recorder.note(self._pools, self._pods.reports)
        members = self._cluster.pods.values()
        self._views = {m: self._routers.reports.get(m) for m in members if m.pool is None}
        known = (name for names in self._routers.reports.values() for name in names.read)
        self._index_routes({*known, *self._routed.all_owners()})
        self._agenda.sweep(filter(self._has_begun, self._register.uids()))
        pinned = (digest for held in self._pods.reports.values() for digest in held.pins)
        self._agenda.sweep_digests(d for d in pinned if not self._register.users(d))
        self._mover.look_again(self._pools)

    def _pins_changed(self, digests: list[str]) -> None:
        for pool in self._pools.values():
            pool.invalidate(digests)
        for digest in digests:
            self._agenda.wake_digest(digest)

    def _names_changed(self, names: list[str]) -> None:
        for digest in self._index_routes(names):
            self._agenda.wake_digest(digest)
        for name in names:
            for uid in self._register.named(name):
                self._agenda.wake(uid)

    def _index_routes(self, names: Iterable[str]) -> list[str]:
        """Returns the digests that a router has let go."""
        views, released = self._routers.reports.values(), list[str]()
        for name in names:
            routes = self._routed.put(name, (r for view in views for r in view.in_use(name)))
            released += [route.digest for route in routes if route not in self._routed]
        return released
