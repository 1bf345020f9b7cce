"""Pods grouped into pools. A pool has one base: that of its oldest pod."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Base, Inventory
from lorafleet_fleet.cluster import Member

Going = Mapping[str, Container[Member]]  # by digest, the pods that were asked to give it up


@dataclass(frozen=True)
class Pool:
    base: Base
    pods: dict[Member, Inventory]  # oldest first; without those that leave or have another base
    going: Going
    _pinned: dict[str, list[Member]] = field(default_factory=dict, repr=False, compare=False)

    def holders(self, digest: str) -> list[Member]:
        if (pinned := self._pinned.get(digest)) is None:
            pinned = [pod for pod, held in self.pods.items() if digest in held.pins]
            if pinned:
                self._pinned[digest] = pinned
        going = self.going.get(digest, ())
        return [pod for pod in pinned if pod not in going]

    def look_again(self, digests: Iterable[str]) -> None:
        """Must follow a change to an inventory."""
        for digest in digests:
            self._pinned.pop(digest, None)


def group(inventories: Mapping[Member, Inventory], going: Going | None = None) -> dict[str, Pool]:
    """The pools follow the inventories and `going` as they change, but not a pod's arrival."""
    pools: dict[str, Pool] = {}
    for pod in sorted(inventories, key=lambda pod: (pod.created, pod.name)):
        if pod.leaving:
            continue
        inventory = inventories[pod]
        new = Pool(inventory.base, {}, {} if going is None else going)
        pool = pools.setdefault(pod.pool or "", new)
        if inventory.base.fingerprint == pool.base.fingerprint:
            pool.pods[pod] = inventory
    return pools
