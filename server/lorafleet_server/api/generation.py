"""One request's way through a pod: text to tokens, tokens from the engine, and back to text."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.web import ApiError
from lorafleet_server.api.holdings import Holdings
from lorafleet_server.api.loader import EngineLoader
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
    token_bytes: Callable[[int], bytes]  # of the vocabulary that the token is from


@dataclass(frozen=True)
class Generator:
    engine: EngineClient
    loader: EngineLoader
    holdings: Holdings

    async def pieces(
        self, body: CompletionRequest | ChatRequest, digest: str | None
    ) -> AsyncGenerator[Piece]:
        try:
            with self.holdings.answering(digest):
                tokenizer = await self.loader.tokenizer(digest)
                prompt = await _prompt(body, tokenizer, self.engine.limits.max_model_len)
                first = isinstance(body, ChatRequest)
                # ChatGLM's reply begins with a line for a tool's name, which is empty for text.
                reader = Detokenizer(body.stop, trim_start=first and tokenizer.is_chatglm)
                sampling = self._sampling(body, len(prompt), tokenizer)
                outputs = self.engine.generate(prompt, sampling, digest)
                spell = tokenizer.vocabulary.token_bytes
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        reason = output.finish_reason
                        data = tokenizer.shown_bytes(output.token.id, first)
                        first = False
                        text = reader.add(b"" if reason == "stop" else data, reason is not None)
                        reason = "stop" if reader.stopped else reason
                        counts = len(prompt), output.cached_tokens
                        yield Piece(text, output.token, reason, *counts, spell)
                        if reason:
                            return
        except InvalidRequest as error:
            raise ApiError(400, "invalid_request", str(error), error.parameter) from error
        except Refusal as refusal:
            if digest and refusal.reason == Reason.DIGEST_MISMATCH:
                self.holdings.give_up(digest)
            raise ApiError.of(refusal) from refusal
        except EngineError as error:
            fault = (503, "engine_stopped") if self.engine.has_stopped else (500, "engine_error")
            raise ApiError(*fault, f"Generation failed: {error}.") from error

    def _sampling(
        self, body: CompletionRequest | ChatRequest, prompt_tokens: int, tokenizer: Tokenizer
    ) -> Sampling:
        room = self.engine.limits.max_model_len - prompt_tokens
        if isinstance(body, ChatRequest):
            if body.top_logprobs and not body.logprobs:
                raise InvalidRequest("top_logprobs", "top_logprobs needs logprobs to be true.")
            lengths = [body.max_completion_tokens, body.max_tokens, room]
            logprobs = body.top_logprobs if body.logprobs else None
        else:
            lengths, logprobs = [body.max_tokens, min(room, _COMPLETION_TOKENS)], body.logprobs

        def chosen(name: str, fallback: float) -> float:
            values = (getattr(body, name), tokenizer.defaults.get(name), fallback)
            return next(value for value in values if value is not None)

        return Sampling(
            max_tokens=next(length for length in lengths if length is not None),
            temperature=chosen("temperature", 1.0),
            top_p=chosen("top_p", 1.0),
            top_k=max(0, int(chosen("top_k", 0))),
            seed=body.seed,
            stop_tokens=frozenset() if body.ignore_eos else tokenizer.stop_tokens,
            logprobs=logprobs,
        )


async def _prompt(
    body: CompletionRequest | ChatRequest, tokenizer: Tokenizer, context: int
) -> list[int]:
    if isinstance(body, ChatRequest):
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        return await asyncio.to_thread(tokenizer.encode_chat, messages, context)
    if isinstance(body.prompt, str):
        return await asyncio.to_thread(tokenizer.encode, body.prompt, True, context)
    return body.prompt
