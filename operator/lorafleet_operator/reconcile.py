"""The loop: on any change, compare what is wanted with what pods hold, and start what is missing.

A pass never waits. Slow work runs as jobs, and the end of each is one more change.
"""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime

from lorafleet_fleet import pools
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.follow import Follower
from lorafleet_fleet.admin.messages import Inventory, Names, Route
from lorafleet_fleet.cluster import Cluster
from lorafleet_fleet.pools import Pool
from lorafleet_operator import metrics
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.mover import Claim, Mover
from lorafleet_operator.publisher import Publisher
from lorafleet_operator.status import next_status
from lorafleet_operator.supply import Supply
from lorafleet_operator.targets import Targets
from lorafleet_operator.version import Version, name_owners, served_versions
from lorafleet_operator.world import RouteAges, World

GRACE_SECONDS = 10.0  # to put back an adapter's only copy, well within what the routers wait


class Reconciler:
    def __init__(self, cluster: Cluster, admin: AdminClient, supply: Supply) -> None:
        self._cluster = cluster
        self._supply = supply
        self._pods = Follower(admin, "/inventory", Inventory, cluster.changes)
        self._routers = Follower(admin, "/names", Names, cluster.changes)
        self._absences: Jobs[Route, bool] = Jobs(cluster.changes)
        self._mover = Mover(admin, self._pods, supply, cluster.changes)
        self._ages = RouteAges()
        self._publisher = Publisher(cluster)
        self._targets = Targets(admin, supply, self._publisher, cluster.changes)

    async def run(self) -> None:
        cluster, informed = self._cluster, False
        try:
            while True:
                seen = cluster.changes.count
                self._pods.follow(m for m in cluster.members.values() if m.pool is not None)
                self._routers.follow(m for m in cluster.members.values() if m.pool is None)
                # Until then, a missing object or pod may only be one that has not been seen yet.
                informed = informed or (
                    cluster.listed and self._pods.has_asked_all and self._routers.has_asked_all
                )
                if informed:
                    with metrics.passes.time():
                        self._reconcile()
                await cluster.changes.wait(seen)
        finally:
            self._pods.follow(())
            self._routers.follow(())
            self._targets.close()
            self._absences.keep_only(())
            self._supply.close()
            self._mover.close()
            self._publisher.close()

    def _reconcile(self) -> None:
        adapters, inventories = self._cluster.adapters, self._mover.inventories()
        by_name = pools.group(inventories)
        # A write that may have landed holds its name and its versions, as one that has does.
        sent = self._publisher.unconfirmed()
        owners = name_owners([*adapters.values(), *sent])
        targets, canaries = self._targets.resolve(adapters, by_name, owners)
        in_use = [
            Claim(adapter, version)
            for uid, adapter in adapters.items()
            for version in (targets[uid], canaries.get(uid), *served_versions(adapter))
            if isinstance(version, Version)
        ]
        in_use += [Claim(adapters[a.uid], version) for a in sent for version in served_versions(a)]
        holders: dict[str, list[str]] = {claim.version.digest: [] for claim in in_use}
        holders |= {past.digest: [] for a in adapters.values() for past in a.status.history}
        for pod, inventory in inventories.items():
            for digest in inventory.pins.keys() & holders.keys():
                holders[digest].append(pod.url)
        self._supply.keeper.keep_only(holders)
        self._supply.secrets.follow(a for a in adapters.values() if not a.status.holds("Ready"))
        claims = [claim for claim in in_use if claim.version.home(by_name)]
        members = self._cluster.members.values()
        routers = {m: self._routers.reports.get(m) for m in members if m.pool is None}
        routed = {r for names in self._routers.reports.values() for r in names.in_use()}
        troubles = self._mover.converge(
            claims, by_name, holders, routed if all(routers.values()) else None
        )

        overdue, ages = self._overdue(claims, by_name), self._ages.update(adapters)
        world = World(by_name, routers, troubles, overdue, self._targets.unchecked, ages)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._publisher.publish(
            {
                uid: next_status(adapter, targets[uid], world, now, canaries.get(uid))
                for uid, adapter in adapters.items()
            }
        )

    def _overdue(self, claims: list[Claim], by_name: Mapping[str, Pool]) -> set[Route]:
        routes = (claim.version.route for claim in claims)
        absent = {route for route in routes if not by_name[route.pool].holders(route.digest)}
        self._absences.keep_only(absent)
        return {
            route
            for route in absent
            if self._absences.ensure(route, lambda: asyncio.sleep(GRACE_SECONDS, True))
        }
