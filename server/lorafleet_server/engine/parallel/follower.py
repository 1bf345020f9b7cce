"""The process of a rank other than 0. It runs the leader's batches on its own shard."""

import contextlib
import logging
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import NoReturn

from lorafleet_fleet import logs
from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.parallel.group import Member
from lorafleet_server.engine.parallel.lanes import Lanes, serve
from lorafleet_server.engine.parallel.loads import FollowerResidency
from lorafleet_server.engine.parallel.mirror import BatchReader, Entry
from lorafleet_server.engine.parallel.watch import Fault, Watch

log = logging.getLogger("lorafleet_server.engine.parallel")


class Follower:
    """The leader calls its methods in their order here. `fail` does not return."""

    def __init__(
        self, member: Member, links: Lanes[Connection], fail: Callable[[Exception], None]
    ) -> None:
        self._member = member
        self._links = links
        self._fail = fail
        self._batches = BatchReader()

    def load(self) -> None:
        self._model = self._member.load()

    def join(self) -> None:
        with self._awaited():
            self._member.join()

    def plan(self) -> budget.Budget:
        return budget.plan(self._model, self._member.settings)

    def build(self, sizes: budget.Budget) -> None:
        settings = self._member.settings
        engine = Engine(self._model, settings, sizes=sizes, residency=FollowerResidency)
        assert isinstance(engine.adapters, FollowerResidency)
        engine.adapters.rank = self._member.rank
        self._model.connect(self._member.all_reduce)
        self._runner, self._adapters = engine.runner, engine.adapters
        for link in (self._links.measures, self._links.fills):
            threading.Thread(target=serve, args=(link, self._adapters), daemon=True).start()

    def step(self, entries: list[Entry], slots: Mapping[str, int]) -> None:
        with self._awaited():
            self._adapters.seat(slots)
            self._runner.run(self._batches.read(entries))

    @contextlib.contextmanager
    def _awaited(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the others wait in an all-reduce, and would read no reply
            self._fail(error)


def main(pulse: socket.socket, links: Lanes[Connection]) -> None:
    leader = os.getppid()
    member: Member = pickle.loads(links.steps.recv_bytes())

    def leave() -> NoReturn:
        shutil.rmtree(member.meeting, ignore_errors=True)  # a leader that was killed cannot
        os._exit(1)

    def lost(fault: Fault) -> None:
        # The pod notices only the leader's exit.
        if not fault.has_exited and os.getppid() == leader:
            log.error("Stopping: %s.", fault.what)
            with contextlib.suppress(ProcessLookupError):
                os.kill(leader, signal.SIGKILL)
        leave()

    def fail(error: Exception) -> None:
        log.error("Rank %d has failed.", member.rank, exc_info=error)
        leave()

    Watch({0: pulse}, member.settings.distributed_timeout_seconds).start(lost)
    serve(links.steps, Follower(member, links, fail))
    leave()


if __name__ == "__main__":
    # It inherits the leader's deafness to the signals that go to the whole group.
    sys.setswitchinterval(float(sys.argv[1]))
    logs.configure()
    pulse, *others = map(int, sys.argv[2:])
    with contextlib.suppress(EOFError):
        main(socket.socket(fileno=pulse), Lanes(*map(Connection, others)))
