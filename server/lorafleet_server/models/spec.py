"""What is known of a base before its weights are read. Plain data, which crosses processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorafleet_server.models.families.config import DecoderConfig


class ModelError(Exception):
    """The base model cannot be served. The message is for the person who started the pod."""


class NoNativeFamily(ModelError):
    """Our own decoder cannot run the model, though its class in transformers may."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's vocabulary, its context, and the modules that an adapter may change."""

    vocab_size: int
    default_context: int
    longest_context: int  # more than the default where rotary scaling stretches it
    checkpoint_dtype: str
    linears: dict[str, list[int]]  # canonical name: [outputs, inputs]
    other_weights: dict[str, list[int]]  # of every other module: embeddings, norms, routers
    biases: list[str]  # the linears that have one
    tied_head: bool
    # The rest is empty for a native family that is not `described_by_class`, whatever runs it.
    # Every other saved tensor, named by its own path: stacked experts, or a LayerNorm's bias.
    parameters: dict[str, list[int]] = field(default_factory=dict)
    # Those stored as [..., inputs, outputs]. Shapes here and in artifacts have the outputs first.
    transposed: list[str] = field(default_factory=list)
    paths: dict[str, str] = field(default_factory=dict)  # in transformers, in the model's order
    aliases: dict[str, str] = field(default_factory=dict)  # other names that adapters use for them

    def shapes(self) -> dict[str, list[int]]:
        """The shape of every module's weight, and of every other parameter."""
        return self.linears | self.other_weights | self.parameters


@dataclass(frozen=True)
class BaseFiles:
    """A base model on disk, and what its config says."""

    folder: Path
    spec: ModelSpec
    native: "DecoderConfig | None"  # None if only its class in transformers can run it
    fingerprint: str
    commit: str = ""  # on the Hub; a folder has none
    why_not_native: str = ""

    @property
    def config(self) -> "DecoderConfig":
        """The config for our own decoder. Raises `NoNativeFamily` if there is none."""
        if self.native is None:
            raise NoNativeFamily(self.why_not_native)
        return self.native
