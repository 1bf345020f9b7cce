"""One request's way through a pod: it keeps its adapter, is counted, and fails with a status."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.serving import drain
from lorafleet_fleet.serving.slow_readers import read_ahead
from lorafleet_fleet.serving.web import RETRY_AFTER, ApiError
from lorafleet_server.api.adapters.loader import EngineLoader
from lorafleet_server.api.adapters.manager import AdapterManager
from lorafleet_server.api.admission import BACKLOG, Admission, Reservation
from lorafleet_server.api.metrics import PodMetrics
from lorafleet_server.engine.ipc.client import EngineClient, RequestGroup
from lorafleet_server.engine.request import EngineError, InvalidRequest
from lorafleet_server.text.choices import Choice, generate
from lorafleet_server.text.preparation import prepare
from lorafleet_server.text.request import ChoiceOutput, GenerationRequest
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class GenerationService:
    engine: EngineClient
    loader: EngineLoader
    adapters: AdapterManager
    metrics: PodMetrics
    admission: Admission = field(default_factory=Admission)

    async def generate(
        self,
        model: str,
        digest: str | None,
        count: int,
        plan: Callable[[Tokenizer], GenerationRequest],
        is_check: bool,
    ) -> AsyncGenerator[ChoiceOutput]:
        """Of `count` choices, as they come. Begin it with no await after `holdings.resolve`."""

        async def planned() -> tuple[GenerationRequest, Tokenizer]:
            tokenizer = await self.loader.tokenizer(digest)
            return await asyncio.to_thread(plan, tokenizer), tokenizer  # it may run the template

        if self.engine.has_stopped:
            raise ApiError(503, "engine_stopped", "The engine has stopped.", headers=RETRY_AFTER)
        with (
            self.admission.reserve(digest, count, is_check) as reservation,
            self._answering(digest),
        ):
            key = (digest, "check") if is_check else digest
            request, tokenizer = await self.admission.run_limited(key, planned)
            choices = await self.admission.run_limited(
                (digest, "schema") if request.constraint else key,
                lambda: prepare(request, tokenizer, digest, self.engine.limits),
            )
            with self.metrics.request(model, choices, not is_check) as note, _failing_if_drained():
                async with contextlib.aclosing(
                    self._generate(choices, reservation, note)
                ) as outputs:
                    async for output in outputs:
                        yield output

    def _generate(
        self,
        choices: Sequence[Choice],
        reservation: Reservation,
        note: Callable[[ChoiceOutput], None],
    ) -> AsyncGenerator[ChoiceOutput]:
        """A reply that waits for its reader holds nothing in the queue or in the engine."""
        group = RequestGroup(self.engine)

        async def generated() -> AsyncGenerator[ChoiceOutput]:
            with reservation:
                async with contextlib.aclosing(generate(group, choices)) as outputs:
                    async for output in outputs:
                        note(output)
                        yield output

        @contextlib.contextmanager
        def paused() -> Iterator[None]:
            with reservation.vacated(), group.paused():
                yield

        return read_ahead(generated(), BACKLOG, paused)

    async def with_tokenizer(self, digest: str | None, work: Callable[[Tokenizer], T]) -> T:
        """For a request that generates nothing. Call it with no await after `holdings.resolve`."""

        async def done() -> T:
            return await asyncio.to_thread(work, await self.loader.tokenizer(digest))

        with self.admission.reserve(digest, 1), self._answering(digest):
            return await self.admission.run_limited(digest, done)

    @contextlib.contextmanager
    def _answering(self, digest: str | None) -> Iterator[None]:
        try:
            with self.adapters.in_use(digest):
                yield
        except InvalidRequest as error:
            raise ApiError(400, "invalid_request", str(error), error.parameter) from error
        except Refusal as refusal:
            if digest and refusal.reason == Reason.DIGEST_MISMATCH:
                self.adapters.discard(digest)
            raise ApiError.of(refusal) from refusal
        except EngineError as error:
            fault = (503, "engine_stopped") if self.engine.has_stopped else (500, "engine_error")
            raise ApiError(*fault, f"Generation failed: {error}.") from error


@contextlib.contextmanager
def _failing_if_drained() -> Iterator[None]:
    """Unlike a request that its client cancels, one that a drain cuts short is not billed."""
    try:
        yield
    except asyncio.CancelledError:
        if drain.is_over():
            raise ApiError.draining() from None
        raise
