"""Writes a base and an artifact as one model that transformers loads on its own."""

import json
from pathlib import Path

from lorafleet_adapters.artifact import LOW_RANK_BIAS
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.text.generation_config import what_changes_tokens
from lorafleet_server.merging.merger import Merger
from lorafleet_server.merging.native import NativeWriter
from lorafleet_server.merging.pretrained import PretrainedWriter
from lorafleet_server.models.spec import BaseFiles
from lorafleet_server.text.tokenization.saving import write_tokenizer
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

SHARD_BYTES = 2 << 30


def merge(base: BaseFiles, tokenizer: Tokenizer, artifact: Path, dtype: str, output: Path) -> None:
    """Writes the merged weights, config, tokenizer and generation config into an empty folder."""
    merger = Merger(artifact, dtype)
    header = merger.header
    for module, parts in header.shapes.items():
        if LOW_RANK_BIAS in parts and module not in base.spec.biases:
            raise Refusal(
                Reason.UNSUPPORTED_FEATURE,
                f"{module} has a bias on lora_B, and the base's layer has no bias to take it. "
                "Serve the adapter as it is.",
            )
    adapted = tokenizer.for_adapter(header.text)
    writer = NativeWriter(base, merger) if base.native else PretrainedWriter(base, merger)
    config, vocab_size = writer.config, header.vocab_size or base.spec.vocab_size
    vars(config).pop("auto_map", None)
    ids = _special_token_ids(adapted, vocab_size) if header.text.tokenizer else {}
    config.get_text_config().update(ids | ({"vocab_size": vocab_size} if header.vocab_size else {}))
    # The tokenizer may be refused, so it goes before the weights. Its class depends on the config.
    config.save_pretrained(output)
    write_tokenizer(base.folder, tokenizer, adapted, header.text, output)

    writer.write_weights(output, SHARD_BYTES)
    for shard in output.glob("*.safetensors"):
        shard.chmod(output.stat().st_mode & 0o666)  # safetensors makes it private
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(output)

    has_defaults = (base.folder / "generation_config.json").exists()
    defaults = adapted.defaults if has_defaults else what_changes_tokens(adapted.defaults)
    stops = {"eos_token_id": sorted(adapted.stop_tokens) or None}
    text = json.dumps(defaults | ids | stops, indent=2)
    (output / "generation_config.json").write_text(text + "\n", encoding="utf-8")


def _special_token_ids(tokenizer: Tokenizer, vocab_size: int) -> dict[str, int | None]:
    """The ids for a retrained vocabulary, in which the base's would be other tokens or none."""
    names = tokenizer.special_tokens
    added = {text: i for text, i in tokenizer.vocabulary.added_tokens.items() if i < vocab_size}
    return {f"{n}_id": added.get(names.get(n, "")) for n in ("bos_token", "eos_token", "pad_token")}
