"""One request's way through a pod: text to tokens, tokens from the engine, and back to text."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.web import ApiError
from lorafleet_server.api.holdings import Holdings
from lorafleet_server.api.protocol import ChatRequest, CompletionRequest
from lorafleet_server.engine.client import EngineClient
from lorafleet_server.engine.request import EngineError, InvalidRequest, Sampling, Token
from lorafleet_server.text.detokenizer import Detokenizer
from lorafleet_server.text.tokenizer import Tokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Piece:
    """One token, and the text that it set free."""

    text: str
    token: Token
    finish_reason: str | None
    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Generator:
    engine: EngineClient
    tokenizer: Tokenizer
    holdings: Holdings

    async def pieces(
        self, body: CompletionRequest | ChatRequest, digest: str | None
    ) -> AsyncGenerator[Piece]:
        try:
            with self.holdings.using(digest) if digest else contextlib.nullcontext():
                prompt = await self._prompt(body)
                reader, first = Detokenizer(body.stop), isinstance(body, ChatRequest)
                outputs = self.engine.generate(prompt, self._sampling(body, len(prompt)), digest)
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        reason = output.finish_reason
                        data = self.tokenizer.shown_bytes(output.token.id, first)
                        first = False
                        text = reader.add(b"" if reason == "stop" else data, reason is not None)
                        reason = "stop" if reader.stopped else reason
                        yield Piece(text, output.token, reason, len(prompt), output.cached_tokens)
                        if reason:
                            return
        except InvalidRequest as error:
            raise ApiError(400, "invalid_request", str(error), error.parameter) from error
        except Refusal as refusal:
            raise ApiError.of(refusal) from refusal
        except EngineError as error:
            status = 503 if self.engine.has_stopped else 500
            raise ApiError(status, "engine_error", f"Generation failed: {error}.") from error

    async def _prompt(self, body: CompletionRequest | ChatRequest) -> list[int]:
        if isinstance(body, ChatRequest):
            messages = [message.model_dump(exclude_none=True) for message in body.messages]
            return await asyncio.to_thread(self.tokenizer.encode_chat, messages)
        if isinstance(body.prompt, str):
            return await asyncio.to_thread(self.tokenizer.encode, body.prompt)
        return body.prompt

    def _sampling(self, body: CompletionRequest | ChatRequest, prompt_tokens: int) -> Sampling:
        room = self.engine.limits.max_model_len - prompt_tokens
        if isinstance(body, ChatRequest):
            if body.top_logprobs and not body.logprobs:
                raise InvalidRequest("top_logprobs", "top_logprobs needs logprobs to be true.")
            lengths = [body.max_completion_tokens, body.max_tokens, room]
            logprobs = body.top_logprobs if body.logprobs else None
        else:
            lengths, logprobs = [body.max_tokens, min(room, _COMPLETION_TOKENS)], body.logprobs

        def chosen(name: str, fallback: float) -> float:
            values = (getattr(body, name), self.tokenizer.defaults.get(name), fallback)
            return next(value for value in values if value is not None)

        return Sampling(
            max_tokens=next(length for length in lengths if length is not None),
            temperature=chosen("temperature", 1.0),
            top_p=chosen("top_p", 1.0),
            top_k=max(0, int(chosen("top_k", 0))),
            seed=body.seed,
            stop_tokens=frozenset(() if body.ignore_eos else self.tokenizer.stop_tokens.values()),
            logprobs=logprobs,
        )
