"""Describes any base that transformers can build, from its config and with no weights in memory.

It imports torch, so the sidecar runs it as a process of its own, which prints the description.
"""

import dataclasses
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.modules import EMBEDDING, HEAD, canonical, is_other_modality
from lorafleet_adapters.reading.text import read_object
from lorafleet_server.description import describe_layers
from lorafleet_server.models.loading.checkpoint import weight_files
from lorafleet_server.models.loading.identity import hash_weights
from lorafleet_server.models.loading.locate import commit_of, fingerprint_of, small_files
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.tokenization.tokenizer import Tokenizer


class _Skeleton:
    """The modules of a model on the meta device."""

    def __init__(self, model: Any) -> None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if head is None:
            raise ModelError(f"{type(model).__name__} has no head, so it generates no text.")
        self.tied_head: bool = head.weight is embedding.weight
        self.paths: dict[str, str] = {}
        self._modules: dict[str, Any] = {}
        for path, module in model.named_modules():
            weight = getattr(module, "weight", None)
            if isinstance(weight, torch.Tensor) and not is_other_modality(path):
                name = {embedding: EMBEDDING, head: HEAD}.get(module) or canonical(path)
                self.paths[name], self._modules[name] = path, module

    def linears(self) -> dict[str, list[int]]:
        return {
            # GPT-2's layers hold their weights transposed. Their LoRA matrices are as any other's.
            name: list(module.weight.shape)[:: -1 if isinstance(module, Conv1D) else 1]
            for name, module in self._modules.items()
            if isinstance(module, torch.nn.Linear | Conv1D)
        }

    def other_weights(self) -> dict[str, list[int]]:
        linears = self.linears()
        return {n: list(m.weight.shape) for n, m in self._modules.items() if n not in linears}

    def biases(self) -> list[str]:
        return [name for name in self.linears() if self._modules[name].bias is not None]


def describe_any(name: str, served_name: str, revision: str | None = None) -> BaseDescription:
    folder = small_files(name, revision)
    layers = _Skeleton(_build(folder))
    # An artifact that was validated for our own engine must not pass for one of this pool's.
    fingerprint = f"vllm-{_fingerprint(folder)}"
    base = describe_layers(name, served_name, fingerprint, layers, Tokenizer(folder, None))
    identity = base.identity | ({"weights": hash_weights(folder)} if _has_weights(folder) else {})
    commit = commit_of(name, folder)
    return dataclasses.replace(base, paths=layers.paths, commit=commit, identity=identity)


def _build(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # The checkpoint's own class, since vLLM expects an adapter's keys to be like its weights'.
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            if named:
                return named(config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # a model's constructor may raise anything
        cause = str(error).partition("\n")[0]
        raise ModelError(
            f"transformers {transformers.__version__} cannot build it without remote code: {cause}"
        ) from error


def _has_weights(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def _fingerprint(folder: Path) -> str:
    """From the weights where vLLM's copy can be seen. A folder from the Hub names its commit."""
    saved = read_object(folder / "config.json")
    if _has_weights(folder):
        return fingerprint_of(folder, saved)
    known = json.dumps([folder.resolve().name, saved], sort_keys=True)
    return hashlib.sha256(known.encode()).hexdigest()[:16]


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # libraries may print
    try:
        reply = dataclasses.asdict(describe_any(*sys.argv[1:]))
    except ModelError as error:
        reply = {"error": str(error)}
    json.dump(reply, replies)


if __name__ == "__main__":
    main()
