"""Between text and token ids, for a tokenizer that the `tokenizers` library runs."""

import json
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from lorafleet_adapters.text.behaviour import Behaviour, behaviour_of
from lorafleet_adapters.text.chat import Messages

AddedTokens = Sequence[dict[str, Any]]

# A byte-level tokenizer spells printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(code): bytes([byte]) for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}


class Vocabulary(Hashable, Protocol):
    """Converts between text and token ids."""

    size: int
    added_tokens: dict[str, int]
    hidden: set[int]  # special tokens, which a reply does not show

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text's tokens, with or without those that the tokenizer adds, such as BOS."""

    def encode_chat(self, messages: Messages) -> list[int] | None:
        """A chat's tokens, for a model with a built-in format in place of a template, or None."""

    def token_id(self, piece: str) -> int | None:
        """The id of a token with exactly this spelling, if there is one."""

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """A token's bytes, which may be part of a character. A `first` one may lose its space."""


class BaseVocabulary(Vocabulary, Protocol):
    """A base's vocabulary, which adapters are compared with and may extend."""

    def behaviour(self) -> Behaviour:
        """What it does, in a form that can be compared. It takes a second for a large one."""

    def extended(self, added: AddedTokens) -> Vocabulary:
        """A copy with added tokens. A token whose id is taken renames the one that has it."""


def load_pretrained(folder: Path) -> Any:
    """The tokenizer that transformers loads from a folder, with no remote code."""
    from transformers import AutoTokenizer  # not at the top, since a worker needs the rest alone

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def fallback_byte(piece: str) -> bytes | None:
    """The byte that a piece such as `<0x0A>` stands for in SentencePiece, or None."""
    byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else None


class FastVocabulary:
    """The `BaseVocabulary` around a `tokenizers.Tokenizer`."""

    def __init__(self, fast: Any) -> None:
        self.fast = fast
        # Training may leave these in tokenizer.json, and they would cut or pad a prompt.
        fast.no_truncation()
        fast.no_padding()
        added = fast.get_added_tokens_decoder()
        self.size: int = fast.get_vocab_size()
        self.added_tokens: dict[str, int] = {token.content: i for i, token in sorted(added.items())}
        self.hidden = {i for i, token in added.items() if token.special}
        self._byte_level = "ByteLevel" in repr(fast.decoder)
        self._some_text = self.encode("a", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch call gives up the GIL.
        (encoding,) = self.fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: Messages) -> None:
        return None

    def token_id(self, piece: str) -> int | None:
        found: int | None = self.fast.token_to_id(piece)
        return found

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        piece: str = self.fast.id_to_token(token) or ""
        if self._byte_level and piece not in self.added_tokens:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := fallback_byte(piece):
            return byte
        if self._byte_level or token in self.hidden:
            return piece.encode()
        before = [] if first else self._some_text
        text: str = self.fast.decode([*before, token])
        return text.removeprefix(self.fast.decode(before)).encode()

    def behaviour(self) -> Behaviour:
        return behaviour_of(self.fast)

    def extended(self, added: AddedTokens) -> "FastVocabulary":
        saved, by_id = json.loads(self.fast.to_str()), {token["id"]: token for token in added}
        everything = {token["id"]: token for token in saved["added_tokens"]} | by_id
        saved["added_tokens"] = [everything[number] for number in sorted(everything)]
        pieces = saved["model"]["vocab"]
        if isinstance(pieces, dict):
            saved["model"]["vocab"] = {
                by_id[i]["content"] if i in by_id else piece: i for piece, i in pieces.items()
            }
        else:  # Unigram's list of [piece, score]
            for number in (number for number in by_id if number < len(pieces)):
                pieces[number][0] = by_id[number]["content"]
        fast = tokenizers.Tokenizer.from_str(json.dumps(saved))
        fast.encode_special_tokens = self.fast.encode_special_tokens  # which its JSON lacks
        return FastVocabulary(fast)
