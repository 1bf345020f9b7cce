"""The API's end of the link to the engine's process."""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from lorafleet_adapters.workers import output as child_output
from lorafleet_fleet import logs
from lorafleet_server.engine.ipc import messages as wire
from lorafleet_server.engine.request import (
    EngineError,
    Failure,
    Limits,
    Output,
    Request,
    Sampling,
    Stats,
)
from lorafleet_server.models.spec import ModelError

_STOPPED = "the engine's process has stopped"


class EngineClient:
    limits: Limits
    stats: Stats

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.in_memory: frozenset[str] = frozenset()
        self._reader = reader
        self._writer = writer
        self._ids = itertools.count()
        self._shared = wire.SharedProcessors()
        self._asked: float | None = None  # for a sign of life, which has not come
        self._streams: dict[int, asyncio.Queue[Output | Failure]] = {}

    @property
    def has_stopped(self) -> bool:
        return self._writer.is_closing()

    def silent_seconds(self) -> float:
        """Asks for a step, which even an idle engine reports, and says how long one is overdue."""
        if self._asked is None:
            self._asked = time.monotonic()
            self._call()
        return time.monotonic() - self._asked

    async def start(self, start: wire.Start) -> None:
        self._writer.write(wire.frame(start))
        reply = await self._receive()
        if not isinstance(reply, wire.Started):
            raise reply or ModelError(f"{_STOPPED} while loading. It may be short of memory.")
        self.limits, self.stats = reply.limits, reply.stats

    async def listen(self) -> None:
        """Hands outputs to their requests. It ends only when the engine does."""
        while stepped := await self._receive():
            self.stats, self._asked = stepped.stats, None
            if stepped.in_memory is not None:
                self.in_memory = stepped.in_memory
            for output in stepped.outputs:
                if stream := self._streams.get(output.request):
                    stream.put_nowait(output)
        self._writer.close()
        for request_id, stream in self._streams.items():
            stream.put_nowait(Failure(request_id, EngineError(_STOPPED)))

    async def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        adapter: str | None,
        urgent: bool = False,
        group: "RequestGroup | None" = None,
    ) -> AsyncGenerator[Output]:
        """Closing the generator early cancels the request."""
        self.limits.check(prompt, sampling, adapter)
        if self.has_stopped:
            raise EngineError(_STOPPED)
        number = next(self._ids)
        stream = self._streams[number] = asyncio.Queue()
        finished = False
        request = Request(
            id=number, prompt=prompt, sampling=sampling, adapter=adapter, urgent=urgent
        )
        try:
            self._send(self._shared.pack(request))
            if group:
                group.requests.add(number)
                if group.is_paused:
                    self.pause([number])
            while not finished:
                output = await stream.get()
                if isinstance(output, Failure):
                    raise output.error
                finished = output.finish_reason is not None
                yield output
        finally:
            del self._streams[number]
            if group:
                group.requests.discard(number)
            if not finished:
                self._call("abort", number)
            if forget := self._shared.release(request):
                self._send(forget)

    def allow(self, request: int, mask: bytes) -> None:
        """A request with a `first_mask` needs this after each of its outputs but the last."""
        self._send(wire.Mask(request, mask))

    def pause(self, requests: list[int]) -> None:
        self._call("pause", requests)

    def resume(self, requests: list[int]) -> None:
        self._call("resume", requests)

    def add_adapter(self, digest: str, artifact: Path, vocab_size: int | None) -> None:
        """The caller has just verified the file, and is about to probe it."""
        self.limits.resized[digest] = vocab_size
        self._call("add_adapter", digest, artifact, vocab_size, True)

    def remove_adapter(self, digest: str) -> None:
        self.limits.resized.pop(digest, None)
        self._call("remove_adapter", digest)

    def _call(self, *call: object) -> None:
        self._send(call)

    def _send(self, message: object) -> None:
        if not self.has_stopped:
            self._writer.write(wire.frame(message))

    async def _receive(self) -> Any:
        try:
            (length,) = wire.LENGTH.unpack(await self._reader.readexactly(wire.LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None


class RequestGroup:
    """The engine, for the choices of one reply, which pause together when its reader lags."""

    def __init__(self, engine: EngineClient) -> None:
        self.allow = engine.allow
        self.requests: set[int] = set()
        self.is_paused = False
        self._engine = engine

    def generate(
        self, prompt: list[int], sampling: Sampling, adapter: str | None
    ) -> AsyncGenerator[Output]:
        return self._engine.generate(prompt, sampling, adapter, group=self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """If the block fails they stay paused, since they are about to be cancelled."""
        self.is_paused = True
        self._engine.pause(sorted(self.requests))
        yield
        self.is_paused = False
        self._engine.resume(sorted(self.requests))


@contextlib.asynccontextmanager
async def engine_process() -> AsyncIterator[EngineClient]:
    ours, theirs = socket.socketpair()
    output = child_output.stderr()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "lorafleet_server.engine.ipc.process"),
            str(theirs.fileno()),
            pass_fds=[theirs.fileno()],
            stdout=output,
            stderr=output,
            # As JSON, its records keep their level in the `logging` of a library's user.
            env=None if output is None else os.environ | {logs.FORMAT_VARIABLE: "json"},
        )
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    try:
        yield EngineClient(reader, writer)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        writer.close()
