"""Starts each engine on loopback with the workload's adapters, and speaks its dialect."""

import contextlib
import itertools
import os
import shlex
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

import httpx
import psutil
import workload

from lorafleet_server.engine.settings import usable_cores
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

START_SECONDS = 900


@dataclass
class Engine:
    """With OpenAI's completions."""

    url: str
    process: psutil.Process
    start_seconds: float
    path = "/v1/completions"

    def body(self, call, logprobs=False):
        body = {"model": call.model, "prompt": call.prompt, "max_tokens": call.output_tokens}
        return body | {"temperature": 0, "ignore_eos": True} | ({"logprobs": 0} if logprobs else {})

    def count(self, reply):
        return reply["usage"]["completion_tokens"]

    def answers(self, replies):
        """The tokens of each, and their log-probabilities."""
        vocabulary = Tokenizer(locate(workload.MODEL).folder, None).vocabulary
        ids = {vocabulary.token_bytes(token): token for token in range(vocabulary.size)}

        def token(text):
            if text.startswith("bytes:\\x"):
                return ids[bytes.fromhex(text.removeprefix("bytes:").replace("\\x", ""))]
            return int(text[9:]) if text.startswith("token_id:") else ids[text.encode()]

        found = (reply["choices"][0]["logprobs"] for reply in replies)
        return [([*map(token, one["tokens"])], one["token_logprobs"]) for one in found]


class LlamaCpp(Engine):
    path = "/completion"

    def body(self, call, logprobs=False):
        scales = [{"id": i, "scale": float(n == call.model)} for i, n in enumerate(workload.NAMES)]
        body = {"prompt": call.prompt, "n_predict": call.output_tokens, "lora": scales}
        body |= {"n_probs": 1, "return_tokens": True} if logprobs else {}
        return body | {"temperature": 0, "ignore_eos": True}

    def count(self, reply):
        return reply["tokens_predicted"]

    def answers(self, replies):
        """Up to the first token that ends within a character, for which it reports nothing."""
        answers = []
        for reply in replies:
            pairs = zip(reply["tokens"], reply["completion_probabilities"], strict=False)
            kept = [t for _, t in itertools.takewhile(lambda p: p[0] == p[1]["id"], pairs)]
            answers.append(([t["id"] for t in kept], [t["logprob"] for t in kept]))
        return answers


@contextlib.contextmanager
def started(command, log, kind=Engine, env=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, begun = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        log.open("w") as out,
        httpx.Client() as http,
        subprocess.Popen(command, stdout=out, stderr=out, env=os.environ | (env or {})) as process,
    ):
        try:
            while not _is_up(http, url):
                if process.poll() is not None or time.perf_counter() > begun + START_SECONDS:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()[-4000:]}")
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


def lorafleet(folder, *options, names=workload.NAMES, model=workload.MODEL, program=None):
    program = shlex.split(program) if program else [sys.executable, "-m", "lorafleet"]
    command = [*program, "serve", model, "--device", "cpu", *options]
    command += ["--served-model-name", "base", *_modules(folder, names)]
    return started(command, folder / f"lorafleet-{uuid.uuid4().hex}.log")


def vllm(folder, program, names=workload.NAMES):
    """float32 is its faster dtype on a CPU with no bfloat16 instructions. It needs tcmalloc."""
    command = [*shlex.split(program), "serve", workload.MODEL, "--dtype", "float32"]
    command += ["--served-model-name", "base", "--return-tokens-as-token-ids"]
    command += ["--max-model-len", 1024, "--kv-cache-memory-bytes", 2 << 30]
    if names:
        command += ["--enable-lora", "--max-loras", len(names), "--max-lora-rank", workload.RANK]
    env = {"VLLM_CPU_OMP_THREADS_BIND": f"0-{usable_cores() - 1}", "VLLM_NO_USAGE_STATS": "1"}
    return started([*command, *_modules(folder, names)], folder / f"vllm-{len(names)}.log", env=env)


def llama_cpp(folder, checkout):
    """`checkout` has its converters, and its server in build/bin."""
    checkout = checkout.absolute()
    base, files = locate(workload.MODEL).folder, [folder / f"{n}.gguf" for n in workload.NAMES]
    jobs = [["convert_hf_to_gguf.py", base, "--outfile", folder / "base.gguf"]]
    for file in files:
        jobs.append(
            ["convert_lora_to_gguf.py", file.with_suffix(""), "--base", base, "--outfile", file]
        )
    jobs = [[*map(str, job), "--outtype", "f16"] for job in jobs]
    # In one process, since each import of torch takes seconds.
    code = (
        f"import runpy, sys\nfor sys.argv in {jobs}: runpy.run_path(sys.argv[0], {{}}, '__main__')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=checkout, check=True, capture_output=True)
    cores = usable_cores()
    command = [checkout / "build/bin/llama-server", "-m", folder / "base.gguf", "--cache-ram", 0]
    command += ["-t", cores, "-tb", cores, "-np", workload.CONCURRENCY, "-c", 8192]
    command += ["--lora", ",".join(map(str, files)), "--lora-init-without-apply"]
    return started(command, folder / "llama.log", LlamaCpp)
