"""Which pods hold which digests."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Inventory
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.pools import Pool

_SHIFTS_AT_ONCE = 8
_TAKERS = 2  # the emptiest pods that are tried, since a search that fails reads every pin


@dataclass(frozen=True)
class Wanted:
    digest: str
    size_bytes: int
    replicas: int  # 0 for one that is not wanted
    names: frozenset[str] = frozenset()
    barred: frozenset[PodInfo] = frozenset()  # pods where loading it has failed


@dataclass(frozen=True)
class Load:
    pod: PodInfo
    digest: str
    names: frozenset[str] = field(default=frozenset(), compare=False)
    size_bytes: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Unload:
    pod: PodInfo
    digest: str


Move = Load | Unload


def free_bytes(pods: Mapping[PodInfo, Inventory], begun: Collection[Move]) -> dict[PodInfo, int]:
    """Once the loads that have begun have ended."""
    free = {pod: inventory.free_bytes for pod, inventory in pods.items()}
    for move in begun:
        if isinstance(move, Load) and move.pod in pods and move.digest not in pods[move.pod].pins:
            free[move.pod] -= move.size_bytes
    return free


def place(
    wanted: Sequence[Wanted], pool: Pool, begun: Collection[Move]
) -> tuple[list[Move], set[str]]:
    """The fewest moves that give these digests their replicas, and those that found no room."""
    free = free_bytes(pods := pool.pods, begun)
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    busy: dict[str, dict[PodInfo, Move]] = {item.digest: {} for item in wanted}
    for move in (move for move in begun if move.pod in pods):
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
            if set(pods[pod].pins[digest].names) != item.names and pod not in item.barred:
                moves.append(_load(pod, item))

        coming = [p for p, move in doing.items() if isinstance(move, Load) and p not in pinned]
        if (missing := item.replicas - len(holders) - len(coming)) <= 0:
            continue
        taken = {*pinned, *doing, *item.barred}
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


def shifts(wanted: Mapping[str, Wanted], pods: Mapping[PodInfo, Inventory]) -> list[Load]:
    """Extra copies for the emptiest pods. `place` then gives up those on the fullest."""
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    free, unmoved = free_bytes(pods, ()), dict(wanted)
    smallest = min((item.size_bytes for item in wanted.values()), default=0)

    def helps(item: Wanted, giver: PodInfo, taker: PodInfo) -> bool:
        if free[taker] < item.size_bytes or item.digest in pods[taker].pins or taker in item.barred:
            return False
        # Or the new copy would be the one to go, for sharing a node.
        holders = [pod for pod, inventory in pods.items() if item.digest in inventory.pins]
        kept = _spread(sorted([*holders, taker], key=lambda pod: counts[pod]), [])
        return kept[item.replicas :] == [giver]

    loads = []
    for _ in range(_SHIFTS_AT_ONCE):
        order = sorted(pods, key=lambda pod: counts[pod])
        options = (
            (unmoved[digest], giver, taker)
            for taker in [pod for pod in order if free[pod] >= smallest][:_TAKERS]
            for giver in reversed(order)
            if counts[giver] - counts[taker] >= 2
            for digest in pods[giver].pins
            if digest in unmoved
        )
        if (shift := next((option for option in options if helps(*option)), None)) is None:
            break
        item, giver, taker = shift
        loads.append(_load(taker, unmoved.pop(item.digest)))
        free[taker] -= item.size_bytes
        counts[taker] += 1
        counts[giver] -= 1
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
