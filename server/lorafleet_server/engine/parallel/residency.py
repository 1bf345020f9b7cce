"""Brings an adapter into every rank's arena, at the same offsets.

A load is done, or has failed, only once every rank has said so. The leader's scheduler therefore
sees it as it would on one device.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lorafleet_server.engine.ipc.rpc import Broadcast
from lorafleet_server.engine.parallel.group import Channels
from lorafleet_server.lora import binding
from lorafleet_server.lora.batch import Binding
from lorafleet_server.lora.binding import AdapterLayout, Offsets
from lorafleet_server.lora.residency import Residency, Resident
from lorafleet_server.models.interface import Model


@dataclass
class _JointLayout(AdapterLayout):
    """Room for each rank's tensors. They differ where a saved weight changes only some shards."""

    by_rank: list[AdapterLayout]


def _join(layouts: list[AdapterLayout]) -> _JointLayout:
    for name, first in layouts[0].modules.items():
        if first.squares is not None:  # DoRA's norms are of whole rows, which ranks may share
            modules = [layout.modules[name] for layout in layouts]
            total = torch.stack([m.squares for m in modules if m.squares is not None]).sum(0)
            for module in modules:
                module.squares = total
    joint = _JointLayout(layouts[0].header, {}, {}, layouts)
    for layout in layouts:
        for tensor, size in layout.sizes.items():
            joint.sizes[tensor] = max(size, joint.sizes.get(tensor, 0))
    return joint


class _RankResidency(Residency):
    def _fill_shard(
        self, digest: str, offsets: Offsets, path: Path, layout: AdapterLayout
    ) -> Binding:
        return super()._fill(digest, {key: offsets[key] for key in layout.sizes}, path, layout)


class LeaderResidency(_RankResidency):
    """Decides what is resident on all ranks, and has the followers load and drop it."""

    def __init__(
        self,
        model: Model,
        budget_bytes: int,
        slots: int,
        on_progress: Callable[[], None],
        cache_bytes: int,
        followers: Channels[Broadcast],
    ) -> None:
        super().__init__(model, budget_bytes, slots, on_progress, cache_bytes)
        self._followers = followers

    def _measure(self, digest: str, path: Path) -> AdapterLayout:
        self._verify(digest, path)
        others = self._followers.measures
        return _join(others.call_with(lambda: binding.measure(path, self._model), "measure", path))

    def _fill(self, digest: str, offsets: Offsets, path: Path, layout: AdapterLayout) -> Binding:
        assert isinstance(layout, _JointLayout)
        ours, *replace_rows = self._followers.fills.call_with(
            lambda: self._fill_shard(digest, offsets, path, layout.by_rank[0]),
            *("fill", digest, offsets, path, layout.by_rank),
        )
        # The leader chooses between a graph and an eager step for all.
        return replace(ours, replaces_rows=ours.replaces_rows or any(replace_rows))

    def _evict(self, digest: str) -> None:
        super()._evict(digest)
        # On the thread that fills, so that it comes after this fill and before the digest's next.
        self._filler.submit(self._followers.fills.call_with, lambda: None, "forget", digest)


class FollowerResidency(_RankResidency):
    """Holds the adapters that the leader tells it to, where it is told to."""

    def __init__(
        self, model: Model, budget_bytes: int, slots: int, cache_bytes: int, rank: int
    ) -> None:
        super().__init__(model, budget_bytes, slots, lambda: None, cache_bytes)
        self._rank = rank
        self._by_slot: dict[int, Resident] = {}  # whose rows each slot of the tables has

    def measure(self, path: Path) -> AdapterLayout:
        """The room that this rank's part of an adapter needs."""
        return binding.measure(path, self._model)

    def fill(self, digest: str, offsets: Offsets, path: Path, by_rank: list[AdapterLayout]) -> bool:
        """Copies this rank's part of an adapter into the arena. Returns its `replaces_rows`."""
        filled: Future[Binding] = Future()
        filled.set_result(self._fill_shard(digest, offsets, path, by_rank[self._rank]))
        self.residents[digest] = Resident([], [], filled)
        return filled.result().replaces_rows

    def forget(self, digest: str) -> None:
        """Drops an adapter that the leader has evicted."""
        self.residents.pop(digest, None)  # its fill may have failed, or never begun

    def assign_slots(self, slots: Mapping[str, int]) -> None:
        """Gives a step's adapters the slots that they have on the leader."""
        for digest, slot in slots.items():
            resident = self.residents[digest]
            if resident.slot != slot or self._by_slot.get(slot) is not resident:
                resident.slot, resident.in_tables, self._by_slot[slot] = slot, False, resident
                self.is_ready(digest)
