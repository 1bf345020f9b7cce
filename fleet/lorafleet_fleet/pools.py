"""Pods grouped into pools. A pool has one base: that of its oldest pod."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_fleet.admin.messages import Base, Inventory
from lorafleet_fleet.cluster import Member


@dataclass(frozen=True)
class Pool:
    base: Base
    pods: dict[Member, Inventory]  # oldest first; without those that leave or have another base

    def holders(self, digest: str) -> list[Member]:
        return [pod for pod, inventory in self.pods.items() if digest in inventory.pins]


def group(inventories: Mapping[Member, Inventory]) -> dict[str, Pool]:
    pools: dict[str, Pool] = {}
    for pod in sorted(inventories, key=lambda pod: (pod.created, pod.name)):
        if pod.leaving:
            continue
        inventory = inventories[pod]
        pool = pools.setdefault(pod.pool or "", Pool(inventory.base, {}))
        if inventory.base.fingerprint == pool.base.fingerprint:
            pool.pods[pod] = inventory
    return pools
