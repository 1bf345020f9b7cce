"""Builds the description of a base that adapters are validated against."""

import dataclasses

from lorafleet_adapters.base import BaseDescription, template_digest
from lorafleet_adapters.text import generation_config
from lorafleet_adapters.text.behaviour import digest_of
from lorafleet_adapters.text.files import DEFAULT
from lorafleet_adapters.text.templates import digest_of_templates
from lorafleet_server.models.spec import BaseFiles, ModelSpec
from lorafleet_server.text.tokenization.tokenizer import Tokenizer


def describe(
    name: str, model: BaseFiles, tokenizer: Tokenizer, served_name: str | None = None
) -> BaseDescription:
    """Describes a base that was located, with the tokenizer that it is served with."""
    base = describe_spec(name, served_name or name, model.fingerprint, model.spec, tokenizer)
    return dataclasses.replace(base, commit=model.commit)


def describe_spec(
    name: str, served_name: str, fingerprint: str, spec: ModelSpec, tokenizer: Tokenizer
) -> BaseDescription:
    """Describes a model's modules and its tokenizer."""
    vocabulary = tokenizer.vocabulary
    templates, own = (tokenizer.saved_templates, tokenizer.sources), tokenizer.description()
    defaults = generation_config.what_changes_tokens(tokenizer.defaults)
    return BaseDescription(
        name=name,
        served_name=served_name,
        fingerprint=fingerprint,
        linears=spec.linears,
        other_weights=spec.other_weights,
        biases=spec.biases,
        tied_head=spec.tied_head,
        parameters=spec.parameters,
        transposed=spec.transposed,
        paths=spec.paths,
        aliases=spec.aliases,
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
