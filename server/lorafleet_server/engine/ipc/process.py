"""The engine's own process, so that tokenising and JSON never hold its GIL.

It is sent requests and (method of `Engine`, arguments) pairs, and sends one message for each step.
An empty message only wakes it.
"""

import gc
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from lorafleet_adapters.workers.process import end_with_parent
from lorafleet_fleet import logs
from lorafleet_kernels.choose import UnusableDevice
from lorafleet_server.engine.core import Engine, load
from lorafleet_server.engine.ipc import messages as wire
from lorafleet_server.engine.parallel.launch import launch
from lorafleet_server.models.spec import ModelError

log = logging.getLogger("lorafleet_server.engine")


def main(link: socket.socket) -> None:
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    shared = wire.SharedProcessors()

    def deliver(message: Any) -> None:
        if isinstance(message, wire.Mask):  # wanted by the step that is under way
            engine.allow(message.request, message.bits)
            message = None
        elif isinstance(message, wire.Submit):
            message = "submit", shared.unpack(message)
        elif isinstance(message, wire.Forget):
            shared.forget(message)
            return
        inbox.put(message)

    threading.Thread(target=_receive, args=(link, deliver), daemon=True).start()
    start: wire.Start = inbox.get()
    try:
        engine = _load(start, on_loaded=lambda: inbox.put(None))
    except (ModelError, UnusableDevice, RuntimeError) as error:  # torch's, when memory is short
        link.sendall(wire.frame(ModelError(str(error))))
        return
    log.info(
        "Running in %s on %s, with a context of %d tokens and %d MiB for adapters.",
        str(engine.model.kernels.dtype).removeprefix("torch."),
        engine.model.kernels.device,
        engine.budget.max_model_len,
        engine.budget.adapter_bytes >> 20,
    )
    gc.freeze()  # a full collection would stall every request, for 150 ms, over torch's objects
    link.sendall(wire.frame(wire.Started(engine.limits, engine.stats())))
    busy, in_memory = False, frozenset[str]()
    while True:
        while not busy or not inbox.empty():
            if call := inbox.get():
                getattr(engine, call[0])(*call[1:])
            busy = True
        outputs = engine.step()
        news = None
        if engine.adapters.residents.keys() != in_memory:
            news = in_memory = frozenset(engine.adapters.residents)
        link.sendall(wire.frame(wire.Stepped(outputs, engine.stats(), news)))
        busy = bool(outputs or engine.scheduler.can_run)


def _load(start: wire.Start, on_loaded: Callable[[], None]) -> Engine:
    base, settings = start.base, start.settings
    if settings.tensor_parallel_size > 1:
        return launch(base, settings, on_loaded)
    return Engine(load(base, settings), settings, on_loaded)


def _receive(link: socket.socket, deliver: Callable[[Any], None]) -> None:
    try:
        with link.makefile("rb") as stream:
            while length := stream.read(wire.LENGTH.size):
                deliver(pickle.loads(stream.read(*wire.LENGTH.unpack(length))))
    finally:
        os._exit(0)  # the API's process has gone, and nobody is left to answer


if __name__ == "__main__":
    # Signals go to the whole group. This process must outlive the API's, which drains first.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # Each kernel call gives the GIL away; by default, getting it back may take 5 ms.
    sys.setswitchinterval(0.0002)
    logs.configure()
    end_with_parent()
    main(socket.socket(fileno=int(sys.argv[1])))
