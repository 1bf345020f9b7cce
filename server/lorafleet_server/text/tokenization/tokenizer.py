"""A model's vocabulary, chat template and generation defaults: the base's, or an adapter's."""

import copy
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorafleet_adapters.artifact import Text
from lorafleet_adapters.base import BaseTokenizer
from lorafleet_adapters.reading.text import read_object, refuse_stand_ins
from lorafleet_adapters.refusal import Refusal, invalid
from lorafleet_adapters.text import overlay
from lorafleet_adapters.text.chat import RESERVED, ChatTemplate, Messages, TemplateFailure
from lorafleet_adapters.text.files import DEFAULT, FAST, PIECES, TOOL_USE, TokenizerFiles
from lorafleet_adapters.text.templates import digest_of_templates, tokens_read_by
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.parsing.settings import Parsers
from lorafleet_server.text.request import Chat, Prompt
from lorafleet_server.text.size_limits import check_prompt
from lorafleet_server.text.tokenization import chatglm
from lorafleet_server.text.tokenization.adapter_vocabulary import AdapterVocabulary
from lorafleet_server.text.tokenization.lru_cache import LruCache
from lorafleet_server.text.tokenization.vocabulary import (
    AddedTokens,
    BaseVocabulary,
    FastVocabulary,
    Vocabulary,
    load_pretrained,
)
from lorafleet_server.text.tools.formats import format_of
from lorafleet_server.text.tools.prompt import described, render_with_tools

# Each is a whole copy of a tokenizer. Adapters that bring the same one share it.
_VOCABULARIES = 8
_SLICE_CHARACTERS = 1 << 16


class Tokenizer:
    def __init__(
        self, folder: Path, chat_template: str | None, parsers: Parsers | None = None
    ) -> None:
        self.parsers = parsers or Parsers()
        self.special_tokens: dict[str, str]
        self.affixes: list[list[int]] = []  # in place of those that the vocabulary adds
        self._base: BaseVocabulary
        self._classes: list[str] = []
        self._settings: dict[str, Any] = {}
        try:
            generation, config = folder / "generation_config.json", folder / "config.json"
            self.defaults = read_object(generation if generation.exists() else config)
            files = TokenizerFiles(folder)
            self.saved_templates, self._digests = files.templates(), files.digests()
            self.is_chatglm = files.declared_class == "ChatGLMTokenizer"
            sources, stops = self._chatglm(files) if self.is_chatglm else self._fast(files)
        except Exception as error:  # `tokenizers` raises plain exceptions
            cause = error.message if isinstance(error, Refusal) else error
            raise ModelError(f"the tokenizer in {folder} cannot be read: {cause}") from error
        self.vocabulary: Vocabulary = self._base
        self._use({DEFAULT: chat_template} if chat_template else sources)
        ids = self.defaults.get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
        found = (self._id_of(stop) for stop in stops if stop is not None)
        self.stop_tokens = frozenset(token for token in found if token is not None)
        self._vocabularies: LruCache[Vocabulary] = LruCache(_VOCABULARIES)

    @property
    def template(self) -> ChatTemplate | None:
        """For a chat without tools."""
        return self.templates.get(DEFAULT)

    @property
    def sources(self) -> dict[str, str]:
        """Of the templates in use, by name."""
        return {name: template.source for name, template in self.templates.items()}

    def description(self) -> BaseTokenizer:
        """Of the model's files alone, so that --chat-template changes no artifact."""
        return BaseTokenizer(
            behaviour=self._base.behaviour(),
            files=self._digests,
            classes=self._classes,
            settings=self._settings,
            templates=digest_of_templates(self.saved_templates),
            tokens_read=tokens_read_by(self.saved_templates.values()),
        )

    def for_adapter(self, text: Text) -> "Tokenizer":
        """It may take seconds, for an adapter that brings tokens or a tokenizer."""
        other = copy.copy(self)
        if whole := text.tokenizer:
            own = other.vocabulary = self._vocabularies.get(
                whole.digest, lambda: AdapterVocabulary(whole)
            )
            other.stop_tokens = frozenset(  # and none whose id is now a part of a word
                token
                for token in self.stop_tokens
                if token in own.hidden or own.token_bytes(token) == self._base.token_bytes(token)
            )
        elif added := text.added_tokens:
            other.vocabulary = self._vocabularies.get(
                json.dumps(added), lambda: self._extend(added)
            )
        other.affixes = text.affixes
        other.defaults = self.defaults | text.generation_config
        named = self.special_tokens | text.special_tokens
        other.special_tokens = {name: token for name, token in named.items() if token}
        sources = {DEFAULT: text.chat_template} if text.chat_template else self.sources
        other._use(sources | text.named_templates)
        for stop in text.stop_tokens:
            if (token := other._id_of(stop)) is None:
                raise invalid(f"its stop token {stop!r} is not a token of its tokenizer.")
            other.stop_tokens |= {token}
        return other

    def template_for(self, chat: Chat) -> ChatTemplate | None:
        """As transformers picks one."""
        if (name := chat.template_kwargs.get("chat_template")) is None:
            return (self.templates.get(TOOL_USE) if chat.tools else None) or self.template
        if not isinstance(name, str) or name not in self.templates:
            names = ", ".join(self.templates) or "it has none"
            problem = f"chat_template may only name one of the model's templates ({names})."
            raise InvalidRequest("chat_template_kwargs", problem)
        return self.templates[name]

    def source_for(self, chat: Chat) -> str:
        """Of that template, or nothing."""
        return template.source if (template := self.template_for(chat)) else ""

    def encode(
        self, text: str, add_special_tokens: bool = True, context: float = math.inf
    ) -> list[int]:
        _valid(text, "prompt")
        # Encoding takes hundreds of bytes a token, so a long text is first measured in slices.
        counted = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            counted += len(self.vocabulary.encode(text[end - _SLICE_CHARACTERS : end], False))
            if counted > 2 * context:
                message = f"This model's maximum context length is {context} tokens"
                raise InvalidRequest("prompt", f"{message}, and the prompt has far more.")
        if add_special_tokens and self.affixes:
            before, after = self.affixes
            return [*before, *self.vocabulary.encode(text, False), *after]
        return self.vocabulary.encode(text, add_special_tokens)

    def encode_prompt(
        self, prompt: Prompt, add_special_tokens: bool | None = None, context: float = math.inf
    ) -> list[int]:
        """A template writes its own special tokens, so by default only a text is given them."""
        if isinstance(prompt, list):
            return prompt
        if isinstance(prompt, str):
            check_prompt(len(prompt), "prompt")
            return self.encode(prompt, add_special_tokens is not False, context)
        if prompt.add_generation_prompt and prompt.continue_final_message:
            problem = "continue_final_message needs add_generation_prompt to be false."
            raise InvalidRequest("continue_final_message", problem)
        if not self.template_for(prompt):
            return self._without_template(prompt)
        return self.encode(self.render(prompt), bool(add_special_tokens), context)

    def render(self, prompt: Chat) -> str:
        template = self.template_for(prompt)
        assert template
        _check_length(prompt)
        variables = {k: v for k, v in prompt.template_kwargs.items() if k != "chat_template"}
        if taken := sorted(RESERVED & variables.keys()):
            problem = f"chat_template_kwargs cannot set {taken[0]}."
            raise InvalidRequest("chat_template_kwargs", problem)
        knows_developer = re.search("[\"']developer[\"']", template.source)

        def run(chat: Chat) -> str:
            return template.render(
                chat.messages if knows_developer else _without_developer(chat.messages),
                {
                    **variables,
                    "tools": list(chat.tools) or None,
                    "add_generation_prompt": chat.add_generation_prompt,
                    "continue_final_message": chat.continue_final_message,
                },
            )

        is_for_tools = template is self.templates.get(TOOL_USE)
        form = format_of(template.source, self.parsers.tool_call_parser)
        try:
            text = render_with_tools(prompt, template, is_for_tools, form, run)
        except TemplateFailure as error:
            raise InvalidRequest("messages", f"The chat template refused them: {error}") from error
        check_prompt(len(text), "messages")
        return _valid(text, "messages")

    def shown_bytes(self, token: int, first: bool, with_special: bool = False) -> bytes:
        hidden = token in self.vocabulary.hidden and not with_special
        return b"" if hidden else self.vocabulary.token_bytes(token, first)

    def decode(self, tokens: Sequence[int], with_special: bool = False) -> str:
        data = bytearray()
        for token in tokens:
            data += self.shown_bytes(token, not data, with_special)
        return data.decode(errors="replace")

    def _without_template(self, chat: Chat) -> list[int]:
        _check_length(chat)
        chat = described(chat, format_of("", self.parsers.tool_call_parser))
        for message in chat.messages:
            _valid(message["content"], "messages")
        for name, asked in (
            ("chat_template_kwargs", chat.template_kwargs),
            ("add_generation_prompt", not chat.add_generation_prompt),
        ):
            if asked:
                problem = f"{name} needs a chat template. Start the server with --chat-template."
                raise InvalidRequest(name, problem)
        if ids := self.vocabulary.encode_chat(_without_developer(chat.messages)):
            return ids
        raise InvalidRequest(
            "messages",
            "This base model has no chat template. Start the server with --chat-template, "
            "or use /v1/completions.",
        )

    def _fast(self, files: TokenizerFiles) -> tuple[dict[str, str], list[Any]]:
        if not files.has(FAST) and files.has(PIECES):
            refuse_stand_ins(files.folder / PIECES)
        try:
            full = load_pretrained(files.folder)
        except ValueError as error:
            raise ValueError(files.cause(str(error))) from error
        self._base = FastVocabulary(full.backend_tokenizer)
        self._classes = [files.declared_class, type(full).__name__]
        for name in overlay.SETTINGS:
            saved = files.settings.get(name)
            self._settings[name] = getattr(full, name, None) if saved is None else saved
        self.special_tokens = dict(full.special_tokens_map)
        return self.saved_templates, [full.eos_token_id]

    def _chatglm(self, files: TokenizerFiles) -> tuple[dict[str, str], list[Any]]:
        """The template in its config only imitates the format that it was trained on."""
        added = (files.settings.get("added_tokens_decoder") or {}).items()
        has_roles = "chatglm2" not in str(files.saved_settings.get("name_or_path")).lower()
        plain = chatglm.ChatGlmVocabulary(files.folder / PIECES, has_roles)
        self._base = plain.extended([token | {"id": int(i)} for i, token in added])
        self.special_tokens = {"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"}
        sources = self.saved_templates if files.has("chat_template.jinja") else {}
        return sources, list(chatglm.STOP_TOKENS)

    def _use(self, sources: dict[str, str]) -> None:
        self.templates = {n: ChatTemplate(text, self.special_tokens) for n, text in sources.items()}

    def _id_of(self, token: int | str) -> int | None:
        return token if isinstance(token, int) else self.vocabulary.token_id(token)

    def _extend(self, tokens: AddedTokens) -> Vocabulary:
        try:
            vocabulary = self._base.extended(tokens)
        except Exception as error:
            raise invalid(f"its added tokens do not fit the base's tokenizer: {error}") from error
        for token in tokens:
            if (found := vocabulary.token_id(token["content"])) != token["id"]:
                raise invalid(
                    f"it gives the token {token['content']!r} the id {token['id']}, and the "
                    f"base's tokenizer gives it {found}. Serve it on the base it was trained on."
                )
        return vocabulary


def _check_length(chat: Chat) -> None:
    check_prompt(sum(len(message.get("content") or "") for message in chat.messages), "messages")


def _without_developer(messages: Messages) -> Messages:
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]


def _valid(text: str, parameter: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(parameter, f"The text is not valid Unicode: {error}") from error
    return text
