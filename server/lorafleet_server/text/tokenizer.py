"""The base model's tokenizer, chat template and generation defaults."""

import re
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lorafleet_adapters.reading.text import read_object
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.models.config import ModelError

_BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None) -> None:
        try:
            self._full: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._fast = self._full.backend_tokenizer
        except Exception as error:  # `tokenizers` raises plain exceptions
            raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
        # Training may leave these in tokenizer.json, and they would cut or pad a prompt.
        self._fast.no_truncation()
        self._fast.no_padding()
        own = self._full.chat_template
        self.own_template: str | None = own.get("default") if isinstance(own, dict) else own
        self.template = chat_template or self.own_template
        self.size = len(self._full)
        self.added_tokens: dict[str, int] = self._full.get_added_vocab()
        self._special = {i for i, t in self._fast.get_added_tokens_decoder().items() if t.special}
        self._byte_level = "ByteLevel" in repr(self._fast.decoder)
        self._some_text = self.encode("a", add_special_tokens=False)
        generation = folder / "generation_config.json"
        self.defaults = read_object(generation if generation.exists() else folder / "config.json")
        ids = self.defaults.get("eos_token_id")
        stops = {*(ids if isinstance(ids, list) else [ids]), self._full.eos_token_id} - {None}
        self.stop_tokens = {self._fast.id_to_token(i) or str(i): i for i in sorted(stops)}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest("prompt", f"The prompt is not valid Unicode: {error}") from error
        # Only the batch call gives up the GIL.
        (encoding,) = self._fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self.template:
            raise InvalidRequest(
                "messages",
                "This base model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
            )
        try:
            text = self._full.apply_chat_template(
                messages, chat_template=self.template, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InvalidRequest("messages", f"The chat template refused them: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """Exact, though a token may hold part of a character. A `first` one may lose its space."""
        piece: str = self._fast.id_to_token(token) or ""
        if piece in self.added_tokens:
            return piece.encode()
        if self._byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):  # SentencePiece's fallback
            return bytes.fromhex(byte[1])
        before = [] if first else self._some_text
        text: str = self._fast.decode([*before, token])
        return text.removeprefix(self._fast.decode(before)).encode()

    def shown_bytes(self, token: int, first: bool) -> bytes:
        return b"" if token in self._special else self.token_bytes(token, first)
