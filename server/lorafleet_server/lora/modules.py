"""The modules that an adapter may change, and what binding asks of each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lorafleet_adapters.artifact import Header
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_kernels.experts.choose import choose_expert_kernels
from lorafleet_kernels.experts.interface import ExpertKernels
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.transfer import staged
from lorafleet_server.lora.artifact_file import ArtifactFile

# The tensors of a module in the kernels' tables: see `LoraWeights`.
A, B, AFFINE = "a", "b", "affine"


@dataclass
class SavedModule:
    """What an artifact has for one module."""

    name: str
    header: Header
    file: ArtifactFile

    @functools.cached_property
    def parts(self) -> dict[str, Tensor]:
        """Its tensors. Their shapes alone, in `header`, are cheaper."""
        return self.file.parts(self.name)


class TableEntry(NamedTuple):
    """An adapter's entry in `LoraWeights.places`, with its tensors' names for their offsets."""

    a: str
    b: str
    rank: int
    last: str  # an affine, or the directory of stacked experts


@dataclass
class ModuleLayout:
    """What one module of an adapter needs of the arena."""

    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by the module's name for each
    rank: int = 0  # of A and B, if they go into the kernels' tables
    # For a module that is several in those tables: its entries, by their names in `numbered`.
    entries: dict[str, TableEntry] = field(default_factory=dict)
    replaced_rows: Tensor | None = None  # the ids of the rows that differ from the base's
    # For DoRA on a module whose inputs are sharded: this rank's `Change.squares`, then their sum.
    squares: Tensor | None = None


@dataclass
class Room:
    """The parts of the arena that one module of an adapter was given."""

    module: str
    places: dict[str, Tensor]  # by the names in its layout's `sizes`

    def put(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a tensor into its place, and returns it as it lies there."""
        place = self.places[name].view(dtype or tensor.dtype)[: tensor.numel()].view(tensor.shape)
        tensor = staged(tensor, place.device, place.dtype)
        place.copy_(tensor, non_blocking=True)
        held = tensor if tensor.dtype == place.dtype else place  # the host's needs no waiting for
        if place.dtype == torch.float16 and not held.isfinite().all():
            message = f"{self.module} has values too large for float16. Use another --dtype."
            raise Refusal(Reason.LOAD_FAILED, message)
        return place


class Adaptable(Protocol):
    """A module that holds weights. Both calls run beside the engine's steps, on other threads."""

    def measure(self, saved: SavedModule) -> ModuleLayout:
        """Says what room the adapter needs. Saved weights that equal the base's need none."""

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> object | None:
        """Fills the room. Returns the override that it wants back with the adapter's tokens."""


class Modules:
    """A model's adaptable modules, by canonical name. Layers add themselves as they are built."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.by_name: dict[str, Adaptable] = {}
        # [outputs, inputs] of those in the kernels' tables, in the order of their numbers there.
        self.numbered: dict[str, Sequence[int]] = {}
        self.norms: dict[str, Tensor] = {}  # the native ones' gains, in the order of their numbers
        self.nbytes = 0  # of the matrices that the layers have packed

    @functools.cached_property
    def expert_kernels(self) -> ExpertKernels:
        """Chosen when a layer first asks, so that a model with no experts does not test them."""
        return choose_expert_kernels(self.kernels)
