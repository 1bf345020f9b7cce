"""Starts `lorafleet` commands by forking an interpreter that has imported the libraries already.

Those imports are most of a start's cost. Only libraries are preloaded, so our own modules are
imported afresh, with the command's environment. Its children, such as the engine, start as usual.

The fork server runs this file as a script, on any environment that has lorafleet installed.
"""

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

_PRELOADED = [
    "aiohttp",
    "fastapi",
    "jinja2",
    "kopf",
    "kubernetes.client.api.core_v1_api",
    "kubernetes.client.api.custom_objects_api",
    "llguidance",
    "ml_dtypes",
    "prometheus_client",
    "rich.console",
    "transformers.modeling_rope_utils",
    "transformers.models.auto.tokenization_auto",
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


def _become(job, files):
    for number, standard in zip(files, (1, 2), strict=True):
        os.dup2(number, standard)
        os.close(number)
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    sys.argv[1:] = job["arguments"]

    # These have read the environment already.
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    hub = importlib.reload(sys.modules["huggingface_hub.constants"])
    sys.modules["huggingface_hub.hf_api"].api.endpoint = hub.ENDPOINT
    for name in ("kubernetes.config.kube_config", "kubernetes.config"):
        importlib.reload(sys.modules[name])


if __name__ == "__main__":
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as link:
        job, files = _serve(link)
    _become(job, files)
    runpy.run_module("lorafleet", run_name="__main__")
