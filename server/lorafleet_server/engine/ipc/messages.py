"""The messages between a pod's two processes: pickles behind a length, on a private socket pair."""

import pickle
import struct
from collections import Counter
from dataclasses import dataclass, replace

from lorafleet_server.engine.request import Failure, Limits, Output, Processors, Request, Stats
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.spec import BaseFiles

LENGTH = struct.Struct("!I")


@dataclass(frozen=True)
class Start:
    base: BaseFiles
    settings: EngineSettings


@dataclass(frozen=True)
class Started:
    limits: Limits
    stats: Stats


@dataclass(frozen=True)
class Stepped:
    outputs: list[Output | Failure]
    stats: Stats
    in_memory: frozenset[str] | None  # the adapters' digests, if they have changed


@dataclass(frozen=True)
class Mask:
    request: int
    bits: bytes  # one for each token that may come next


@dataclass(frozen=True)
class Submit:
    request: Request
    key: int | None = None  # of its processors, which only their first user carries


@dataclass(frozen=True)
class Forget:
    key: int  # of processors whose last user has ended


class SharedProcessors:
    """A config's token lists may be large, so they cross once for all the requests that use them.

    Each end has one of these. The API's packs a request, and says when the engine's may forget.
    """

    def __init__(self) -> None:
        self._users: Counter[Processors] = Counter()  # at the API's end
        self._kept: dict[int, Processors] = {}  # at the engine's

    def pack(self, request: Request) -> Submit:
        if not (own := request.sampling.processors):
            return Submit(request)
        self._users[own] += 1
        return Submit(request if self._users[own] == 1 else _with(request, None), id(own))

    def release(self, request: Request) -> Forget | None:
        if not (own := request.sampling.processors):
            return None
        self._users[own] -= 1
        if self._users[own]:
            return None
        del self._users[own]
        return Forget(id(own))

    def unpack(self, message: Submit) -> Request:
        if message.key is None:
            return message.request
        if own := message.request.sampling.processors:
            self._kept[message.key] = own
        return _with(message.request, self._kept[message.key])

    def forget(self, message: Forget) -> None:
        del self._kept[message.key]


def _with(request: Request, processors: Processors | None) -> Request:
    return replace(request, sampling=replace(request.sampling, processors=processors))


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
