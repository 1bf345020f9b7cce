"""Starts `lorafleet` commands by forking an interpreter that has imported the libraries already.

Those imports are most of a start's cost. Only libraries are preloaded, so our own modules are
imported afresh, with the command's environment. A pod's engine is forked too, and is its true
child. Other children, such as workers and the pods of `up`, start as usual.

The fork server runs this file as a script, on any environment that has lorafleet installed.
"""

import asyncio
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from types import SimpleNamespace

_PRELOADED = [
    "aiohttp",
    "fastapi",
    "httpx",
    "jinja2",
    "kopf",
    "kubernetes.client.api.core_v1_api",
    "kubernetes.client.api.custom_objects_api",
    "llguidance",
    "ml_dtypes",
    "prometheus_client",
    "rich.console",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",  # any config brings sympy, and much of torch
    "typer",
    "uvicorn",
    "uvloop",
]
_LONGEST_MESSAGE = 1 << 17
_starting = threading.Lock()


class Fork:
    """Runs `python -m lorafleet ARGUMENTS` in a session of its own. It is used as a `Popen` is."""

    def __init__(self, python, arguments, env, cwd, stdout, stderr):
        with _starting:
            self._server = _server_for(str(python))
        self.args, self.returncode = [str(word) for word in arguments], None
        env = {name: str(value) for name, value in env.items()}
        job = {"arguments": self.args, "env": env, "cwd": str(cwd or os.getcwd())}  # noqa: PTH109
        self.pid = self._server.call(job, [stdout.fileno(), stderr.fileno()])

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.call({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _ForkServer:
    """The tests' end of the connection. The server ends when the tests do."""

    def __init__(self, python):
        self._lock = threading.Lock()
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def call(self, message, files=()):
        with self._lock:
            socket.send_fds(self._link, [json.dumps(message).encode()], files)
            return json.loads(self._link.recv(_LONGEST_MESSAGE))


_server_for = functools.cache(_ForkServer)


def _serve(link):
    """Answers the tests' calls. It returns only in a fork, with that one's job and output files."""
    statuses = {}
    while True:
        data, files, *_ = socket.recv_fds(link, _LONGEST_MESSAGE, 2)
        if not data:
            os._exit(0)
        message = json.loads(data)
        if pid := message.get("poll"):
            if pid not in statuses and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                statuses[pid] = os.waitstatus_to_exitcode(ended[1])
            reply = statuses.get(pid)
        elif reply := os.fork():
            statuses.pop(reply, None)
            while os.getsid(reply) != reply:  # or a signal to its group would find none
                time.sleep(0.001)
            for number in files:
                os.close(number)
        else:
            os.setsid()
            return message, files
        link.sendall(json.dumps(reply).encode())


def _adopt(job, files, numbers):
    """Takes on a job's arguments and environment, and gives its files these numbers."""
    for file, number in zip(files, numbers, strict=True):
        if file != number:
            os.dup2(file, number)
            os.close(file)
    os.environ.clear()
    os.environ.update(job["env"])
    sys.argv[1:] = job["arguments"]


def _reread_environment():
    """Python and these libraries have read the fork server's."""
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    hub = importlib.reload(sys.modules["huggingface_hub.constants"])
    sys.modules["huggingface_hub.hf_api"].api.endpoint = hub.ENDPOINT
    for name in ("kubernetes.config.kube_config", "kubernetes.config"):
        importlib.reload(sys.modules[name])


def _fork_engine():
    """Forks a child while the pod is still blank, to stand in for the first process that it starts.

    Returns the module to run: in the pod at once, and in the child when the pod asks for it.
    """
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        ours.close()
        with theirs:
            data, files, *_ = socket.recv_fds(theirs, _LONGEST_MESSAGE, 1)
        if not data:
            os._exit(0)
        job = json.loads(data)
        _adopt(job, files, job["numbers"])
        return job["module"]
    theirs.close()
    usual = asyncio.create_subprocess_exec

    async def start(_python, _p, _m, module, *arguments, pass_fds, env=os.environ, **options):
        assert ".engine." in module and not any(options.values()), (module, options)
        asyncio.create_subprocess_exec = usual
        job = {"module": module, "arguments": arguments, "env": dict(env)}
        with ours:
            socket.send_fds(ours, [json.dumps(job | {"numbers": pass_fds}).encode()], pass_fds)
        return SimpleNamespace(
            kill=lambda: os.kill(pid, signal.SIGKILL),
            wait=lambda: asyncio.to_thread(os.waitpid, pid, 0),
        )

    asyncio.create_subprocess_exec = start
    return "lorafleet"


if __name__ == "__main__":
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as link:
        job, files = _serve(link)
    os.chdir(job["cwd"])
    _adopt(job, files, (1, 2))
    _reread_environment()
    # CUDA cannot be used in a fork of a process that has looked for a GPU.
    with_engine = sys.argv[1:2] == ["serve"] and not sys.modules["torch"].version.cuda
    module = _fork_engine() if with_engine else "lorafleet"
    runpy.run_module(module, run_name="__main__", alter_sys=True)
