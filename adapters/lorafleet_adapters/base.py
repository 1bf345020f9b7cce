"""What a pool says of its base model: all that validation needs, with no weights."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class BaseDescription:
    name: str  # the Hub id or the path that the pod was started with
    fingerprint: str
    linears: dict[str, list[int]]  # canonical, unfused name: [outputs, inputs]
    other_weights: dict[str, list[int]]  # the embedding and the norms, by shape
    tokenizer_size: int
    added_tokens: dict[str, int]
    stop_tokens: dict[str, int]
    chat_templates: list[str]  # `template_digest` of the model's own, and of the one in use


def template_digest(template: str) -> str:
    """The same for a template that an editor has saved with other line ends."""
    return hashlib.sha256("\n".join(template.strip().splitlines()).encode()).hexdigest()
