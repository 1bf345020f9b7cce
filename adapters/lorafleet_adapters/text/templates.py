"""Which of an adapter's chat templates and named tokens must travel with it."""

import re
from collections.abc import Iterable, Mapping

from lorafleet_adapters.artifact import Text
from lorafleet_adapters.base import BaseDescription, template_digest
from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.text.behaviour import digest_of
from lorafleet_adapters.text.chat import RESERVED, SAMPLE_TOOLS, ChatTemplate, TemplateFailure
from lorafleet_adapters.text.files import DEFAULT, TOOL_USE

_MOST_CHARACTERS = 1 << 20
# Trainers set these for their own ends. They matter only to a template that prints them.
_OFTEN_SET = ("pad_token", "unk_token")


def digest_of_templates(templates: Mapping[str, str]) -> str:
    """A digest that ignores only what Jinja does: kinds of line end, and one at the very end."""
    return digest_of({n: re.sub("\r\n?", "\n", t).removesuffix("\n") for n, t in templates.items()})


def tokens_read_by(templates: Iterable[str]) -> list[str]:
    """The named tokens, such as `bos_token`, that the templates mention."""
    return sorted({name for text in templates for name in re.findall(r"\b\w+_token\b", text)})


def differences(templates: dict[str, str], base: BaseDescription) -> dict[str, str]:
    """All of an adapter's templates, or none if they are its base's own.

    The one that a pod's --chat-template gives does not count, so that the flag changes no artifact.
    """
    if sum(map(len, templates.values())) > _MOST_CHARACTERS:
        message = f"its chat templates have more than {_MOST_CHARACTERS:,} characters."
        raise Refusal(Reason.TOO_LARGE, message)
    if base.tokenizer:
        return {} if digest_of_templates(templates) == base.tokenizer["templates"] else templates
    default = templates.get(DEFAULT)
    differs = default and template_digest(default) not in base.chat_templates
    return {DEFAULT: default} if default and differs else {}


def named_tokens(
    tokens: Mapping[str, str],
    is_whole_set: bool,
    templates: Mapping[str, str],
    base: BaseDescription,
) -> dict[str, str]:
    """An adapter's named tokens that differ from its base's. One that it lacks is given as ""."""
    if taken := sorted(RESERVED & tokens.keys()):
        raise invalid(f"its tokenizer has a token by the name of {taken[0]}, which a chat needs.")
    read = set(tokens_read_by(templates.values()))
    if base.tokenizer and DEFAULT not in templates:
        read.update(base.tokenizer["tokens_read"])
    lacking = dict.fromkeys(read & base.special_tokens.keys() if is_whole_set else (), "")
    return {
        name: token
        for name, token in (lacking | dict(tokens)).items()
        if token != base.special_tokens.get(name) and (name in read or name not in _OFTEN_SET)
    }


def trial(text: Text, base: BaseDescription) -> str:
    """Renders a simple chat with the adapter's templates, and refuses one that fails."""
    special = {k: v for k, v in (base.special_tokens | text.special_tokens).items() if v}
    prompts = []
    for what, source, variables in (
        ("chat template", text.chat_template, {}),
        (f"{TOOL_USE} template", text.named_templates.get(TOOL_USE), {"tools": SAMPLE_TOOLS}),
    ):
        try:
            prompts.append(ChatTemplate(source, special).render_sample(variables) if source else "")
        except TemplateFailure as error:
            raise invalid(
                f"its {what} fails on a simple chat: {error}. Correct it, or remove it to use "
                "the base's."
            ) from error
    return "\n".join(prompts)
