"""Which pods hold which digests."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_fleet.admin.messages import Inventory
from lorafleet_fleet.cluster import Member

_SHIFTS_AT_ONCE = 8
_TAKERS = 2  # the emptiest pods that are tried, since a pool that cannot even out tries each pass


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


Move = Load | Unload


def place(
    wanted: Sequence[Wanted], pods: Mapping[Member, Inventory], begun: Collection[Move]
) -> tuple[list[Move], set[str]]:
    """The fewest moves that give each digest its replicas, and the digests that found no room."""
    free = {pod: inventory.free_bytes for pod, inventory in pods.items()}
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    by_digest = {item.digest: item for item in wanted}
    for move in begun:
        if isinstance(move, Load) and move.pod in pods and move.digest in by_digest:
            free[move.pod] -= by_digest[move.digest].size_bytes
            counts[move.pod] += 1

    moves: list[Move] = []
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
    if not moves and not begun:
        return [*_shifts(wanted, pods)], no_room
    busy = {(move.pod, move.digest) for move in begun}
    return [move for move in moves if (move.pod, move.digest) not in busy], no_room


def _shifts(wanted: Sequence[Wanted], pods: Mapping[Member, Inventory]) -> list[Load]:
    """Extra copies for the emptiest pods. `place` then gives up those on the fullest."""
    counts = {pod: len(inventory.pins) for pod, inventory in pods.items()}
    if max(counts.values()) - min(counts.values()) < 2:
        return []
    free = {pod: inventory.free_bytes for pod, inventory in pods.items()}
    unmoved = {item.digest: item for item in wanted}
    smallest = min(item.size_bytes for item in wanted)
    holders = defaultdict(list)
    for pod, inventory in pods.items():
        for digest in inventory.pins:
            holders[digest].append(pod)

    def helps(item: Wanted, giver: Member, taker: Member) -> bool:
        if free[taker] < item.size_bytes or taker in (*holders[item.digest], *item.barred):
            return False
        # Or the new copy would be the one to go, for sharing a node.
        kept = _spread(sorted([*holders[item.digest], taker], key=lambda pod: counts[pod]), [])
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
        loads.append(Load(taker, unmoved.pop(item.digest).digest, item.names))
        free[taker] -= item.size_bytes
        counts[taker] += 1
        counts[giver] -= 1
    return loads


def _spread(pods: Sequence[Member], holders: Sequence[Member]) -> list[Member]:
    """The pods in their order, but one from each node before a second from any."""
    copies, turn = Counter(pod.node for pod in holders), {}
    for pod in pods:
        turn[pod] = copies[pod.node]
        copies[pod.node] += 1
    return sorted(pods, key=lambda pod: turn[pod])
