"""Decides which pods should hold which digests. These functions have no effects."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Inventory
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.pools import Pool

_REBALANCE_LOADS = 8  # at once
_REBALANCE_TARGETS = 2  # the emptiest pods are tried, and few, as a try may read every pin


@dataclass(frozen=True)
class Wanted:
    """The replicas that a digest should have in one pool."""

    digest: str
    size_bytes: int
    replicas: int  # 0 for one that is not wanted
    names: frozenset[str] = frozenset()
    failed_on: frozenset[PodInfo] = frozenset()  # pods where loading it has failed


@dataclass(frozen=True)
class Load:
    """A move that pins a digest on a pod, or sets the names of its pin."""

    pod: PodInfo
    digest: str
    names: frozenset[str] = field(default=frozenset(), compare=False)
    size_bytes: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Unload:
    """A move that unpins a digest from a pod."""

    pod: PodInfo
    digest: str


Move = Load | Unload


def free_bytes(
    pods: Mapping[PodInfo, Inventory], in_flight: Collection[Move]
) -> dict[PodInfo, int]:
    """Each pod's free disk space once the loads in flight have ended."""
    free = {pod: inventory.free_bytes for pod, inventory in pods.items()}
    for move in in_flight:
        if isinstance(move, Load) and move.pod in pods and move.digest not in pods[move.pod].pins:
            free[move.pod] -= move.size_bytes
    return free


def place(
    wanted: Sequence[Wanted], pool: Pool, in_flight: Collection[Move]
) -> tuple[list[Move], set[str]]:
    """The fewest moves that give these digests their replicas, and those that found no room."""
    free = free_bytes(pods := pool.pods, in_flight)
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    busy: dict[str, dict[PodInfo, Move]] = {item.digest: {} for item in wanted}
    for move in (move for move in in_flight if move.pod in pods):
        counts[move.pod] += isinstance(move, Load) - (move.digest in pods[move.pod].pins)
        busy.get(move.digest, {})[move.pod] = move

    moves: list[Move] = []
    no_room = set()
    for item in wanted:
        digest, doing = item.digest, busy[item.digest]
        pinned = pool.holders(digest)
        holders = [pod for pod in pinned if not isinstance(doing.get(pod), Unload)]
        holders = _spread(sorted(holders, key=lambda pod: counts[pod]), [])
        for pod in holders[item.replicas :]:
            moves.append(Unload(pod, digest))
            counts[pod] -= 1
        for pod in holders[: item.replicas]:
            if set(pods[pod].pins[digest].names) != item.names and pod not in item.failed_on:
                moves.append(_load(pod, item))

        coming = [p for p, move in doing.items() if isinstance(move, Load) and p not in pinned]
        if (missing := item.replicas - len(holders) - len(coming)) <= 0:
            continue
        taken = {*pinned, *doing, *item.failed_on}
        idle = [pod for pod in pods if pod not in taken]
        roomy = [pod for pod in idle if free[pod] >= item.size_bytes]
        if len(roomy) < min(missing, len(idle)):
            no_room.add(digest)
        roomy.sort(key=lambda pod: (counts[pod], -free[pod]))
        for pod in _spread(roomy, [*holders, *coming])[:missing]:
            moves.append(_load(pod, item))
            free[pod] -= item.size_bytes
            counts[pod] += 1
    return [move for move in moves if move.pod not in busy[move.digest]], no_room


def rebalance(wanted: Mapping[str, Wanted], pods: Mapping[PodInfo, Inventory]) -> list[Load]:
    """Extra copies for the emptiest pods. `place` then unloads those on the fullest."""
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    free, unmoved = free_bytes(pods, ()), dict(wanted)
    smallest = min((item.size_bytes for item in wanted.values()), default=0)

    def helps(item: Wanted, source: PodInfo, target: PodInfo) -> bool:
        if (
            free[target] < item.size_bytes
            or item.digest in pods[target].pins
            or target in item.failed_on
        ):
            return False
        # `place` must then drop the source's copy, and not the new one for sharing a node.
        holders = [pod for pod, inventory in pods.items() if item.digest in inventory.pins]
        kept = _spread(sorted([*holders, target], key=lambda pod: counts[pod]), [])
        return kept[item.replicas :] == [source]

    loads = []
    for _ in range(_REBALANCE_LOADS):
        order = sorted(pods, key=lambda pod: counts[pod])
        options = (
            (unmoved[digest], source, target)
            for target in [pod for pod in order if free[pod] >= smallest][:_REBALANCE_TARGETS]
            for source in reversed(order)
            if counts[source] - counts[target] >= 2
            for digest in pods[source].pins
            if digest in unmoved
        )
        if (found := next((option for option in options if helps(*option)), None)) is None:
            break
        item, source, target = found
        loads.append(_load(target, unmoved.pop(item.digest)))
        free[target] -= item.size_bytes
        counts[target] += 1
        counts[source] -= 1
    return loads


def _load(pod: PodInfo, item: Wanted) -> Load:
    return Load(pod, item.digest, item.names, item.size_bytes)


def _spread(pods: Sequence[PodInfo], holders: Sequence[PodInfo]) -> list[PodInfo]:
    """The pods in their order, but one from each node before a second from any."""
    copies, turn = Counter(pod.node for pod in holders), {}
    for pod in pods:
        turn[pod] = copies[pod.node]
        copies[pod.node] += 1
    return sorted(pods, key=lambda pod: turn[pod])
