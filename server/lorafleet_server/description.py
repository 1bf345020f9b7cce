"""What validation is told of a base."""

import dataclasses
from typing import Protocol

from lorafleet_adapters.base import BaseDescription, template_digest
from lorafleet_adapters.text import generation_config
from lorafleet_adapters.text.behaviour import digest_of
from lorafleet_adapters.text.files import DEFAULT
from lorafleet_adapters.text.templates import digest_of_templates
from lorafleet_server.models.spec import BaseFiles
from lorafleet_server.text.tokenization.tokenizer import Tokenizer


class Layers(Protocol):
    """Modules by their canonical names, and the shapes of their weights."""

    @property
    def tied_head(self) -> bool: ...

    def linears(self) -> dict[str, list[int]]: ...

    def other_weights(self) -> dict[str, list[int]]: ...

    def biases(self) -> list[str]: ...


def describe(
    name: str, model: BaseFiles, tokenizer: Tokenizer, served_name: str | None = None
) -> BaseDescription:
    base = describe_layers(name, served_name or name, model.fingerprint, model.config, tokenizer)
    return dataclasses.replace(base, commit=model.commit)


def describe_layers(
    name: str, served_name: str, fingerprint: str, layers: Layers, tokenizer: Tokenizer
) -> BaseDescription:
    vocabulary = tokenizer.vocabulary
    templates, own = (tokenizer.saved_templates, tokenizer.sources), tokenizer.description()
    defaults = generation_config.what_changes_tokens(tokenizer.defaults)
    return BaseDescription(
        name=name,
        served_name=served_name,
        fingerprint=fingerprint,
        linears=layers.linears(),
        other_weights=layers.other_weights(),
        biases=layers.biases(),
        tied_head=layers.tied_head,
        tokenizer_size=vocabulary.size,
        adds_prefix=tokenizer.encode("a")[:1] != tokenizer.encode("a", False)[:1],
        added_tokens=vocabulary.added_tokens,
        special_tokens=tokenizer.special_tokens,
        stop_tokens={
            vocabulary.token_bytes(token).decode(errors="replace") or str(token): token
            for token in sorted(tokenizer.stop_tokens)
        },
        chat_templates=sorted({template_digest(t[DEFAULT]) for t in templates if DEFAULT in t}),
        identity={
            "tokenizer": digest_of(
                [own["behaviour"], vocabulary.added_tokens, tokenizer.special_tokens]
            ),
            "chat template": digest_of_templates(tokenizer.sources),
            "generation config": digest_of([defaults, sorted(tokenizer.stop_tokens)]),
        },
        generation_config=defaults,
        tokenizer=own,
    )
