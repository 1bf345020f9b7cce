"""The process of a rank other than 0. It runs the leader's steps on its own shard."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

from lorafleet_fleet import logs
from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.execution.model_runner import ModelRunner, StepPlan
from lorafleet_server.engine.ipc.rpc import Channel
from lorafleet_server.engine.parallel.group import Channels, Rank
from lorafleet_server.engine.parallel.residency import FollowerResidency
from lorafleet_server.engine.parallel.watchdog import Fault, Watchdog

log = logging.getLogger("lorafleet_server.engine.parallel")


class Follower:
    """Serves the leader, which calls these methods in the order in which they are written.

    `fail` is given an error that has left the other ranks waiting. It must not return.
    """

    def __init__(
        self, rank: Rank, channels: Channels[Channel], fail: Callable[[Exception], None]
    ) -> None:
        self._rank = rank
        self._channels = channels
        self._fail = fail

    def load(self) -> None:
        """Loads this rank's shard."""
        self._model = self._rank.load()

    def join(self) -> None:
        """Joins the process group."""
        with self._collective():
            self._rank.join()

    def plan(self) -> budget.Budget:
        """The sizes that this rank has room for."""
        return budget.plan(self._model, self._rank.settings)

    def build(self, sizes: budget.Budget) -> None:
        """Allocates the cache and the arena, and starts to serve adapters' loads."""
        model, rank = self._model, self._rank
        slots = rank.settings.adapter_slots
        self._adapters = FollowerResidency(
            model, sizes.adapter_bytes, slots, sizes.cache_bytes, rank.number
        )
        self._model_runner = ModelRunner(model, self._adapters, sizes, rank.settings)
        model.connect(rank.all_reduce)
        for channel in (self._channels.measures, self._channels.fills):
            threading.Thread(target=channel.serve, args=(self._adapters,), daemon=True).start()

    def capture(self) -> None:
        """Captures the graphs, in step with the other ranks."""
        with self._collective():
            self._model_runner.capture(self._rank.on_all_ranks)

    def step(
        self, plan: StepPlan, sampled: int, slots: Mapping[str, int], forgotten: list[int]
    ) -> None:
        """Launches a step, once it has dropped what it holds of the `forgotten` sequences.

        `sampled` is how many token ids the leader has for it on the device.
        """
        with self._collective():
            for request_id in forgotten:
                self._model_runner.forget(request_id)
            self._adapters.assign_slots(slots)
            self._model_runner.execute(plan, self._rank.share(sampled) if sampled else None)

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the others wait in an all-reduce, and would read no reply
            self._fail(error)


def main(heartbeat: socket.socket, channels: Channels[Channel]) -> None:
    """Serves the leader until it has gone, and ends it if it has frozen."""
    leader = os.getppid()
    rank: Rank = channels.steps.receive()

    def leave() -> NoReturn:
        shutil.rmtree(rank.rendezvous, ignore_errors=True)  # a leader that was killed cannot
        os._exit(1)

    def on_fault(fault: Fault) -> None:
        # The pod notices only the leader's exit.
        if not fault.has_exited and os.getppid() == leader:
            log.error("Stopping: %s.", fault.what)
            with contextlib.suppress(ProcessLookupError):
                os.kill(leader, signal.SIGKILL)
        leave()

    def fail(error: Exception) -> None:
        log.error("Rank %d has failed.", rank.number, exc_info=error)
        leave()

    Watchdog({0: heartbeat}, rank.settings.distributed_timeout_seconds).start(on_fault)
    channels.steps.serve(Follower(rank, channels, fail))
    leave()


if __name__ == "__main__":
    # It ignores the signals that go to the whole process group, as it inherits from the leader.
    sys.setswitchinterval(float(sys.argv[1]))
    logs.configure()
    heartbeat, *others = (socket.socket(fileno=int(number)) for number in sys.argv[2:])
    with contextlib.suppress(ConnectionError):
        main(heartbeat, Channels(*map(Channel, others)))
