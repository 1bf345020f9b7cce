"""Pods grouped into pools. A pool has one base, and a pod with another gets no requests.

But a version runs only on the base that it was made for. So when a pool's base changes, the pods
that still have the old one go on answering for each version until the operator has moved it.
"""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Base, Inventory
from lorafleet_fleet.cluster.state import PodInfo

Going = Mapping[str, Container[PodInfo]]  # by digest, the pods that were asked to give it up


@dataclass(frozen=True)
class Pool:
    base: Base  # with the largest context that any of its pods has
    pods: dict[PodInfo, Inventory]  # oldest first; only one of `others` has pods that leave
    going: Going
    excluded: dict[PodInfo, list[str]] = field(default_factory=dict)  # with what differs
    others: dict[str, "Pool"] = field(default_factory=dict)  # its other bases, by fingerprint
    _pinned: dict[str, list[PodInfo]] = field(default_factory=dict, repr=False, compare=False)

    def for_base(self, fingerprint: str | None) -> "Pool | None":
        """The pods that can run a version that was made for this base."""
        return self if fingerprint == self.base.fingerprint else self.others.get(fingerprint or "")

    def reachable(self) -> dict[PodInfo, Inventory]:
        """Every pod that some version may lead to."""
        return {p: held for each in (self, *self.others.values()) for p, held in each.pods.items()}

    def holders(self, digest: str) -> list[PodInfo]:
        if (pinned := self._pinned.get(digest)) is None:
            pinned = [pod for pod, held in self.pods.items() if digest in held.pins]
            if pinned:
                self._pinned[digest] = pinned
        going = self.going.get(digest, ())
        return [pod for pod in pinned if pod not in going]

    def invalidate(self, digests: Iterable[str]) -> None:
        """Must follow a change to an inventory."""
        for digest in digests:
            for each in (self, *self.others.values()):
                each._pinned.pop(digest, None)


def group(inventories: Mapping[PodInfo, Inventory], going: Going | None = None) -> dict[str, Pool]:
    """The pools follow the inventories and `going` as they change, but not a pod's arrival."""
    by_label: dict[str, dict[PodInfo, Inventory]] = {}
    for pod in sorted(inventories, key=lambda pod: (pod.created, pod.name)):
        by_label.setdefault(pod.pool or "", {})[pod] = inventories[pod]
    return {
        name: _pool(pods, {} if going is None else going)
        for name, pods in by_label.items()
        if not all(pod.leaving for pod in pods)
    }


def differences(ours: Base, theirs: Base) -> list[str]:
    """The parts in which two bases differ. One that a pod's release does not report is no cause."""
    parts = [part for part, own in ours.identity.items() if theirs.identity.get(part, own) != own]
    if ours.fingerprint != theirs.fingerprint and "weights" not in parts:
        parts.append("model")
    return sorted(parts)


_Alike = tuple[Base, dict[PodInfo, Inventory]]


def _pool(pods: Mapping[PodInfo, Inventory], going: Going) -> Pool:
    staying = {pod: held for pod, held in pods.items() if not pod.leaving}
    base, inside = _choose(_by_base(staying))
    excluded = {p: differences(base, held.base) for p, held in staying.items() if p not in inside}
    others: dict[str, Pool] = {}
    for other, alike in _by_base(staying | dict(pods)):  # with those that leave, which come last
        if other.fingerprint != base.fingerprint:
            others.setdefault(other.fingerprint, Pool(other, alike, going))
    return Pool(base, inside, going, excluded, others)


def _by_base(pods: Mapping[PodInfo, Inventory]) -> list[_Alike]:
    """In the order of each base's oldest pod."""
    groups: list[_Alike] = []
    for pod, held in pods.items():
        group = next((each for each in groups if not differences(each[0], held.base)), None)
        if group is None:
            groups.append(group := (held.base.model_copy(), {}))
        base, alike = group
        alike[pod] = held
        # Or two pods that differ could both join an older one that reports less.
        base.identity = held.base.identity | base.identity
        base.max_model_len = max(base.max_model_len or 0, held.base.max_model_len or 0) or None
    return groups


def _choose(groups: list[_Alike]) -> _Alike:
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
