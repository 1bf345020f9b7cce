"""What a pool says of its base model: all that validation needs, with no weights."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from typing_extensions import TypedDict

from lorafleet_adapters.modules import EMBEDDING, HEAD, canonical
from lorafleet_adapters.text.behaviour import Behaviour


class Mismatch(Exception):
    """How an adapter does not fit a base, as a clause that ends in "the base"."""

    @classmethod
    def no_module(cls, module: str) -> "Mismatch":
        """The adapter changes a module that the base lacks."""
        return cls(f"this adapter changes {module}, which is not in the base")

    @classmethod
    def no_bias(cls, module: str) -> "Mismatch":
        """The adapter trains a bias that the base lacks."""
        return cls(f"this adapter trains a bias of {module}, which has none in the base")

    def naming(self, base: str) -> str:
        """The clause as a sentence, with the base's name in place of "the base"."""
        return f"{str(self).removesuffix('the base')}{base}."


@dataclass(frozen=True)
class VllmLimits:
    """The adapters that a pool's vLLM applies, as its sidecar found by trying."""

    max_rank: int
    modules: list[str]  # the kinds on which it applies LoRA, as `modules.kind` gives them


class BaseTokenizer(TypedDict):
    """What an adapter's tokenizer files are compared with."""

    behaviour: Behaviour
    files: dict[str, str]  # their digests, by which a plain copy is known at once
    classes: list[str]  # the one that its files name, and the one that loaded it; none for ChatGLM
    settings: dict[str, Any]  # for files that come without a vocabulary
    templates: str  # a digest of the model's own
    tokens_read: list[str]  # such as "pad_token", by those templates


@dataclass(frozen=True)
class BaseDescription:
    """All that validation needs to know of a base. Pods serve it at `GET /admin/base`."""

    name: str  # the Hub id or the path that the pod was started with
    served_name: str
    fingerprint: str
    linears: dict[str, list[int]]  # canonical name: [outputs, inputs]
    other_weights: dict[str, list[int]]  # of every other module: embeddings, norms, routers
    biases: list[str]  # the linears that have one
    tied_head: bool
    tokenizer_size: int
    adds_prefix: bool  # such as a BOS, to a completion's prompt
    added_tokens: dict[str, int]
    special_tokens: dict[str, str]  # such as "eos_token", which chat templates read
    stop_tokens: dict[str, int]
    chat_templates: list[str]  # `template_digest` of the model's own, and of the one in use
    # Each module's and parameter's path in transformers, in the model's own order. Llama and its
    # like have none, since their paths follow from the names.
    paths: dict[str, str] = field(default_factory=dict)
    vllm: VllmLimits | None = None
    commit: str = ""  # on the Hub, if that is known
    # A hash of each part that the pods of one pool must share, such as "tokenizer".
    identity: dict[str, str] = field(default_factory=dict)
    generation_config: dict[str, Any] | None = None  # the fields that change tokens
    tokenizer: BaseTokenizer | None = None
    # The next three are as in `ModelSpec`, and only for a base that its class describes.
    parameters: dict[str, list[int]] = field(default_factory=dict)
    transposed: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def vocab_size(self) -> int:
        """The head's outputs, which may be more than the tokenizer has tokens."""
        return self.linears[HEAD][0]

    def shapes(self) -> dict[str, list[int]]:
        """The shape of every module's weight, and of every other parameter."""
        return self.linears | self.other_weights | self.parameters

    def module_at(self, path: str) -> str:
        """The canonical name for a path in an adapter, whether or not the base has that module."""
        name = canonical(path)
        layer, is_short, rest = name.partition(".attn.")
        if is_short and f"{layer}.self_attn.sinks" in self.parameters:  # Tinker's, for gpt-oss
            return f"{layer}.self_attn.{rest}"
        return self._names.get(path) or self._names.get(name, name)

    def has_parameter_at(self, path: str) -> bool:
        """Whether the path is that of a bare parameter, such as stacked experts."""
        return self.module_at(path) in self.parameters

    def holder_path(self, name: str, path: str) -> str:
        """The path of the module that holds `name`, given the path of `name` itself."""
        return path.rpartition(".")[0] if name in self.parameters else path

    def tensors_at(self, path: str) -> dict[str, str]:
        """The canonical names of a module's own tensors, by attribute, in the model's order."""
        module = self.module_at(path)
        # What was a module's weight in transformers 4 may be a bare parameter now.
        former = self.aliases.get(f"{module}.weight", module)
        return self._tensors.get(module, {"weight": former})

    @cached_property
    def _names(self) -> dict[str, str]:
        ends = {canonical(self.paths[end]): end for end in (EMBEDDING, HEAD) if end in self.paths}
        return self.aliases | ends | {path: name for name, path in self.paths.items()}

    @cached_property
    def _tensors(self) -> dict[str, dict[str, str]]:
        tensors: dict[str, dict[str, str]] = {}
        for name, path in self.paths.items():
            attribute = path.rpartition(".")[2] if name in self.parameters else "weight"
            tensors.setdefault(self.module_at(self.holder_path(name, path)), {})[attribute] = name
        return tensors


def template_digest(template: str) -> str:
    """Hashes a chat template, ignoring line endings and surrounding whitespace."""
    return hashlib.sha256("\n".join(template.strip().splitlines()).encode()).hexdigest()
