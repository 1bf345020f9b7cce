"""Merges into a base of a native family, one layer at a time, however it is quantised."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorafleet_adapters import modules
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.text import read_object
from lorafleet_server.merging.merger import Merger
from lorafleet_server.models.families import pretrained
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights
from lorafleet_server.models.spec import BaseFiles


class NativeWriter:
    """Writes the language model alone, in the layout of its family's class in transformers."""

    def __init__(self, base: BaseFiles, merger: Merger) -> None:
        self._base = base
        self._merger = merger
        self.config = config = pretrained.text_config(read_object(base.folder / "config.json"))
        for field in ("quantization_config", "compression_config"):
            vars(config).pop(field, None)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]

    def write_weights(self, output: Path, shard_bytes: int) -> None:
        """Writes the shards and their index, and unties `config` if the head now differs."""
        _write_shards(self._tensors(), output, shard_bytes)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        decoder, merger = self._base.config, self._merger
        checkpoint = Checkpoint(self._base.folder, decoder)
        for norm in decoder.norms():
            yield f"model.{norm}.weight", merger.parameter(norm, checkpoint.plain(norm))
        linears = (module for module in self._base.spec.linears if module != HEAD)
        for layer in dict.fromkeys(map(self._fused_name, linears)):
            merged = [merger.layer(m, checkpoint.linear(m)) for m in modules.unfused(layer)]
            yield f"model.{layer}.weight", torch.cat([weight for weight, _ in merged])
            if biases := [bias for _, bias in merged if bias is not None]:
                yield f"model.{layer}.bias", torch.cat(biases)
        table = LinearWeights(DenseWeight(checkpoint.plain(EMBEDDING)))
        embedding, _ = merger.layer(EMBEDDING, table)
        head, _ = merger.layer(HEAD, table if decoder.tied_head else checkpoint.linear(HEAD))
        checkpoint.finish()
        self.config.tie_word_embeddings = decoder.tied_head and torch.equal(head, embedding)
        yield f"model.{EMBEDDING}.weight", embedding
        if not self.config.tie_word_embeddings:
            yield f"{HEAD}.weight", head

    def _fused_name(self, module: str) -> str:
        """The layer that holds this module in the family's class: itself, or a fused one."""
        parent, _, name = module.rpartition(".")
        fused = (layer for layer in self._base.config.family.fused if name in modules.FUSED[layer])
        return f"{parent}.{next(fused, name)}"


def _write_shards(tensors: Iterable[tuple[str, Tensor]], output: Path, shard_bytes: int) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, output / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    total = 0
    for key, tensor in tensors:
        if shard and sum(held.nbytes for held in (*shard.values(), tensor)) > shard_bytes:
            flush()
        shard[key], total = tensor.contiguous(), total + tensor.nbytes
    flush()
    index = json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2)
    (output / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")
