"""Brings an adapter into every rank's arena, at the same offsets.

A load is done, or has failed, only once every rank has said so. The leader's scheduler therefore
sees it as it would on one device.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lorafleet_server.engine.parallel.lanes import Lane, Lanes
from lorafleet_server.lora import binding as bind
from lorafleet_server.lora.batch import Binding
from lorafleet_server.lora.binding import Layout
from lorafleet_server.lora.residency import Residency, Resident
from lorafleet_server.models.interface import Model


@dataclass
class _Joint(Layout):
    """It has room for each rank's pieces. Those differ where saved weights change only some."""

    by_rank: list[Layout] = field(default_factory=list)


def _join(layouts: list[Layout]) -> _Joint:
    for name, first in layouts[0].modules.items():
        if first.squares is not None:
            modules = [layout.modules[name] for layout in layouts]
            total = torch.stack([m.squares for m in modules if m.squares is not None]).sum(0)
            for module in modules:
                module.squares = total
    joint = _Joint(layouts[0].header, {}, {}, layouts)
    for layout in layouts:
        for piece, size in layout.sizes.items():
            joint.sizes[piece] = max(size, joint.sizes.get(piece, 0))
    return joint


class _RankResidency(Residency):
    def _fill_own(self, digest: str, offsets: bind.Offsets, path: Path, own: Layout) -> Binding:
        return super()._fill(digest, {piece: offsets[piece] for piece in own.sizes}, path, own)


class LeaderResidency(_RankResidency):
    def __init__(
        self,
        model: Model,
        budget_bytes: int,
        slots: int,
        on_progress: Callable[[], None],
        lanes: Lanes[Lane],
    ) -> None:
        super().__init__(model, budget_bytes, slots, on_progress)
        self._lanes = lanes

    def _measure(self, digest: str, path: Path) -> Layout:
        self._verify(digest, path)
        lane = self._lanes.measures
        return _join(lane.together(lambda: bind.measure(path, self._model), "measure", path))

    def _fill(self, digest: str, offsets: bind.Offsets, path: Path, layout: Layout) -> Binding:
        assert isinstance(layout, _Joint)
        return self._lanes.fills.together(
            lambda: self._fill_own(digest, offsets, path, layout.by_rank[0]),
            *("fill", digest, offsets, path, layout.by_rank),
        )[0]

    def _evict(self, digest: str) -> None:
        super()._evict(digest)
        # On the thread that fills, so that it comes after this fill and before the digest's next.
        self._filler.submit(self._lanes.fills.together, lambda: None, "forget", digest)


class FollowerResidency(_RankResidency):
    """It holds what it is told to, where it is told to."""

    rank: int

    def __init__(
        self, model: Model, budget_bytes: int, slots: int, on_progress: Callable[[], None]
    ) -> None:
        super().__init__(model, budget_bytes, slots, on_progress)
        self._seated: dict[int, Resident] = {}  # whose rows each slot of the tables has

    def measure(self, path: Path) -> Layout:
        return bind.measure(path, self._model)

    def fill(self, digest: str, offsets: bind.Offsets, path: Path, by_rank: list[Layout]) -> None:
        bound: Future[Binding] = Future()
        bound.set_result(self._fill_own(digest, offsets, path, by_rank[self.rank]))
        self.residents[digest] = Resident([], [], bound)

    def forget(self, digest: str) -> None:
        self.residents.pop(digest, None)  # its fill may have failed, or never begun

    def seat(self, slots: Mapping[str, int]) -> None:
        """Gives a step's adapters the slots that they have on the leader."""
        for digest, slot in slots.items():
            resident = self.residents[digest]
            if resident.slot != slot or self._seated.get(slot) is not resident:
                resident.slot, resident.in_tables, self._seated[slot] = slot, False, resident
                self.is_ready(digest)
