"""Which pod gets a request: memory first, then a warm prefix, then a short queue."""

import functools
import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafleet_fleet.cluster.state import PodInfo

_SLACK = 4  # requests that a queue may be longer by, before that outweighs a pod's caches
_SLOTS = 262_139  # a prime, for 4 MB


@dataclass(frozen=True)
class Candidate:
    pod: PodInfo
    in_memory: bool
    warmth: int  # the steps of the prompt that it has seen
    queue: int


def is_crowded(queue: int, shortest: int) -> bool:
    return queue > shortest + _SLACK + shortest // 4


def choose(candidates: Sequence[Candidate]) -> Candidate:
    shortest = min(candidate.queue for candidate in candidates)
    calm = (c for c in candidates if not is_crowded(c.queue, shortest))
    return min(calm, key=lambda c: (not c.in_memory, -c.warmth, c.queue))


def newcomer(digest: str, queues: Mapping[PodInfo, int]) -> PodInfo:
    """The pod to take one more copy. Routers that see much the same choose the same."""
    shortest = min(queues.values())
    calm = (pod for pod, queue in queues.items() if not is_crowded(queue, shortest))
    return max(calm, key=lambda pod: hashlib.sha256(f"{digest}{pod.name}".encode()).digest())


class Prefixes:
    """Where prompts were sent lately, as a guess at what the pods' KV caches hold.

    Its memory is fixed: each step of a prompt has one slot, and replaces whatever was there.
    """

    def __init__(self) -> None:
        self._keys = array("q", [0]) * _SLOTS
        self._pods: list[tuple[PodInfo, ...]] = [()] * _SLOTS

    def warmth(self, digest: str, prefixes: Sequence[int]) -> dict[PodInfo, int]:
        found: dict[PodInfo, int] = {}
        for steps, prefix in enumerate(prefixes, 1):
            if pods := self._get(hash((digest, prefix))):
                found |= dict.fromkeys(pods, steps)
        return found

    def remember(self, digest: str, prefixes: Sequence[int], pod: PodInfo) -> None:
        for prefix in prefixes:
            if pod not in (pods := self._get(key := hash((digest, prefix)))):
                self._keys[key % _SLOTS], self._pods[key % _SLOTS] = key, _shared(pod, *pods[:7])

    def _get(self, key: int) -> tuple[PodInfo, ...]:
        return self._pods[key % _SLOTS] if self._keys[key % _SLOTS] == key else ()


@functools.lru_cache(maxsize=4096)
def _shared(*pods: PodInfo) -> tuple[PodInfo, ...]:
    """One tuple for all the slots that have these pods."""
    return pods
