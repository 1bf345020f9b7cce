"""Pieces as a chat's reply, whole or in chunks."""

from collections.abc import Sequence

from lorafleet_fleet.serving.replies import Json
from lorafleet_server.api.protocol.chat import ChatRequest
from lorafleet_server.api.protocol.tools import FunctionTool
from lorafleet_server.api.replies.completions import Each, Format, finite, prompt_logprobs, spelling
from lorafleet_server.engine.request import Token
from lorafleet_server.text.job import Job, Piece
from lorafleet_server.text.parsing.reply import ReplyReader, ReplyShape
from lorafleet_server.text.tokenization.tokenizer import Tokenizer


class _Message:
    """One choice's message, as far as it has been read."""

    def __init__(self, shape: ReplyShape, streamed: bool) -> None:
        self.reader = ReplyReader(shape, streamed)
        self.calls = 0
        self.is_empty = True
        self._form = shape.form

    def read(self, pieces: Sequence[Piece]) -> Json:
        """What the pieces add to it, as a chunk's delta."""
        fields: Json = {}
        calls: dict[int, Json] = {}
        for piece in pieces:
            reason = piece.finish_reason
            for kind, text in self.reader.add(piece.text, reason is not None, reason == "stop"):
                self.is_empty = False
                if kind == "call":
                    self.calls += 1
                    named = {"type": "function", "function": {"name": text, "arguments": ""}}
                    calls[self.calls - 1] = {"id": self._form.new_id(), **named}
                elif kind == "arguments":
                    call = calls.setdefault(self.calls - 1, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                else:
                    name = "content" if kind == "text" else kind
                    fields[name] = fields.get(name, "") + text
        if calls:
            fields["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        return fields


class ChatFormat(Format):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest) -> None:
        super().__init__(body)
        self._body = body
        self._messages: dict[int, _Message] = {}

    def job(self, tokenizer: Tokenizer) -> Job:
        job, self._shape = self._body.turn(tokenizer)
        return job

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return super().whole(pieces) | prompt_logprobs(pieces[0], self._body.prompt_logprobs)

    def usage(self) -> Json:
        thought = sum(message.reader.reasoning_tokens for message in self._messages.values())
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": thought}}

    def choice(self, pieces: Sequence[Piece]) -> Json:
        message: Json = {"role": "assistant", "content": None} | self._read(pieces)
        for call in message.get("tool_calls") or ():
            del call["index"]
        return self._around(pieces) | {"message": message}

    def deltas(self, piece: Piece) -> list[Json]:
        role = {} if piece.index in self._messages else {"role": "assistant"}
        delta = role | self._read([piece])
        return [self._around([piece]) | {"delta": delta}]

    def _read(self, pieces: Sequence[Piece]) -> Json:
        if (index := pieces[0].index) not in self._messages:
            self._messages[index] = _Message(self._shape, self._body.stream)
        message = self._messages[index]
        fields = message.read(pieces)
        # Content is null only where calls or reasoning may stand in its place.
        if not self._shape.marks or (message.is_empty and pieces[-1].finish_reason):
            fields.setdefault("content", "")
        if not self._body.include_reasoning:
            fields.pop("reasoning", None)
        return fields

    def _around(self, pieces: Sequence[Piece]) -> Json:
        last = pieces[-1]
        called = last.finish_reason == "stop" and self._messages[last.index].calls
        if self._shape.must_call and last.stop_reason is not None:
            called = False  # the client's stop may have cut its arguments
        # OpenAI and vLLM both say "stop" after a call that the client named.
        named = isinstance(self._body.tool_choice, FunctionTool)
        return {
            "index": last.index,
            "logprobs": _logprobs(pieces, self._each) if self._body.logprobs else None,
            "finish_reason": "tool_calls" if called and not named else last.finish_reason,
            "stop_reason": last.stop_reason,
        }


def _logprobs(pieces: Sequence[Piece], each: Each) -> Json:
    spell = pieces[0].token_bytes

    def describe(token: Token) -> Json:
        likeliest = [_entry(spell(i), logprob) for i, logprob in token.alternatives]
        return _entry(spell(token.id), token.logprob) | {"top_logprobs": likeliest}

    return {"content": each(describe, (piece.token for piece in pieces if piece.token))}


def _entry(data: bytes, logprob: float | None) -> Json:
    return {"token": spelling(data), "logprob": finite(logprob), "bytes": list(data)}
