"""The messages between a pod's two processes: pickles behind a length, on a private socket pair."""

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path

from lorafleet_server.engine.request import Failure, Limits, Output, Stats
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.config import ModelConfig

LENGTH = struct.Struct("!I")


@dataclass(frozen=True)
class Start:
    config: ModelConfig
    folder: Path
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


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
