"""What every rank does to start: it loads its shard, and joins the others for all-reduces."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor, distributed

from lorafleet_server.engine.core import load
from lorafleet_server.engine.parallel.watchdog import STARTING_SECONDS
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.interface import ShardedModel
from lorafleet_server.models.spec import BaseFiles, ModelError

End = TypeVar("End")


@dataclass(frozen=True)
class Channels(Generic[End]):
    """The leader's links to a follower: one for each of its threads, so no load delays a step."""

    steps: End
    measures: End
    fills: End


@dataclass(frozen=True)
class Rank:
    """One process's place in the group."""

    number: int
    base: BaseFiles
    settings: EngineSettings  # with the device and the dtype that the leader chose
    rendezvous: Path  # a folder that only this user can open

    def load(self) -> ShardedModel:
        """Loads this rank's shard of the base."""
        model = load(self.base, self.settings, self.number)
        assert isinstance(model, ShardedModel)
        return model

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums a tensor over all ranks, in place."""
        distributed.all_reduce(tensor)

    def on_all_ranks(self, is_true: bool) -> bool:
        """Whether what is true or false on this rank is true on every one. All must ask."""
        self.all_reduce(against := torch.tensor([int(not is_true)], device=self._device))
        return not against.item()

    @torch.inference_mode()
    def share(self, ids: Tensor | int) -> Tensor:
        """Gives every rank the leader's token ids, on the device. A follower passes their count."""
        if isinstance(ids, int):
            ids = torch.zeros(ids, dtype=torch.int64, device=self._device)
        self.all_reduce(ids)
        return ids

    def fence(self) -> Callable[[], None] | None:
        """A function that sleeps until the device has done what it has been given so far.

        None on a CPU, which has done so already.
        """
        if self._device != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event.synchronize

    @property
    def _device(self) -> str:
        return "cuda" if self.settings.device == "cuda" else "cpu"

    def join(self) -> None:
        """Joins the process group, on loopback only: NCCL and Gloo authenticate no peer."""
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.pop("NCCL_COMM_ID", None)
        # Many hosts and containers offer NVLink's multicast and cannot bind it, which ends a start.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        os.environ.update(
            GLOO_SOCKET_IFNAME=loopback,
            NCCL_SOCKET_IFNAME=f"={loopback}",
            NCCL_NET="Socket",  # GPUs of one machine still talk directly, or in shared memory
            NCCL_RAS_ENABLE="0",  # its port is fixed, and nothing here reads it
        )
        on_gpus, size = self.settings.device == "cuda", self.settings.tensor_parallel_size
        store = distributed.FileStore(str(self.rendezvous / "store"), size)  # type: ignore[attr-defined]
        distributed.init_process_group(
            "nccl" if on_gpus else "gloo",
            store=store,
            rank=self.number,
            world_size=size,
            # For the start. After that the watchdog fires first, and says what happened.
            timeout=timedelta(seconds=self.settings.distributed_timeout_seconds + STARTING_SECONDS),
            device_id=torch.device("cuda", 0) if on_gpus else None,
        )
        # NCCL takes its memory at the first sum, which must come before the budget is made.
        ones = torch.ones(1 << 20, device=self.settings.device)
        self.all_reduce(ones)
        if not ones.eq(size).all():
            raise ModelError("the ranks' all-reduce gives wrong sums. Try NCCL_P2P_DISABLE=1.")


def visible_devices(listed: str | None, count: int, rank: int) -> str:
    """CUDA_VISIBLE_DEVICES with the rank's own GPU first, which makes it every thread's default.

    The others stay in the list, so that NCCL can reach them directly.
    """
    devices = listed.split(",")[:count] if listed else [str(number) for number in range(count)]
    return ",".join(devices[rank:] + devices[:rank])
