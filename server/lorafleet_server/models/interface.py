"""All that the engine knows of a base model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import NO_WINDOW, KVCache
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.spec import ModelSpec


@dataclass(frozen=True)
class PagedSpec:
    """A layer's keys and values, in blocks. A window frees the blocks that it has passed.

    Layers may share tensors, so each must read only the blocks that its own table names, and none
    before its window.
    """

    kv_heads: int
    head_dim: int
    window: int = NO_WINDOW


@dataclass(frozen=True)
class SharedSpec:
    """A layer that stores nothing, and is given an earlier paged layer's cache and tables.

    Its window must be no wider than that layer's.
    """

    layer: int


@dataclass(frozen=True)
class RecurrentSpec:
    """A state of fixed size, in slots that `ForwardBatch.recurrent` names.

    The layer's cache is a contiguous fp32 tensor [slots, *shape] for each of the shapes.
    """

    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class StateSpec:
    """What a layer keeps for each sequence in a form of its own, such as transformers' caches.

    It cannot be shared or wound back. So each token is computed once, and a span that starts at
    position 0 starts afresh.
    """

    sequence_bytes: int
    token_bytes: int = 0


CacheSpec = PagedSpec | SharedSpec | RecurrentSpec | StateSpec
State = dict[int, Any]  # by sequence. The layer fills it, and the engine drops what has ended.
LayerCache = KVCache | tuple[Tensor, ...] | State
Cache = Sequence[LayerCache]  # one for each of the model's `cache_specs()`


class Model(Protocol):
    """A base model with its weights loaded, which runs all of a step's tokens as one batch."""

    spec: ModelSpec
    kernels: Kernels
    modules: Modules  # those that an adapter may change, each of which binds its own part of one
    implementation: str  # for the log and the metrics
    ranks: int  # how many processes share it
    capturable: bool  # whether it is a `CapturableModel`

    @property
    def nbytes(self) -> int:
        """The memory that its weights take in this process."""

    def cache_specs(self) -> Sequence[CacheSpec]:
        """What the engine is to allocate for each layer."""

    def regime(self, prompt_length: int, length: int) -> str:
        """A label for how a sequence of these lengths is computed. For most models it is constant.

        LongRoPE and dynamic NTK scaling change the rotary angles with the lengths. So prefixes are
        shared only within a regime, and a sequence whose regime changes is computed again.
        """

    def forward(self, batch: ForwardBatch, cache: Cache) -> Tensor:
        """Adds the batch's tokens to the cache, and gives the hidden states of its output rows."""

    def head(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Logits in fp32, as [output rows, vocabulary]. Tokens that a row lacks have -inf."""


class CapturableModel(Model, Protocol):
    """A model whose forward pass a CUDA graph can hold.

    That pass reads no tensor on the host and no span, and it follows `AdapterBatch.own`.
    """

    def embed(self, batch: ForwardBatch) -> Tensor:
        """Each token's row of the embedding, in fp32, as its adapter has it."""


@runtime_checkable
class ShardedModel(Model, Protocol):
    """One rank's part of a model, under tensor parallelism."""

    def connect(self, all_reduce: Callable[[Tensor], None]) -> None:
        """Gives it the sum over all ranks. Until then it runs alone, as a warm-up must."""
