"""Pieces as OpenAI's replies: a completion or a chat, whole or in chunks."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from lorafleet_server.api.generation import Piece
from lorafleet_server.engine.request import Token

Json = dict[str, Any]
Spell = Callable[[int], bytes]

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


class CompletionFormat:
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str) -> None:
        identity = f"{self.prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._tokens = 0
        self._characters = 0

    def whole(self, pieces: Sequence[Piece]) -> Json:
        reply = self._head | {"object": self.whole_kind, "choices": [self._choice(pieces, False)]}
        return reply | {"usage": self._usage(pieces[-1])}

    def chunk(self, piece: Piece) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [self._choice([piece], True)]}

    def usage_chunk(self, last: Piece) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage(last)}

    def _choice(self, pieces: Sequence[Piece], streamed: bool) -> Json:
        tokens, spell = [piece.token for piece in pieces], pieces[0].token_bytes
        choice = {
            "index": 0,
            **self._content("".join(piece.text for piece in pieces), streamed),
            "logprobs": None if tokens[0].logprob is None else self._logprobs(tokens, spell),
            "finish_reason": pieces[-1].finish_reason,
        }
        self._tokens += len(pieces)
        return choice

    def _usage(self, last: Piece) -> Json:
        return {
            "prompt_tokens": last.prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": last.prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        }

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token], spell: Spell) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._characters)
            # Each character has exactly one byte that is not a continuation.
            self._characters += sum(byte >> 6 != 2 for byte in spell(token.id))
        return {
            "tokens": [_spelling(spell(token.id)) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [
                {_spelling(spell(i)): _finite(p) for i, p in [*t.alternatives, (t.id, t.logprob)]}
                for t in tokens
            ],
            "text_offset": offsets,
        }


class ChatFormat(CompletionFormat):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, streamed: bool) -> Json:
        role = {} if self._tokens else {"role": "assistant"}
        return {"delta" if streamed else "message": role | {"content": text}}

    def _logprobs(self, tokens: Sequence[Token], spell: Spell) -> Json:
        return {
            "content": [
                _entry(spell(token.id), token.logprob)
                | {"top_logprobs": [_entry(spell(i), p) for i, p in token.alternatives]}
                for token in tokens
            ]
        }


def _entry(data: bytes, logprob: float | None) -> Json:
    return {"token": _spelling(data), "logprob": _finite(logprob), "bytes": list(data)}


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)
