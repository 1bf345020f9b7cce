"""How the leader calls its followers: pickles, on private socket pairs.

Each of the leader's threads has a lane to a thread of each follower, so no load delays a step.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models.spec import ModelError

T = TypeVar("T")
End = TypeVar("End")


@dataclass(frozen=True)
class Lanes(Generic[End]):
    steps: End
    measures: End
    fills: End


class _Reply(NamedTuple):
    value: Any
    error: Exception | None = None


class Lane:
    """The leader's end. `links` are in the order of the followers' ranks."""

    def __init__(self, links: Sequence[Connection]) -> None:
        self._links = links

    def call(self, method: str, *arguments: object) -> None:
        """Starts it on each follower. `results` must come before the next call."""
        message = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        for link in self._links:
            link.send_bytes(message)

    def results(self) -> list[Any]:
        """Waits for all, and only then raises what any of them raised."""
        replies: list[_Reply] = [pickle.loads(link.recv_bytes()) for link in self._links]
        for reply in replies:
            if reply.error:
                raise reply.error
        return [reply.value for reply in replies]

    def together(self, own: Callable[[], T], method: str, *arguments: object) -> list[T]:
        """Each rank's result. It is for work with no all-reduce, which any rank may fail alone."""
        self.call(method, *arguments)
        try:
            result = own()
        finally:
            others = self.results()
        return [result, *others]


def serve(link: Connection, follower: object) -> None:
    """A follower's end. It returns when the leader has gone."""
    try:
        while True:
            method, arguments = pickle.loads(link.recv_bytes())
            try:
                reply = _Reply(getattr(follower, method)(*arguments))
            except (Refusal, ModelError) as error:
                reply = _Reply(None, error)
            except Exception as error:  # which may not survive pickling
                reply = _Reply(None, RuntimeError(f"{type(error).__name__}: {error}"))
            link.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
    except (EOFError, ConnectionError):
        return
