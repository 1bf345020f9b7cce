"""Pods grouped into pools. A pool has one base, and a pod with another gets no requests.

But a version runs only on the base that it was made for. So when a pool's base changes, the pods
that still have the old one go on answering for each version until the operator has moved it.
"""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Base, Inventory
from lorafleet_fleet.cluster.state import PodInfo

Unloading = Mapping[str, Container[PodInfo]]  # by digest, the pods asked to unpin it


@dataclass(frozen=True)
class Pool:
    """The pods with one pool label and one base. It is a live view of their inventories."""

    base: Base  # with the largest context that any of its pods has
    pods: dict[PodInfo, Inventory]  # oldest first; those that leave are only in `other_bases`
    unloading: Unloading
    excluded: dict[PodInfo, list[str]] = field(default_factory=dict)  # with how their base differs
    other_bases: dict[str, "Pool"] = field(default_factory=dict)  # by fingerprint
    _pinned: dict[str, list[PodInfo]] = field(default_factory=dict, repr=False, compare=False)

    def for_base(self, fingerprint: str | None) -> "Pool | None":
        """The pods that can run a version that was made for this base."""
        return (
            self
            if fingerprint == self.base.fingerprint
            else self.other_bases.get(fingerprint or "")
        )

    def reachable(self) -> dict[PodInfo, Inventory]:
        """Every pod that some version may lead to."""
        return {
            p: inventory
            for each in (self, *self.other_bases.values())
            for p, inventory in each.pods.items()
        }

    def holders(self, digest: str) -> list[PodInfo]:
        """The pods that have a digest pinned. A copy counts as gone once its unpin is sent."""
        if (pinned := self._pinned.get(digest)) is None:
            pinned = [pod for pod, inventory in self.pods.items() if digest in inventory.pins]
            if pinned:
                self._pinned[digest] = pinned
        unloading = self.unloading.get(digest, ())
        return [pod for pod in pinned if pod not in unloading]

    def invalidate(self, digests: Iterable[str]) -> None:
        """Drops the cached holders of these digests. Call it when an inventory's pins change."""
        for digest in digests:
            for each in (self, *self.other_bases.values()):
                each._pinned.pop(digest, None)


def group(
    inventories: Mapping[PodInfo, Inventory], unloading: Unloading | None = None
) -> dict[str, Pool]:
    """Groups pods into pools, by name. Call it again whenever a pod comes or goes."""
    by_label: dict[str, dict[PodInfo, Inventory]] = {}
    for pod in sorted(inventories, key=lambda pod: (pod.created, pod.name)):
        by_label.setdefault(pod.pool or "", {})[pod] = inventories[pod]
    return {
        name: _pool(pods, {} if unloading is None else unloading)
        for name, pods in by_label.items()
        if not all(pod.leaving for pod in pods)
    }


def differences(ours: Base, theirs: Base) -> list[str]:
    """The parts in which two bases differ, ignoring those that an older pod does not report."""
    parts = [part for part, own in ours.identity.items() if theirs.identity.get(part, own) != own]
    if ours.fingerprint != theirs.fingerprint and "weights" not in parts:
        parts.append("model")
    return sorted(parts)


_Group = tuple[Base, dict[PodInfo, Inventory]]


def _pool(pods: Mapping[PodInfo, Inventory], unloading: Unloading) -> Pool:
    staying = {pod: inventory for pod, inventory in pods.items() if not pod.leaving}
    base, inside = _choose(_by_base(staying))
    excluded = {
        p: differences(base, inventory.base) for p, inventory in staying.items() if p not in inside
    }
    others: dict[str, Pool] = {}
    leaving_last = staying | dict(pods)
    for other, same_base in _by_base(leaving_last):
        if other.fingerprint != base.fingerprint:
            others.setdefault(other.fingerprint, Pool(other, same_base, unloading))
    return Pool(base, inside, unloading, excluded, others)


def _by_base(pods: Mapping[PodInfo, Inventory]) -> list[_Group]:
    """Groups pods by base, in the order of each base's oldest pod."""
    groups: list[_Group] = []
    for pod, inventory in pods.items():
        group = next((each for each in groups if not differences(each[0], inventory.base)), None)
        if group is None:
            groups.append(group := (inventory.base.model_copy(), {}))
        base, same_base = group
        same_base[pod] = inventory
        # Merged, so that two pods that differ cannot both match an older pod that reports less.
        base.identity = inventory.base.identity | base.identity
        base.max_model_len = max(base.max_model_len or 0, inventory.base.max_model_len or 0) or None
    return groups


def _choose(groups: list[_Group]) -> _Group:
    """The oldest pod's base, until a rollout has replaced half of its pods.

    If the change waited for the last old pod to go, that one would have all the pool's traffic,
    and the operator would have only that pod's last seconds to move every adapter.
    """
    base, pods = groups[0]
    for rival, theirs in groups[1:]:
        if len(theirs) >= len(pods) and all(_is_being_replaced(pod, theirs) for pod in pods):
            return rival, theirs
    return base, pods


def _is_being_replaced(pod: PodInfo, others: Collection[PodInfo]) -> bool:
    return any(o.deployment == pod.deployment and o.template != pod.template for o in others)
