"""What an accepted adapter is made of, in words for people."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from lorafleet_adapters import artifact
from lorafleet_adapters.artifact import Contents
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.refusal import printable

_FEATURE_OF = {
    artifact.MAGNITUDE: "dora",
    artifact.LOW_RANK_BIAS: "lora_bias",
    artifact.BIAS: "trained_biases",
    artifact.REPLACE: "saved_weights",
    artifact.ROWS: "trainable_tokens",
}


@dataclass(frozen=True)
class Summary:
    """What `check`, the status and the logs say of an accepted adapter."""

    rank: int  # the largest of any module
    modules: dict[str, int]  # how many of each kind it changes
    features: list[str]
    parameters: int
    warnings: list[str]
    other_base: str | None = None  # the warning, if it names another Hub model or commit
    left_out: str | None = None  # the warning, if it has tensors for images or audio


def summarise(
    contents: Contents,
    base: BaseDescription,
    rslora: bool,
    warnings: Iterable[str],
    other_base: str | None,
    left_out: str | None,
) -> Summary:
    """Counts an adapter's modules and parameters, and names its features."""
    everything, text = contents.modules.values(), contents.text
    used_parts = {
        artifact.BIAS if module.endswith("bias") else part  # such as a LayerNorm's
        for module, parts in contents.modules.items()
        for part in parts
    }
    paths = (m if m in (EMBEDDING, HEAD) else base.paths.get(m, m) for m in contents.modules)
    features = {name: part in used_parts for part, name in _FEATURE_OF.items()} | {
        "rslora": rslora,
        "embedding_lora": EMBEDDING in contents.scales,
        "resized_vocabulary": contents.vocab_size is not None,
        "added_tokens": bool(text.added_tokens),
        "chat_template": bool(text.chat_template or text.named_templates),
        "tokenizer": bool(text.tokenizer or text.affixes),
        "generation_config": bool(text.generation_config),
        "stop_tokens": bool(text.stop_tokens),
    }
    return Summary(
        rank=max(artifact.rank_of(contents.modules[name]) for name in contents.scales),
        modules=dict(Counter(sorted(path.rpartition(".")[2] for path in paths))),
        features=[name for name, used in features.items() if used],
        parameters=sum(tensor.size for parts in everything for tensor in parts.values()),
        warnings=[printable(warning) for warning in warnings],
        other_base=other_base,
        left_out=left_out and printable(left_out),
    )
