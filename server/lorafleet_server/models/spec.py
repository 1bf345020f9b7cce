"""What is known of a base before its weights are read. Plain data, which crosses processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorafleet_server.models.families.config import DecoderConfig


class ModelError(Exception):
    """The base model cannot be served. The message is for the person who started the pod."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's vocabulary, its context, and the modules that an adapter may change."""

    vocab_size: int
    default_context: int
    longest_context: int  # more than the default where rotary scaling stretches it
    checkpoint_dtype: str
    linears: dict[str, list[int]]  # canonical name: [outputs, inputs]
    other_weights: dict[str, list[int]]  # the embedding and the norms, by shape
    biases: list[str]  # the modules that have one
    tied_head: bool

    def shapes(self) -> dict[str, list[int]]:
        """The shape of every module's weight."""
        return self.linears | self.other_weights


@dataclass(frozen=True)
class BaseFiles:
    """A base model on disk, and what its config says."""

    folder: Path
    spec: ModelSpec
    config: "DecoderConfig"
    fingerprint: str
    commit: str = ""  # on the Hub; a folder has none
