"""Which pods hold which digests."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Inventory
from lorafleet_fleet.cluster import Member


@dataclass(frozen=True)
class Wanted:
    digest: str
    size_bytes: int
    replicas: int
    names: frozenset[str] = frozenset()
    barred: frozenset[Member] = frozenset()  # pods where loading it has failed


@dataclass(frozen=True)
class Load:
    pod: Member
    digest: str
    names: frozenset[str] = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class Unload:
    pod: Member
    digest: str


def place(
    wanted: Sequence[Wanted], pods: Mapping[Member, Inventory], begun: Collection[Load | Unload]
) -> tuple[list[Load | Unload], set[str]]:
    """The fewest moves that give each digest its replicas, and the digests that found no room."""
    free = {pod: inventory.free_bytes for pod, inventory in pods.items()}
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    by_digest = {item.digest: item for item in wanted}
    for move in begun:
        if isinstance(move, Load) and move.pod in pods and move.digest in by_digest:
            free[move.pod] -= by_digest[move.digest].size_bytes
            counts[move.pod] += 1

    moves: list[Load | Unload] = []
    no_room = set()
    for item in wanted:
        digest = item.digest
        staying = [pod for pod in pods if Unload(pod, digest) not in begun]
        holders = [pod for pod in staying if digest in pods[pod].pins]
        holders = _spread(sorted(holders, key=lambda pod: counts[pod]), [])
        for pod in holders[item.replicas :]:
            moves.append(Unload(pod, digest))
            counts[pod] -= 1
        for pod in holders[: item.replicas]:
            if set(pods[pod].pins[digest].names) != item.names and pod not in item.barred:
                moves.append(Load(pod, digest, item.names))

        others = [pod for pod in staying if pod not in holders and pod not in item.barred]
        idle = [pod for pod in others if Load(pod, digest) not in begun]
        missing = max(0, item.replicas - len(holders) - (len(others) - len(idle)))
        roomy = [pod for pod in idle if free[pod] >= item.size_bytes]
        if len(roomy) < min(missing, len(idle)):
            no_room.add(digest)
        roomy.sort(key=lambda pod: (counts[pod], -free[pod]))
        for pod in _spread(roomy, [*holders, *set(others) - set(idle)])[:missing]:
            moves.append(Load(pod, digest, item.names))
            free[pod] -= item.size_bytes
            counts[pod] += 1

    for pod, inventory in pods.items():
        moves += [Unload(pod, digest) for digest in inventory.pins if digest not in by_digest]
    busy = {(move.pod, move.digest) for move in begun}
    return [move for move in moves if (move.pod, move.digest) not in busy], no_room


def _spread(pods: Sequence[Member], holders: Sequence[Member]) -> list[Member]:
    """The pods in their order, but one from each node before a second from any."""
    copies, turn = Counter(pod.node for pod in holders), {}
    for pod in pods:
        turn[pod] = copies[pod.node]
        copies[pod.node] += 1
    return sorted(pods, key=lambda pod: turn[pod])
