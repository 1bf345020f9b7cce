"""Where each name leads. It reads only objects' status and pods' inventories, not the operator."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lorafleet_fleet.cluster import Member
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.replies import BASE_DIGEST
from lorafleet_fleet.resource import LoraAdapter


@dataclass(frozen=True)
class Destination:
    pool: str
    digest: str
    pods: list[Member]  # those that can answer now
    base: str | None = None  # the served name of an adapter's base


def build(
    adapters: Iterable[LoraAdapter], pools: Mapping[str, Pool], bases: Mapping[str, str]
) -> dict[str, Destination]:
    """`bases` has the name that each pool served last, which outlasts a restart of its pods."""
    table: dict[str, Destination] = {}
    for name in sorted(pools, key=lambda name: (name != "default", name)):
        base = Destination(name, BASE_DIGEST, list(pools[name].pods))
        table.setdefault(pools[name].base.served_name, base)
    for adapter in sorted(adapters, key=lambda adapter: adapter.seniority):
        status = adapter.status
        if not (status.digest and status.served_name and status.pool):
            continue
        destination = Destination(status.pool, status.digest, [])
        if (pool := pools.get(status.pool)) and pool.base.fingerprint == status.base_fingerprint:
            holders = pool.holders(status.digest)
            destination = Destination(status.pool, status.digest, holders, pool.base.served_name)
        table.setdefault(status.served_name, destination)
    for name, served_name in bases.items():
        table.setdefault(served_name, Destination(name, BASE_DIGEST, []))
    return table
