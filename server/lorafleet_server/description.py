"""What validation is told of a base."""

from lorafleet_adapters.base import BaseDescription, template_digest
from lorafleet_server.models.locate import Model
from lorafleet_server.text.tokenizer import Tokenizer


def describe(
    name: str, model: Model, tokenizer: Tokenizer, served_name: str | None = None
) -> BaseDescription:
    config, vocabulary = model.config, tokenizer.vocabulary
    templates = (tokenizer.own_template, tokenizer.template.source if tokenizer.template else None)
    return BaseDescription(
        name=name,
        served_name=served_name or name,
        fingerprint=model.fingerprint,
        linears=config.linears(),
        other_weights=config.other_weights(),
        biases=config.biases(),
        tied_head=config.tied_head,
        tokenizer_size=vocabulary.size,
        adds_prefix=tokenizer.encode("a")[:1] != tokenizer.encode("a", False)[:1],
        added_tokens=vocabulary.added_tokens,
        special_tokens=tokenizer.special_tokens,
        stop_tokens={
            vocabulary.token_bytes(token).decode(errors="replace") or str(token): token
            for token in sorted(tokenizer.stop_tokens)
        },
        chat_templates=sorted({template_digest(text) for text in templates if text}),
    )
