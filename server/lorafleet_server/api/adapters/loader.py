"""Gives adapters to our own engine, and keeps the tokenizers that they bring."""

import asyncio
from pathlib import Path

from lorafleet_adapters.artifact import Text, read_header
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.messages import Usage
from lorafleet_server.engine.ipc.client import EngineClient
from lorafleet_server.engine.request import EngineError, SamplingParams
from lorafleet_server.text.tokenization.tokenizer import Tokenizer


class EngineLoader:
    """The `Loader` for our own engine."""

    def __init__(self, engine: EngineClient, tokenizer: Tokenizer) -> None:
        self.engine = engine
        self._tokenizer = tokenizer
        self._texts: dict[str, Text] = {}  # by digest, where it differs from the base's

    async def add(self, digest: str, artifact: Path) -> None:
        """Loads an adapter and generates a probe token through it, or raises a `Refusal`."""
        header = await asyncio.to_thread(read_header, artifact)
        self.engine.add_adapter(digest, artifact, header.vocab_size)
        if header.text != Text():
            self._texts[digest] = header.text
        tokenizer = await self.tokenizer(digest)  # it refuses tokens that cannot be added
        # Ordinary tokens: a padding token's embedding may be zero, and would hide any fault.
        size = min(tokenizer.vocabulary.size, self.engine.limits.vocabulary(digest))
        probe = self.engine.generate(
            [size // 3, size // 2], SamplingParams(max_tokens=1), digest, is_probe=True
        )
        try:
            async for _ in probe:
                pass
        except EngineError as error:
            message = f"the adapter cannot generate a token: {error}."
            raise Refusal(Reason.LOAD_FAILED, message, self.engine.has_stopped) from error

    def remove(self, digest: str) -> None:
        """Unloads an adapter."""
        self._texts.pop(digest, None)
        self.engine.remove_adapter(digest)

    def usage(self) -> Usage:
        """The adapters in the engine's memory, as of its last step."""
        stats = self.engine.stats
        return Usage(
            in_memory=set(self.engine.in_memory),
            adapter_bytes_used=stats.adapter_bytes_used,
            adapter_bytes=stats.adapter_bytes,
        )

    async def tokenizer(self, digest: str | None) -> Tokenizer:
        """An adapter's tokenizer, or the base's for None."""
        if text := self._texts.get(digest or ""):
            return await asyncio.to_thread(self._tokenizer.for_adapter, text)
        return self._tokenizer
