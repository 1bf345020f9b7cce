"""Which pod gets a request: one with the adapter in memory, then the prefix, then a short queue."""

import functools
import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafleet_fleet.cluster.state import PodInfo

_SLACK = 4  # how much longer a pod's queue may be before that outweighs its caches
_SLOTS = 262_139  # a prime, for 4 MB


@dataclass(frozen=True)
class Candidate:
    """What is known of a pod that could take a request."""

    pod: PodInfo
    in_memory: bool
    hits: int  # the blocks of the prompt that it has seen
    queue: int


def is_crowded(queue: int, shortest: int) -> bool:
    """Whether a queue is so much longer than the shortest that its pod's caches do not pay."""
    return queue > shortest + _SLACK + shortest // 4


def choose(candidates: Sequence[Candidate]) -> Candidate:
    """The best candidate among those that are not crowded."""
    shortest = min(candidate.queue for candidate in candidates)
    uncrowded = (c for c in candidates if not is_crowded(c.queue, shortest))
    return min(uncrowded, key=lambda c: (not c.in_memory, -c.hits, c.queue))


def choose_for_copy(digest: str, queues: Mapping[PodInfo, int]) -> PodInfo:
    """The pod to take one more copy. Routers that see similar queues choose the same one."""
    shortest = min(queues.values())
    uncrowded = (pod for pod, queue in queues.items() if not is_crowded(queue, shortest))
    return max(uncrowded, key=lambda pod: hashlib.sha256(f"{digest}{pod.name}".encode()).digest())


class PrefixTable:
    """Where prompts were sent lately, as a guess at what the pods' KV caches hold.

    Its memory is fixed: each block of a prompt has one slot, and replaces whatever was there.
    """

    def __init__(self) -> None:
        self._keys = array("q", [0]) * _SLOTS
        self._pods: list[tuple[PodInfo, ...]] = [()] * _SLOTS

    def hits(self, digest: str, prefixes: Sequence[int]) -> dict[PodInfo, int]:
        """For each pod that has seen the start of this prompt, how many of its blocks."""
        found: dict[PodInfo, int] = {}
        for blocks, prefix in enumerate(prefixes, 1):
            if pods := self._get(hash((digest, prefix))):
                found |= dict.fromkeys(pods, blocks)
        return found

    def remember(self, digest: str, prefixes: Sequence[int], pod: PodInfo) -> None:
        """Records that the prompt was sent to this pod."""
        for prefix in prefixes:
            if pod not in (pods := self._get(key := hash((digest, prefix)))):
                self._keys[key % _SLOTS], self._pods[key % _SLOTS] = key, _shared(pod, *pods[:7])

    def _get(self, key: int) -> tuple[PodInfo, ...]:
        return self._pods[key % _SLOTS] if self._keys[key % _SLOTS] == key else ()


@functools.lru_cache(maxsize=4096)
def _shared(*pods: PodInfo) -> tuple[PodInfo, ...]:
    """One tuple for all the slots that have these pods."""
    return pods
