"""Which pod gets a request: memory first, then a warm prefix, then a short queue."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafleet_fleet.cluster import Member

_SLACK = 4  # requests that a queue may be longer by, before that outweighs a pod's caches
_REMEMBERED_PREFIXES = 100_000


@dataclass(frozen=True)
class Candidate:
    pod: Member
    in_memory: bool
    warmth: int  # the steps of the prompt that it has seen
    queue: int


def is_crowded(queue: int, shortest: int) -> bool:
    return queue > shortest + _SLACK + shortest // 4


def choose(candidates: Sequence[Candidate]) -> Candidate:
    shortest = min(candidate.queue for candidate in candidates)
    calm = (c for c in candidates if not is_crowded(c.queue, shortest))
    return min(calm, key=lambda c: (not c.in_memory, -c.warmth, c.queue))


def newcomer(digest: str, queues: Mapping[Member, int]) -> Member:
    """The pod to take one more copy. Routers that see much the same choose the same."""
    shortest = min(queues.values())
    calm = (pod for pod, queue in queues.items() if not is_crowded(queue, shortest))
    return max(calm, key=lambda pod: hashlib.sha256(f"{digest}{pod.name}".encode()).digest())


class Prefixes:
    """Where prompts were sent lately, as a guess at what the pods' KV caches hold."""

    def __init__(self) -> None:
        self._pods: OrderedDict[tuple[str, int], tuple[Member, ...]] = OrderedDict()

    def warmth(self, digest: str, prefixes: Sequence[int]) -> dict[Member, int]:
        found: dict[Member, int] = {}
        for steps, prefix in enumerate(prefixes, 1):
            if not (pods := self._pods.get((digest, prefix))):
                break
            found |= dict.fromkeys(pods, steps)
        return found

    def remember(self, digest: str, prefixes: Sequence[int], pod: Member) -> None:
        for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end
            pods = self._pods.pop((digest, prefix), ())
            self._pods[digest, prefix] = pods if pod in pods else (pod, *pods[:7])
        while len(self._pods) > _REMEMBERED_PREFIXES:
            self._pods.popitem(last=False)
