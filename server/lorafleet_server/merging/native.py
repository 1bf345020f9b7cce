"""Merges into a base of a native family, one layer at a time, however it is quantised."""

import copy
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorafleet_adapters import modules
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.text import read_object
from lorafleet_server.lora.expert_pairs import is_interleaved
from lorafleet_server.merging.merger import Merger
from lorafleet_server.models.families import pretrained
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights
from lorafleet_server.models.spec import BaseFiles
from lorafleet_server.models.transformers import architecture


class NativeWriter:
    """Writes the language model alone, in the layout of its family's class in transformers."""

    def __init__(self, base: BaseFiles, merger: Merger) -> None:
        self._base = base
        self._merger = merger
        self.config = config = _causal_config(base.folder)
        for field in ("quantization_config", "compression_config"):
            vars(config).pop(field, None)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        self._model = architecture.build(architecture.eager(copy.deepcopy(config)))  # no weights
        self._theirs = architecture.spec_of(self._model)

    def write_weights(self, output: Path, shard_bytes: int) -> None:
        """Writes the shards and their index, and unties `config` if the head now differs."""
        _write_shards(self._tensors(), output, shard_bytes)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        decoder, merger = self._base.config, self._merger
        checkpoint = Checkpoint(self._base.folder, decoder)
        names = (name for name in self._theirs.paths if name not in (EMBEDDING, HEAD))
        for _, layer in itertools.groupby(names, lambda name: name.split(".")[:2]):
            merged = {key: t for name in layer for key, t in self._merged(name, checkpoint)}
            # As transformers saves the family, so that other engines read it too.
            yield from revert_weight_conversion(self._model, merged).items()
        table = LinearWeights(DenseWeight(checkpoint.plain(EMBEDDING)))
        embedding, _ = merger.layer(EMBEDDING, table)
        head, _ = merger.layer(HEAD, table if decoder.tied_head else checkpoint.linear(HEAD))
        checkpoint.finish()
        self.config.tie_word_embeddings = decoder.tied_head and torch.equal(head, embedding)
        yield f"model.{EMBEDDING}.weight", embedding
        if not self.config.tie_word_embeddings:
            yield f"{HEAD}.weight", head

    def _merged(self, name: str, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        """One of the class's modules or parameters, with the keys that it has in memory."""
        theirs, merger, path = self._theirs, self._merger, self._theirs.paths[name]
        if name in theirs.linears:
            members = [name] if name in self._base.spec.linears else modules.unfused(name)
            merged = [merger.layer(member, checkpoint.linear(member)) for member in members]
            yield f"{path}.weight", torch.cat([weight for weight, _ in merged])
            if biases := [bias for _, bias in merged if bias is not None]:
                yield f"{path}.bias", torch.cat(biases)
        elif modules.is_stack(name, shape := theirs.parameters.get(name, [])):
            interleaved = is_interleaved(architecture.holder(self._model, theirs, name)[0])
            stack = merger.experts(name, checkpoint.experts(name), shape, interleaved)
            yield path, stack.mT if name in theirs.transposed else stack
        else:
            dtype = architecture.own_dtype(self._model, path)
            key = path if name in theirs.parameters else f"{path}.weight"
            yield key, merger.parameter(name, checkpoint.plain(name), dtype)


def _causal_config(folder: Path) -> Any:
    """The language model's config, for a class that generates text from it alone."""
    config = pretrained.text_config(read_object(folder / "config.json"))
    if config.model_type != "qwen3_vl_moe_text":
        return config
    # It has no such class. On text it is Qwen3-MoE, with weights that are always renormalised.
    rope = pretrained.on_one_axis(config.rope_parameters)
    changes = {"model_type": "qwen3_moe", "rope_parameters": rope, "norm_topk_prob": True}
    return CONFIG_MAPPING["qwen3_moe"].from_dict(config.to_dict() | changes)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], output: Path, shard_bytes: int) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, output / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    total = written = 0
    for key, tensor in tensors:
        if shard and total - written + tensor.nbytes > shard_bytes:
            flush()
            written = total
        # One expert is a view, which would keep its whole stack in memory.
        is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
        shard[key] = (tensor.clone() if is_view else tensor).contiguous()
        total += tensor.nbytes
    flush()
    index = json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2)
    (output / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")
