"""Calls between the engine's processes: pickles behind a length, on private socket pairs.

The API's process calls the engine's this way, and the first rank calls the others.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models.spec import ModelError

T = TypeVar("T")
_LENGTH = struct.Struct("!I")


class Call(NamedTuple):
    """A method to call on the object at the other end."""

    method: str
    arguments: tuple[Any, ...] = ()

    def apply(self, target: object) -> Any:
        """Makes the call."""
        return getattr(target, self.method)(*self.arguments)


class Reply(NamedTuple):
    """What a call returned or raised."""

    value: Any = None
    error: Exception | None = None

    def result(self) -> Any:
        """Returns or raises as the call did."""
        if self.error:
            raise self.error
        return self.value


def frame(message: object) -> bytes:
    """A message as it is sent."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message, for an end that runs in an event loop. None if the other has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class Channel:
    """A blocking end of a socket pair. One thread may send while another receives."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._stream = end.makefile("rb")

    def send(self, message: object) -> None:
        """Raises `ConnectionError` if the other end has gone."""
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        """Sends what `frame` has made."""
        self._socket.sendall(data)

    def receive(self) -> Any:
        """Waits for the next message. Raises `ConnectionError` if the other end has gone."""
        return pickle.loads(self._read(*_LENGTH.unpack(self._read(_LENGTH.size))))

    def serve(self, target: object) -> None:
        """Replies to each call with what `target` makes of it, until the other end has gone."""
        try:
            while True:
                call: Call = self.receive()
                try:
                    reply = Reply(call.apply(target))
                except (Refusal, ModelError) as error:
                    reply = Reply(error=error)
                except Exception as error:  # which may not survive pickling
                    reply = Reply(error=RuntimeError(f"{type(error).__name__}: {error}"))
                self.send(reply)
        except ConnectionError:
            self.close()

    def close(self) -> None:
        """Closes this end."""
        self._stream.close()
        self._socket.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise ConnectionResetError("the other process has gone")
        return data


class Broadcast:
    """Makes the same call on several channels, each of which is being served."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels

    def call(self, method: str, *arguments: object) -> None:
        """Starts it at every other end. `results` must come before the next call."""
        data = frame(Call(method, arguments))
        for channel in self._channels:
            channel.send_frame(data)

    def results(self) -> list[Any]:
        """Waits for all, and only then raises what any of them raised."""
        replies: list[Reply] = [channel.receive() for channel in self._channels]
        return [reply.result() for reply in replies]

    def call_with(self, local: Callable[[], T], method: str, *arguments: object) -> list[T]:
        """Runs `local` while the others make the call. Its result comes first.

        It waits for the others even if `local` fails, so they must not be waiting for it.
        """
        self.call(method, *arguments)
        try:
            result = local()
        finally:
            others = self.results()
        return [result, *others]
