"""Where each name leads. It reads only objects' status and pods' inventories, not the operator."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from lorafleet_fleet.admin.messages import Base, Route
from lorafleet_fleet.cluster import Member
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.replies import BASE_DIGEST
from lorafleet_fleet.resource import LoraAdapter


@dataclass(frozen=True)
class Destination:
    pool: str
    digest: str
    pods: list[Member]  # those that have it pinned
    pool_pods: Collection[Member] = ()  # those that could take it
    base: Base | None = None
    canary: "Destination | None" = None
    trial: str | None = None  # of a canary, as is its percent
    percent: int = 0
    namespace: str | None = None  # of the object that has the name; None for a base

    @property
    def route(self) -> Route:
        return Route(pool=self.pool, digest=self.digest)


def build(
    adapters: Iterable[LoraAdapter], pools: Mapping[str, Pool], bases: Mapping[str, list[str]]
) -> dict[str, Destination]:
    """`bases` has the names that each pool served last, which outlasts a restart of its pods."""
    table: dict[str, Destination] = {}
    for name in sorted(pools, key=lambda name: (name != "default", name)):
        base = Destination(
            name, BASE_DIGEST, list(pools[name].pods), pools[name].pods, pools[name].base
        )
        for served_name in pools[name].base.names:
            table.setdefault(served_name, base)
    for adapter in sorted(adapters, key=lambda adapter: adapter.seniority):
        status = adapter.status
        if not (status.digest and status.served_name and status.pool):
            continue
        destination = _destination(pools, status.pool, status.base_fingerprint, status.digest)
        if (canary := status.canary) and adapter.trial:
            second = _destination(pools, canary.pool, canary.base_fingerprint, canary.digest)
            second = replace(second, trial=adapter.trial, percent=canary.percent)
            destination = replace(destination, canary=second)
        table.setdefault(status.served_name, replace(destination, namespace=adapter.namespace))
    for name, served_names in bases.items():
        for served_name in served_names:
            table.setdefault(served_name, Destination(name, BASE_DIGEST, []))
    return table


def _destination(
    pools: Mapping[str, Pool], name: str, fingerprint: str | None, digest: str
) -> Destination:
    if (pool := pools.get(name)) is None or pool.base.fingerprint != fingerprint:
        return Destination(name, digest, [])
    return Destination(name, digest, pool.holders(digest), pool.pods, pool.base)
