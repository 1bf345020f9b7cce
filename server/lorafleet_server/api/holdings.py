"""The adapters that this pod offers. One is offered only after it has generated a token here.

A digest stays while the operator pins it, a loaded name leads to it, or a request is using it.
"""

import asyncio
import contextlib
import logging
import shutil
from collections import Counter
from collections.abc import Iterator

from lorafleet_adapters.artifact import Text, read_header
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.location import trusted_source
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import PinRequest
from lorafleet_fleet.changes import Changes
from lorafleet_server.engine.client import EngineClient
from lorafleet_server.engine.request import EngineError, Sampling
from lorafleet_server.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_PINNED_SHARE = 0.8  # of the disk


class Holdings:
    def __init__(
        self,
        engine: EngineClient,
        pipeline: Pipeline,
        peers: AdminClient,
        tokenizer: Tokenizer,
        base: BaseDescription,
    ) -> None:
        self.base = base
        self.base_name = base.served_name
        self.store = pipeline.store
        self.changes = Changes()
        self.pins: dict[str, list[str]] = {}  # the operator's names for each digest
        self.loaded: dict[str, str] = {}  # by name, from the load route or the command line
        self._engine = engine
        self._pipeline = pipeline
        self._peers = peers
        self._tokenizer = tokenizer
        self._texts: dict[str, Text] = {}  # of those whose tokenizer is not the base's
        self._disk_bytes = int(shutil.disk_usage(self.store.folder).free * _PINNED_SHARE)
        self._sizes: dict[str, int] = {}  # of each digest that the engine knows
        self._users: Counter[str] = Counter()
        self._names_loading: set[str] = set()
        self._unused_files: set[str] = set()

    @property
    def free_bytes(self) -> int:
        return self._disk_bytes - sum(self._sizes.values())

    def names(self) -> dict[str, str]:
        return {name: digest for digest, names in self.pins.items() for name in names} | self.loaded

    def offers(self, digest: str) -> bool:
        return digest in self.pins or digest in self.loaded.values()

    @contextlib.contextmanager
    def using(self, digest: str) -> Iterator[None]:
        self._users[digest] += 1
        try:
            yield
        finally:
            self._users[digest] -= 1
            self._collect(digest)

    async def tokenizer(self, digest: str | None) -> Tokenizer:
        if text := self._texts.get(digest or ""):
            return await asyncio.to_thread(self._tokenizer.for_adapter, text)
        return self._tokenizer

    async def load(self, name: str, location: str) -> None:
        if name == self.base_name or name in self.names() or name in self._names_loading:
            message = f"the name {name!r} is in use. Unload it first, or choose another."
            raise Refusal(Reason.NAME_CONFLICT, message)
        self._names_loading.add(name)
        try:
            prepared = await self._pipeline.prepare(trusted_source(location), self.base)
            with self.using(prepared.digest):
                await self._probe(prepared.digest)
                self.loaded[name] = prepared.digest
        finally:
            self._names_loading.remove(name)
            self._delete_unused_files()
        log.info("Loaded %r, of rank %d, as %s.", name, prepared.summary.rank, prepared.digest)
        for warning in prepared.summary.warnings:
            log.warning("%r: %s", name, warning)

    def unload(self, name: str) -> None:
        self._collect(self.loaded.pop(name))
        log.info("Unloaded %r.", name)

    async def pin(self, digest: str, request: PinRequest) -> None:
        with self.using(digest):
            if not self.offers(digest):
                if not await asyncio.to_thread(self.store.holds, digest):
                    await self._peers.pull(request.sources, digest, self.store)
                await self._probe(digest)
            for other, names in self.pins.items():
                self.pins[other] = [name for name in names if name not in request.names]
            self.pins[digest] = request.names
        self.changes.notify()

    def unpin(self, digest: str) -> None:
        self.pins.pop(digest, None)
        self._collect(digest)
        self.changes.notify()

    def give_up(self, digest: str) -> None:
        """Stops offering a damaged copy. An operator then puts a good one back."""
        for name in [name for name, held in self.loaded.items() if held == digest]:
            log.error(
                "%r is NOT served any more: its file is damaged or gone. Load it again.", name
            )
            del self.loaded[name]
        self.unpin(digest)

    async def _probe(self, digest: str) -> None:
        path = self.store.path(digest)
        header = await asyncio.to_thread(read_header, path)
        if digest not in self._sizes:
            size = path.stat().st_size
            if size > self.free_bytes:
                message = f"the adapter has {size:,} bytes, and the disk {self.free_bytes:,} free."
                raise Refusal(Reason.INSUFFICIENT_CAPACITY, message)
            self._sizes[digest] = size
            self._engine.add_adapter(digest, path, header.vocab_size)
            if header.text != Text():
                self._texts[digest] = header.text
        await self.tokenizer(digest)  # which refuses tokens that it cannot add
        # Ordinary tokens: a padding token's embedding may be zero, and would hide any fault.
        prompt = [self.base.tokenizer_size // 3, self.base.tokenizer_size // 2]
        try:
            async for _ in self._engine.generate(prompt, Sampling(max_tokens=1), digest, True):
                pass
        except EngineError as error:
            message = f"the adapter cannot generate a token: {error}."
            raise Refusal(Reason.LOAD_FAILED, message, self._engine.has_stopped) from error

    def _collect(self, digest: str) -> None:
        if self._users[digest] or self.offers(digest):
            return
        del self._users[digest]
        self._texts.pop(digest, None)
        if self._sizes.pop(digest, None) is not None:
            self._engine.remove_adapter(digest)
            self.changes.notify()
        self._unused_files.add(digest)
        self._delete_unused_files()

    def _delete_unused_files(self) -> None:
        if self._names_loading:  # a load may have stored one again, and not yet know its digest
            return
        for digest in self._unused_files:
            if not self._users[digest] and not self.offers(digest):
                self.store.remove(digest)
        self._unused_files.clear()
