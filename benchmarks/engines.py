"""Starts each engine on loopback with the workload's adapters, and speaks its dialect."""

import contextlib
import functools
import itertools
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import aiohttp
import httpx
import load
import psutil
import workload

from lorafleet_server.engine.settings import usable_cores
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

START_SECONDS = 900
LLAMA_SERVER = "build/bin/llama-server"  # in a checkout
_UNJOINED = """import sys
sys.path.insert(0, "gguf-py")
from conversion.qwen import Qwen3_5TextModel
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
"""


@dataclass
class Engine:
    """A running server with OpenAI's completions. It has no process if we did not start it."""

    url: str
    process: psutil.Process | None
    start_seconds: float | None
    path = "/v1/completions"

    def processes(self):
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    async def ask(self, calls, at_once):
        await load.ask(self, calls, at_once)

    def stats(self):
        """lorafleet's alone."""
        return httpx.get(f"{self.url}/admin/engine").raise_for_status().json()

    def body(self, call, logprobs=False):
        body = {"model": call.model, "prompt": call.prompt, "max_tokens": call.output_tokens}
        return body | {"temperature": 0, "ignore_eos": True} | ({"logprobs": 0} if logprobs else {})

    def count(self, reply):
        return reply["usage"]["completion_tokens"]

    def answers(self, replies, model=workload.MODEL):
        """The tokens of each, and their log-probabilities."""
        vocabulary = Tokenizer(locate(model).folder, None).vocabulary
        ids = {vocabulary.token_bytes(token): token for token in range(vocabulary.size)}

        def token(text):
            if text.startswith("bytes:\\x"):
                return ids[bytes.fromhex(text.removeprefix("bytes:").replace("\\x", ""))]
            return int(text[9:]) if text.startswith("token_id:") else ids[text.encode()]

        found = (reply["choices"][0]["logprobs"] for reply in replies)
        return [([*map(token, one["tokens"])], one["token_logprobs"]) for one in found]


@dataclass
class LlamaCpp(Engine):
    names: list[str]  # of the adapters, in the order of their ids
    path = "/completion"

    def body(self, call, logprobs=False):
        scales = [{"id": i, "scale": float(n == call.model)} for i, n in enumerate(self.names)]
        body = {"prompt": call.prompt, "n_predict": call.output_tokens, "lora": scales}
        body |= {"n_probs": 1, "return_tokens": True} if logprobs else {}
        return body | {"temperature": 0, "ignore_eos": True}

    def count(self, reply):
        return reply["tokens_predicted"]

    def answers(self, replies, model=None):
        """Up to the first token that ends within a character, for which it reports nothing."""
        answers = []
        for reply in replies:
            pairs = zip(reply["tokens"], reply.get("completion_probabilities", []), strict=False)
            kept = [t for _, t in itertools.takewhile(lambda p: p[0] == p[1]["id"], pairs)]
            answers.append(([t["id"] for t in kept], [t["logprob"] for t in kept]))
        return answers


class Peft(Engine):
    """`peft_peer.py`, which is given whole batches."""

    async def ask(self, calls, at_once):
        async with aiohttp.ClientSession(timeout=load.TIMEOUT, raise_for_status=True) as session:
            for first in range(0, len(calls), at_once):
                batch = [*map(asdict, calls[first : first + at_once])]
                await (await session.post(f"{self.url}/generate", json=batch)).read()

    def distance(self, call, tokens, logprobs, is_greedy=True):
        """How far another server's greedy answer to `call` is from PEFT's."""
        body = {
            "adapter": call.model,
            "prompt": call.prompt,
            "tokens": tokens,
            "logprobs": logprobs,
            "is_greedy": is_greedy,
        }
        reply = httpx.post(f"{self.url}/distance", json=body, timeout=load.TIMEOUT.total)
        return reply.raise_for_status().json()


def stop_on_sigterm():
    """Has SIGTERM unwind as Ctrl-C does, so that no server is left behind, suspended."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextlib.contextmanager
def started(command, kind=Engine, env=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, begun = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        httpx.Client() as http,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {})) as process,
    ):
        try:
            while not _is_up(http, url):
                if process.poll() is not None or time.perf_counter() > begun + START_SECONDS:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.1)
            yield kind(url, psutil.Process(process.pid), time.perf_counter() - begun)
        finally:
            process.terminate()


def _is_up(http, url):
    try:
        return http.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def _modules(folder, names):
    return ["--lora-modules", *(f"{name}={folder / name}" for name in names)] if names else []


@contextlib.contextmanager
def lorafleet(folder, *options, names=workload.NAMES, model=workload.MODEL, program=None):
    program = shlex.split(program) if program else [sys.executable, "-m", "lorafleet"]
    command = [*program, "serve", model, "--device", "cpu", *options]
    command += ["--served-model-name", "base", *_modules(folder, names)]
    with started(command) as engine:
        if slow := engine.stats().get("slow_paths"):
            print(f"SLOW PATH: a pod runs without {', '.join(slow)}.", file=sys.stderr)
            if "integer products" in slow:
                sys.exit("Its figures would not be int8's. Build the kernels again: make install")
        yield engine


def peft(folder, names=workload.NAMES, model=workload.MODEL):
    command = [sys.executable, Path(__file__).with_name("peft_peer.py"), folder]
    return started([*command, "--model", model, "--names", *names], Peft)


def vllm(folder, program, names=workload.NAMES):
    """float32 is its faster dtype on a CPU with no bfloat16 instructions. It needs tcmalloc.

    `program` may be the URL of one that has been started with the same names.
    """
    if program.startswith(("http://", "https://")):
        return contextlib.nullcontext(Engine(program.rstrip("/"), None, None))
    command = [*shlex.split(program), "serve", workload.MODEL, "--dtype", "float32"]
    command += ["--served-model-name", "base", "--return-tokens-as-token-ids"]
    command += ["--max-model-len", 1024, "--kv-cache-memory-bytes", 1 << 30]
    if names:
        command += ["--enable-lora", "--max-loras", len(names), "--max-lora-rank", workload.RANK]
    env = {"VLLM_CPU_OMP_THREADS_BIND": f"0-{usable_cores() - 1}", "VLLM_NO_USAGE_STATS": "1"}
    return started([*command, *_modules(folder, names)], env=env)


def llama_cpp(
    folder,
    checkout,
    weights,
    names=workload.NAMES,
    model=workload.MODEL,
    slots=None,
    converter="convert_lora_to_gguf.py",
    unjoined=False,
):
    """`checkout` has its converters, and its programs in build/bin. `weights` is such as Q8_0.

    What is converted stays in `folder`. By default it has a slot for each adapter.
    Its converter joins the projections of Qwen3.5's linear attention, on which an adapter then
    cannot be loaded. `unjoined` keeps them apart.
    """
    checkout, base, cores = checkout.absolute(), locate(str(model)).folder, usable_cores()

    def convert(*jobs):  # in one process, since each import of torch takes seconds
        jobs = [[*map(str, job), "--outtype", "f16"] for job in jobs]
        code = "import runpy, sys\nfor sys.argv in %r: runpy.run_path(sys.argv[0], {}, '__main__')"
        code = _UNJOINED * unjoined + code
        _run([sys.executable, "-c", code % jobs], cwd=checkout)

    def convert_base(file):
        has_mtp = "mtp_num_hidden_layers" in (base / "config.json").read_text()
        convert(["convert_hf_to_gguf.py", base, "--outfile", file, *["--no-mtp"] * has_mtp])

    def convert_adapters(into):
        into.mkdir()
        script = [converter, "--base", base, "--outfile"]
        convert(*([*script, into / f"{name}.gguf", folder / name] for name in names))

    def quantise(file):
        _run([checkout / "build/bin/llama-quantize", half, file, weights])

    ending = "-unjoined.gguf" if unjoined else ".gguf"
    half = workload.cached(folder / f"F16{ending}", convert_base)
    file = workload.cached(folder / f"{weights}{ending}", quantise)
    command = [checkout / LLAMA_SERVER, "-m", file, "--cache-ram", 0]
    slots = slots or len(names)
    command += ["-t", cores, "-tb", cores, "-np", slots, "-c", 256 * slots]
    if names:
        adapters = workload.cached(folder / f"gguf-{names[0]}-{names[-1]}", convert_adapters)
        command += ["--lora", ",".join(str(adapters / f"{name}.gguf") for name in names)]
    return started(
        [*command, "--lora-init-without-apply"], functools.partial(LlamaCpp, names=names)
    )


def _run(command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-4000:]}")
