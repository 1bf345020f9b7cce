"""Rank 0's engine. It is the usual one, except that every rank runs each step and each load."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from torch import Tensor

from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.execution.model_runner import ModelRunner
from lorafleet_server.engine.ipc.rpc import Broadcast
from lorafleet_server.engine.parallel.group import Channels, Rank
from lorafleet_server.engine.parallel.residency import LeaderResidency
from lorafleet_server.engine.parallel.watchdog import CAPTURING, JOINING, STEP, Task
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora.residency import Residency
from lorafleet_server.models.batch import Span
from lorafleet_server.models.interface import ShardedModel

# Surrounds work with all-reduces, and ends every rank if it fails or hangs: they could never get
# back in step.
Guard = Callable[[Task], AbstractContextManager[object]]


def start_leader(
    rank: Rank,
    followers: Channels[Broadcast],
    guard: Guard,
    on_loaded: Callable[[], None],
    overlap: bool | None = None,
) -> Engine:
    """Takes every rank through its start, and returns the engine that leads them."""
    main = followers.steps
    # All load before any joins, so that one rank's refusal leaves no other waiting for it.
    model = main.call_with(rank.load, "load")[0]
    with guard(JOINING):  # NCCL's start has no time limit of its own
        main.call("join")
        rank.join()
        main.results()
    budgets = main.call_with(lambda: budget.plan(model, rank.settings), "plan")
    # Block numbers and offsets are the leader's, so they must exist on every rank.
    least = budget.Budget(*map(min, *map(dataclasses.astuple, budgets)))
    main.call("build", least)
    return Engine(
        model,
        rank.settings,
        on_loaded,
        overlap=overlap,
        budget=least,
        residency=functools.partial(LeaderResidency, followers=followers),
        model_runner=functools.partial(_LeaderModelRunner, rank=rank, followers=main, guard=guard),
    )


class _LeaderModelRunner(ModelRunner):
    def __init__(
        self,
        model: ShardedModel,
        adapters: Residency,
        sizes: budget.Budget,
        settings: EngineSettings,
        rank: Rank,
        followers: Broadcast,
        guard: Guard,
    ) -> None:
        super().__init__(model, adapters, sizes, settings)
        self._rank = rank
        self._followers = followers
        self._guard = guard
        self._forgotten: list[int] = []  # which the followers hear of with the next step
        self._waiter = ThreadPoolExecutor(1, "steps")
        followers.results()  # they have built their runners meanwhile
        model.connect(rank.all_reduce)
        with guard(CAPTURING):
            followers.call("capture")
            self.capture(rank.on_all_ranks)
            followers.results()

    def run(self, spans: Sequence[Span], sampled: Tensor | None = None) -> Tensor:
        slots = {s.adapter: self._adapters.find(s.adapter)[0] for s in spans if s.adapter}
        forgotten, self._forgotten = self._forgotten, []
        plan = self.plan(spans)._replace(spans=[span._replace(blocks=()) for span in spans])
        with self._guard(STEP):
            count = 0 if sampled is None else len(sampled)
            self._followers.call("step", plan, count, slots, forgotten)
            logits = self.execute(plan, None if sampled is None else self._rank.share(sampled))
            self._followers.results()
        if fence := self._rank.fence():
            self._waiter.submit(self._wait, fence)
        return logits

    def _wait(self, fence: Callable[[], None]) -> None:
        """Runs on another thread, so that a GPU that hangs does so within the guard."""
        with self._guard(STEP):
            fence()

    def forget(self, request_id: int) -> None:
        super().forget(request_id)
        self._forgotten.append(request_id)
