"""Fetch, validate in a worker, store: the same way for the operator and for a pod on its own."""

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lorafleet_adapters import limits
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.fetching import fetched
from lorafleet_adapters.sources.location import Fetched, Source
from lorafleet_adapters.store import Store
from lorafleet_adapters.summary import Summary
from lorafleet_adapters.threads import in_own_thread

MAX_WORKERS = 8
IDLE_WORKERS = 2


@dataclass(frozen=True)
class Prepared:
    digest: str
    size_bytes: int
    revision: str
    summary: Summary


class Pipeline:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._seats = asyncio.Semaphore(MAX_WORKERS)
        self._idle: list[Process] = []
        self._busy = 0

    async def prepare(self, source: Source, base: BaseDescription) -> Prepared:
        """Leaves the adapter's artifact in the store, or raises a `Refusal`."""
        async with fetched(source) as files:
            return await self.validate(files, base)

    async def validate(self, files: Fetched, base: BaseDescription) -> Prepared:
        with _disk_faults(), self.store.incoming() as output:
            job = {"folder": files.folder, "output": output, "base": dataclasses.asdict(base)}
            reply = await self._ask_a_worker(job)
            await in_own_thread(files.confirm)
            if "reason" in reply:
                raise Refusal(Reason(reply["reason"]), reply["message"])
            size = output.stat().st_size
            digest = await asyncio.to_thread(self.store.keep, output)
        return Prepared(digest, size, files.revision, Summary(**reply))

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def _ask_a_worker(self, job: dict[str, Any]) -> dict[str, Any]:
        self._busy += 1
        try:
            async with self._seats:
                self._idle = [worker for worker in self._idle if worker.returncode is None]
                worker = self._idle.pop() if self._idle else await _start_worker()
                try:
                    reply = await _exchange(worker, job)
                except BaseException:
                    await _stop(worker)
                    raise
                self._idle.append(worker)
                return reply
        finally:
            self._busy -= 1
            while not self._busy and len(self._idle) > IDLE_WORKERS:
                await _stop(self._idle.pop(0))


@contextlib.contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the artifact could not be stored: {error}"
        raise Refusal(Reason.LOAD_FAILED, message, retry=True) from error


async def _start_worker() -> Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "lorafleet_adapters.worker"),
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's buffer counts to the cap
        start_new_session=True,  # Ctrl-C is the parent's to handle; a worker ends with its input
    )


async def _exchange(worker: Process, job: dict[str, Any]) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    worker.stdin.write(json.dumps(job, default=str).encode() + b"\n")
    seconds = limits.current().validation_seconds
    try:
        line = await asyncio.wait_for(worker.stdout.readline(), seconds)
    except TimeoutError:
        problem = f"reading the adapter took more than {seconds:g} seconds"
        raise limits.exceeded("validation_seconds", problem) from None
    if not line:
        message = f"the process that read the adapter ended with status {await worker.wait()}."
        raise Refusal(Reason.LOAD_FAILED, message, retry=True)
    reply: dict[str, Any] = json.loads(line)
    return reply


async def _stop(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.wait()
