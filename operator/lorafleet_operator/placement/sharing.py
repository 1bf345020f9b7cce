"""Keeps the cost of an artifact that many objects share in step with their number."""

import asyncio
from collections.abc import Iterable

from lorafleet_fleet.admin.messages import Route
from lorafleet_operator.index import Register
from lorafleet_operator.work_queue import Agenda
from lorafleet_operator.world import World

_FEW = 16  # objects, for which a digest is placed at every change
_REST_SECONDS = 0.002  # for each object, since placing a digest reads them all


class Sharing:
    def __init__(self, register: Register, agenda: Agenda) -> None:
        self._register = register
        self._agenda = agenda
        self._resting: dict[str, bool] = {}  # by digest, whether it has changed meanwhile
        self._states: dict[str, int] = {}

    def due(self, digests: Iterable[str]) -> list[str]:
        """Those to place now. The others are woken again when their rest ends."""
        due = []
        for digest in digests:
            if digest in self._resting:
                self._resting[digest] = True
                continue
            due.append(digest)
            if (users := len(self._register.users(digest))) > _FEW:
                self._resting[digest] = False
                seconds = min(users * _REST_SECONDS, 5)
                asyncio.get_running_loop().call_later(seconds, self._end_rest, digest)
        return due

    def concerned(self, digest: str, world: World) -> Iterable[str]:
        """Its objects, if anything that their status shows of it has changed."""
        if not (users := self._register.users(digest)):
            self._states.pop(digest, None)
            return ()
        states = []
        for name, pool in world.pools.items():
            route = Route(pool=name, digest=digest)
            trouble = str(world.troubles.get(route))
            copies = tuple(len(pods.holders(digest)) for pods in (pool, *pool.other_bases.values()))
            states.append((copies, trouble, route in world.overdue))
        before, self._states[digest] = self._states.get(digest), hash(tuple(states))
        return users if before != self._states[digest] else ()

    def _end_rest(self, digest: str) -> None:
        if self._resting.pop(digest):
            self._agenda.wake_digest(digest)
