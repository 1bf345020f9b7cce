"""Fetch, validate in a worker, store: the same way for the operator and for a pod on its own."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.fetching import fetched
from lorafleet_adapters.sources.location import Fetched, Source
from lorafleet_adapters.store import Store
from lorafleet_adapters.summary import Summary
from lorafleet_adapters.threads import in_own_thread
from lorafleet_adapters.validators import Validators


@dataclass(frozen=True)
class Prepared:
    digest: str
    size_bytes: int
    revision: str
    summary: Summary


class Pipeline:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._validators = Validators()

    async def prepare(self, source: Source, base: BaseDescription) -> Prepared:
        """Leaves the adapter's artifact in the store, or raises a `Refusal`."""
        async with fetched(source) as files:
            return await self.validate(files, base)

    async def validate(self, files: Fetched, base: BaseDescription) -> Prepared:
        with _disk_faults(), self.store.incoming() as output:
            job = {"folder": files.folder, "output": output, "base": dataclasses.asdict(base)}
            reply = await self._validators.ask(job)
            await in_own_thread(files.confirm)
            if "reason" in reply:
                raise Refusal(Reason(reply["reason"]), reply["message"], reply.get("retry", False))
            size = output.stat().st_size
            digest = await asyncio.to_thread(self.store.keep, output)
        return Prepared(digest, size, files.revision, Summary(**reply))

    async def close(self) -> None:
        await self._validators.close()


@contextlib.contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the artifact could not be stored: {error}"
        raise Refusal(Reason.LOAD_FAILED, message, retry=True) from error
