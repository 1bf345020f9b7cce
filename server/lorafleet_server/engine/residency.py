"""Which adapters are in the arena. The least recently used goes first, and never one in use."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_kernels.tables import LoraWeights
from lorafleet_server.engine import bind
from lorafleet_server.engine.arena import Arena, paged
from lorafleet_server.models.decoder import Decoder


@dataclass
class Resident:
    sizes: list[int]
    offsets: list[int]
    places: Tensor  # this adapter's rows of the kernels' tables
    scales: Tensor
    max_rank: int
    filled: Future[None]
    users: int = 0
    slot: int = -1  # held only while in use, so the tables do not limit what is resident


class Residency:
    def __init__(
        self, decoder: Decoder, budget_bytes: int, slots: int, on_filled: Callable[[], None]
    ) -> None:
        device, dtype = decoder.kernels.device, decoder.kernels.dtype
        self._decoder = decoder
        self._on_filled = on_filled
        self._arena = Arena(budget_bytes // dtype.itemsize)
        self.weights = LoraWeights(
            torch.empty(self._arena.capacity, dtype=dtype, device=device),
            torch.zeros(slots, len(decoder.linears), 3, dtype=torch.int64, device=device),
            torch.zeros(slots, len(decoder.linears), device=device),
        )
        self._free_slots = list(range(slots))
        self._paths: dict[str, Path] = {}
        self.residents: OrderedDict[str, Resident] = OrderedDict()  # least recently used first
        # One thread, so pages freed in mid-fill are safe to reuse: the next fill comes after.
        self._filler = ThreadPoolExecutor(1, "fill")

    @property
    def used_bytes(self) -> int:
        return (self._arena.capacity - self._arena.free) * self.weights.arena.itemsize

    def add(self, digest: str, path: Path) -> None:
        self._paths[digest] = path

    def remove(self, digest: str) -> None:
        self._paths.pop(digest, None)
        if digest in self.residents:
            self._evict(digest)

    def acquire(self, digest: str) -> bool:
        """Holds the adapter until `release`, loading it if need be. False: no room just now."""
        resident = self.residents.get(digest)
        if resident is None or not resident.users:
            if not self._free_slots or not (resident := resident or self._admit(digest)):
                return False
            resident.slot = self._free_slots.pop()
            self.weights.places[resident.slot] = resident.places
            self.weights.scales[resident.slot] = resident.scales
        resident.users += 1
        return True

    def is_ready(self, digest: str) -> bool:
        """For a held adapter. Raises what its load raised."""
        filled = self.residents[digest].filled
        if not filled.done():
            return False
        filled.result()
        return True

    def release(self, digest: str) -> None:
        resident = self.residents[digest]
        resident.users -= 1
        self.residents.move_to_end(digest)
        if not resident.users:
            self._free_slots.append(resident.slot)
            if resident.filled.done() and resident.filled.exception():
                self._evict(digest)

    def _admit(self, digest: str) -> Resident | None:
        if digest not in self._paths:
            raise Refusal(Reason.LOAD_FAILED, f"{digest} is not loaded.")
        layout = bind.read_layout(self._paths[digest], self._decoder)
        offsets = self._make_room(layout.sizes)
        if offsets is None:
            return None
        numbers = [self._decoder.module_numbers[module] for module in layout.modules]
        places = torch.zeros(self.weights.places.shape[1:], dtype=torch.int64)
        scales = torch.zeros(len(places))
        places[numbers] = torch.tensor([offsets[::2], offsets[1::2], layout.ranks]).long().T
        scales[numbers] = torch.tensor(layout.scales)
        filled = self._filler.submit(
            bind.fill, self.weights.arena, offsets, self._paths[digest], layout, self._decoder
        )
        filled.add_done_callback(lambda _: self._on_filled())
        resident = Resident(layout.sizes, offsets, places, scales, max([1, *layout.ranks]), filled)
        self.residents[digest] = resident
        return resident

    def _make_room(self, sizes: list[int]) -> list[int] | None:
        needed, itemsize = sum(map(paged, sizes)), self.weights.arena.itemsize
        if needed > self._arena.capacity:
            raise Refusal(
                Reason.TOO_LARGE,
                f"the adapter takes {needed * itemsize:,} bytes of memory, and the pod has "
                f"{self._arena.capacity * itemsize:,} for adapters. Raise --adapter-memory-bytes.",
            )
        held = sum(sum(map(paged, r.sizes)) for r in self.residents.values() if r.users)
        if needed > self._arena.capacity - held:
            return None
        idle = iter([digest for digest, resident in self.residents.items() if not resident.users])
        while needed > self._arena.free or (offsets := self._arena.allocate(sizes)) is None:
            if (oldest := next(idle, None)) is None:
                return None
            self._evict(oldest)
        return offsets

    def _evict(self, digest: str) -> None:
        resident = self.residents.pop(digest)
        resident.filled.cancel()
        self._arena.release(resident.offsets, resident.sizes)
