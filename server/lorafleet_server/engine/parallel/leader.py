"""Rank 0's engine, which is the usual one, but that every rank runs each of its batches."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.parallel.group import Member
from lorafleet_server.engine.parallel.lanes import Lane, Lanes
from lorafleet_server.engine.parallel.loads import LeaderResidency
from lorafleet_server.engine.parallel.mirror import BatchWriter
from lorafleet_server.engine.parallel.watch import JOINING, STEP, Task
from lorafleet_server.engine.request import Token
from lorafleet_server.engine.scheduling.scheduler import Batch
from lorafleet_server.engine.scheduling.sequence import Sequence


class Leader(Engine):
    """`guard` surrounds all-reduces. Ranks that fail within those can never be in step again."""

    def __init__(
        self,
        member: Member,
        lanes: Lanes[Lane],
        guard: Callable[[Task], AbstractContextManager[object]],
        on_loaded: Callable[[], None],
    ) -> None:
        self._lane = lane = lanes.steps
        self._guard = guard
        self._batches = BatchWriter()
        # All load before any joins, so that one rank's refusal leaves no other waiting for it.
        model = lane.together(member.load, "load")[0]
        with guard(JOINING):  # NCCL's start has no time limit of its own
            lane.call("join")
            member.join()
            lane.results()
        sizes = _least(lane.together(lambda: budget.plan(model, member.settings), "plan"))
        lane.call("build", sizes)
        residency = functools.partial(LeaderResidency, lanes=lanes)
        super().__init__(model, member.settings, on_loaded, sizes=sizes, residency=residency)
        lane.results()
        model.connect(member.all_reduce)

    def _run(self, batch: Batch) -> dict[Sequence, Token | None]:
        digests = filter(None, (sequence.request.adapter for sequence in batch))
        slots = {digest: self.adapters.residents[digest].slot for digest in digests}
        with self._guard(STEP):
            self._lane.call("step", self._batches.write(batch), slots)
            tokens = super()._run(batch)
            self._lane.results()  # after which no rank reads pages that the next step may give away
        return tokens


def _least(budgets: list[budget.Budget]) -> budget.Budget:
    """Block numbers and offsets are the leader's, so they must exist on every rank."""
    return budget.Budget(*map(min, *map(dataclasses.astuple, budgets)))
