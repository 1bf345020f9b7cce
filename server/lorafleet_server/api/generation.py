"""One request's way through a pod: it keeps its adapter, is counted, and fails with a status."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.web import ApiError
from lorafleet_server.api.admission import Admission
from lorafleet_server.api.holdings import Holdings
from lorafleet_server.api.loader import EngineLoader
from lorafleet_server.api.metrics import PodMetrics
from lorafleet_server.engine.client import EngineClient
from lorafleet_server.engine.request import EngineError, InvalidRequest
from lorafleet_server.text.choices import generate
from lorafleet_server.text.job import Job, Piece
from lorafleet_server.text.preparation import prepare
from lorafleet_server.text.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Generator:
    engine: EngineClient
    loader: EngineLoader
    holdings: Holdings
    metrics: PodMetrics
    admission: Admission = field(default_factory=Admission)

    async def pieces(
        self, model: str, digest: str | None, count: int, plan: Callable[[Tokenizer], Job]
    ) -> AsyncGenerator[Piece]:
        """Of `count` choices, as they come. Begin it with no await after `holdings.resolve`."""

        async def planned() -> tuple[Job, Tokenizer]:
            tokenizer = await self.loader.tokenizer(digest)
            return await asyncio.to_thread(plan, tokenizer), tokenizer  # it may run the template

        with self._answering(model, digest, count):
            line = (digest, "check") if model == digest else digest
            job, tokenizer = await self.admission.in_turn(line, planned)
            choices = await self.admission.in_turn(
                (digest, "schema") if job.constraint else line,
                lambda: prepare(job, tokenizer, digest, self.engine.limits),
            )
            with self.metrics.request(model, choices) as note:
                async with contextlib.aclosing(generate(self.engine, choices)) as pieces:
                    async for piece in pieces:
                        note(piece)
                        yield piece

    async def with_tokenizer(self, digest: str | None, work: Callable[[Tokenizer], T]) -> T:
        """For a request that generates nothing. Call it with no await after `holdings.resolve`."""

        async def done() -> T:
            return await asyncio.to_thread(work, await self.loader.tokenizer(digest))

        with self._answering(None, digest, 1):
            return await self.admission.in_turn(digest, done)

    @contextlib.contextmanager
    def _answering(self, model: str | None, digest: str | None, count: int) -> Iterator[None]:
        try:
            with self.admission.place(model, digest, count), self.holdings.answering(digest):
                yield
        except InvalidRequest as error:
            raise ApiError(400, "invalid_request", str(error), error.parameter) from error
        except Refusal as refusal:
            if digest and refusal.reason == Reason.DIGEST_MISMATCH:
                self.holdings.give_up(digest)
            raise ApiError.of(refusal) from refusal
        except EngineError as error:
            fault = (503, "engine_stopped") if self.engine.has_stopped else (500, "engine_error")
            raise ApiError(*fault, f"Generation failed: {error}.") from error
