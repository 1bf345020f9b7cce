"""A base and an artifact as one model, in the layout of the family's own class in transformers."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorafleet_adapters import modules
from lorafleet_adapters.artifact import LOW_RANK_BIAS, REPLACE, Header, read_header
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.text.generation_config import what_changes_tokens
from lorafleet_server.lora.artifact_file import ArtifactFile
from lorafleet_server.lora.change import BaseWeight, Change
from lorafleet_server.models.families import pretrained
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights
from lorafleet_server.models.spec import BaseFiles
from lorafleet_server.text.tokenization.saving import write_tokenizer
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

SHARD_BYTES = 2 << 30


def merge(model: BaseFiles, tokenizer: Tokenizer, artifact: Path, dtype: str, output: Path) -> None:
    """`output` is an empty folder."""
    header, config = read_header(artifact), model.config
    for module, parts in header.shapes.items():
        if LOW_RANK_BIAS in parts and module not in config.biases():
            raise Refusal(
                Reason.UNSUPPORTED_FEATURE,
                f"{module} has a bias on lora_B, and the base's layer has no bias to take it. "
                "Serve the adapter as it is.",
            )
    adapted = tokenizer.for_adapter(header.text)
    settings = pretrained.text_config(read_object(model.folder / "config.json"))
    for field in ("quantization_config", "compression_config", "auto_map"):
        vars(settings).pop(field, None)
    settings.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings.model_type]]
    settings.vocab_size = header.vocab_size or config.vocab_size
    ids = _named_ids(adapted, settings.vocab_size) if header.text.tokenizer else {}
    settings.update(ids)
    settings.save_pretrained(output)  # which has a say in how transformers loads the tokenizer
    write_tokenizer(model.folder, tokenizer, adapted, header.text, output)
    has_defaults = (model.folder / "generation_config.json").exists()
    defaults = adapted.defaults if has_defaults else what_changes_tokens(adapted.defaults)
    stops = {"eos_token_id": sorted(adapted.stop_tokens) or None}
    _write_json(output / "generation_config.json", defaults | ids | stops)

    file = ArtifactFile(artifact, header)
    merger = _Merger(Checkpoint(model.folder, config), config, file, header, dtype)
    _write_shards(merger.tensors(), output)
    settings.tie_word_embeddings, settings.dtype = merger.tied, dtype
    settings.save_pretrained(output)


def _named_ids(tokenizer: Tokenizer, vocab_size: int) -> dict[str, int | None]:
    """In another vocabulary, the base's would be other tokens, or none at all."""
    names = tokenizer.special_tokens
    added = {text: i for text, i in tokenizer.vocabulary.added_tokens.items() if i < vocab_size}
    return {f"{n}_id": added.get(names.get(n, "")) for n in ("bos_token", "eos_token", "pad_token")}


class _Merger:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: DecoderConfig,
        file: ArtifactFile,
        header: Header,
        dtype: str,
    ) -> None:
        self.tied = False  # known once `tensors` has ended
        self._checkpoint = checkpoint
        self._config = config
        self._file = file
        self._header = header
        self._dtype: torch.dtype = getattr(torch, dtype)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        checkpoint, config = self._checkpoint, self._config
        for norm in config.norms():
            weight = self._file.parts(norm).get(REPLACE, checkpoint.plain(norm))
            yield f"model.{norm}.weight", self._narrow(norm, weight)
        for layer in dict.fromkeys(map(self._layer_of, list(config.linears())[:-1])):
            merged = [self._merged(m, checkpoint.linear(m)) for m in modules.unfused(layer)]
            yield f"model.{layer}.weight", torch.cat([weight for weight, _ in merged])
            if biases := [bias for _, bias in merged if bias is not None]:
                yield f"model.{layer}.bias", torch.cat(biases)
        plain = LinearWeights(DenseWeight(checkpoint.plain(EMBEDDING)))
        embedding, _ = self._merged(EMBEDDING, plain)
        head, _ = self._merged(HEAD, plain if config.tied_head else checkpoint.linear(HEAD))
        checkpoint.finish()
        self.tied = config.tied_head and torch.equal(head, embedding)
        yield f"model.{EMBEDDING}.weight", embedding
        if not self.tied:
            yield f"{HEAD}.weight", head

    def _layer_of(self, module: str) -> str:
        parent, _, name = module.rpartition(".")
        fused = (layer for layer in self._config.family.fused if name in modules.FUSED[layer])
        return f"{parent}.{next(fused, name)}"

    def _merged(self, module: str, weights: LinearWeights) -> tuple[Tensor, Tensor | None]:
        weight, bias = weights
        base = BaseWeight(
            lambda rows: weight.outputs(rows).dense(),
            None if bias is None else bias.float(),
            [*weight.shape],
            torch.device("cpu"),
            is_embedding=module == EMBEDDING,
        )
        change = Change(module, self._file.parts(module), self._header, base)
        merged = torch.cat([self._narrow(module, change.merged(span)) for span in change.blocks()])
        return merged, None if bias is None else self._narrow(module, change.bias())

    def _narrow(self, module: str, tensor: Tensor) -> Tensor:
        narrow = tensor.to(self._dtype, copy=True)
        if not narrow.isfinite().all():
            raise invalid(f"{module} is not finite in {self._dtype}. Use a wider --dtype.")
        return narrow


def _write_shards(tensors: Iterable[tuple[str, Tensor]], output: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, output / name, metadata={"format": "pt"})
        (output / name).chmod(output.stat().st_mode & 0o666)  # safetensors makes it private
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    total = 0
    for key, tensor in tensors:
        if shard and sum(held.nbytes for held in (*shard.values(), tensor)) > SHARD_BYTES:
            flush()
        shard[key], total = tensor.contiguous(), total + tensor.nbytes
    flush()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(output / "model.safetensors.index.json", index)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
