"""A pod without its server: a base and named adapters, for a caller in the same process."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.sources.location import trusted_source
from lorafleet_adapters.storage.store import Store
from lorafleet_adapters.storage.temporary import temporary_folder
from lorafleet_adapters.text.generation_config import not_applied
from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet.serving import request_limits
from lorafleet_server.api.adapters.loader import EngineLoader
from lorafleet_server.description import describe
from lorafleet_server.engine.ipc import messages
from lorafleet_server.engine.ipc.client import engine_process
from lorafleet_server.engine.request import EngineError
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.choices import Choice, generate
from lorafleet_server.text.preparation import prepare
from lorafleet_server.text.request import ChoiceOutput, GenerationRequest
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Embedded:
    """All its methods run on one event loop."""

    def __init__(self, loader: EngineLoader, pipeline: Pipeline, base: BaseDescription) -> None:
        self._loader = loader
        self._pipeline = pipeline
        self._base = base
        self._digests: dict[str, str] = {}  # by name
        self._users: Counter[str] = Counter()  # the names and the calls that keep each digest
        self._adding = asyncio.Lock()

    async def names(self) -> list[str]:
        return list(self._digests)

    async def add(self, name: str, location: str) -> None:
        async with self._adding:
            if name in self._digests:
                raise ValueError(f"The name {name!r} is in use. Remove it, or choose another.")
            prepared = await self._pipeline.prepare(trusted_source(location), self._base)
            digest = prepared.digest
            is_new = digest not in self._users
            with self._using([digest]):
                if is_new:
                    await self._loader.add(digest, self._pipeline.store.path(digest))
                self._digests[name] = digest
                self._users[digest] += 1
        for warning in prepared.summary.warnings:
            log.warning("%r: %s", name, warning)

    async def remove(self, name: str) -> None:
        self._release(self._digest(name))
        del self._digests[name]

    async def answer(
        self,
        request: GenerationRequest,
        adapters: Sequence[str | None],
        deliver: Callable[[ChoiceOutput], None],
    ) -> None:
        """Each of the job's prompts has its own adapter. If one is refused, none is begun."""
        digests = [None if name is None else self._digest(name) for name in adapters]
        engine, choices = self._loader.engine, list[Choice]()
        with self._using(filter(None, digests)):
            for prompt, digest in zip(request.prompts, digests, strict=True):
                tokenizer, own = (
                    await self._loader.tokenizer(digest),
                    replace(request, prompts=[prompt]),
                )
                choices += await prepare(own, tokenizer, digest, engine.limits, len(choices))
            async with contextlib.aclosing(generate(engine, choices)) as outputs:
                async for output in outputs:
                    deliver(output)

    def _digest(self, name: str) -> str:
        if name not in self._digests:
            raise ValueError(f"There is no adapter {name!r}. Add it with add_adapter.")
        return self._digests[name]

    @contextlib.contextmanager
    def _using(self, digests: Iterable[str]) -> Iterator[None]:
        held = set(digests)
        self._users.update(held)
        try:
            yield
        finally:
            for digest in held:
                self._release(digest)

    def _release(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self._loader.remove(digest)
            if not self._adding.locked():  # else the same file may just have been stored again
                self._pipeline.store.remove(digest)


@contextlib.asynccontextmanager
async def embedded(
    name: str, revision: str | None, chat_template: str | None, settings: EngineSettings
) -> AsyncIterator[Embedded]:
    request_limits.current()  # so that a bad value shows now
    async with contextlib.AsyncExitStack() as stack:
        engine = await stack.enter_async_context(engine_process())
        try:
            model = await in_own_thread(lambda: locate(name, revision))
            tokenizer, _ = await asyncio.gather(
                in_own_thread(lambda: Tokenizer(model.folder, chat_template)),
                engine.start(messages.Start(model, settings)),
            )
        except ModelError as error:
            raise EngineError(f"cannot load {name}: {error}") from error
        for warning in not_applied(tokenizer.defaults):
            log.warning("%s", warning)
        stack.callback(asyncio.create_task(engine.listen()).cancel)
        # Not tempfile's, which a fork of this process would remove as it exits.
        folder = stack.enter_context(temporary_folder("lorafleet-embedded-"))
        pipeline = Pipeline(Store(folder))
        stack.push_async_callback(pipeline.close)
        yield Embedded(EngineLoader(engine, tokenizer), pipeline, describe(name, model, tokenizer))
