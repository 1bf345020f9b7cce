"""Traffic, aborts and adapter churn at twice capacity, through an operator, a router and a pod.

The API server is real. The base is small and random, so that PEFT can check every whole answer.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from soak_judge import Answers, Memory, report

from support import engines, models
from support.control_plane import control_plane, manifest
from support.processes import SCRIPT, Server, eventually

SIZE = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 4}
# Small enough that requests are pre-empted, adapters evicted and the queue full.
POD = ["--kv-cache-memory-bytes", "32M", "--adapter-memory-bytes", "6M", "--max-num-seqs", 48]
QUEUE, TOLERANCE = 256, models.TOLERANCE["float32"]
NAMES, PROMPTS, CHURN_SECONDS = 8, 6, 3
CLIENTS, WARM_UP, CALIBRATION = 48, 100, 300  # to find the capacity; the last two are requests
MOST_IN_FLIGHT = 900


@dataclass
class Name:
    name: str
    digests: list = field(default_factory=list)  # oldest first
    newest_seen: int = -1  # of the versions that have answered
    deleted: bool = False


class Soak:
    def __init__(self, folder, base, kubectl, url):
        self.folder, self.base, self.kubectl, self.url = folder, base, kubectl, url
        self.described = engines.description(base)
        self.draw, self.numbers = random.Random(0), itertools.count()
        self.names, self.folders = [], {"base": None}
        self.patience = 120  # seconds after which a request has hung
        self.the_base = Name("base", ["base"], 0)
        self.counts, self.faults, self.answers = Counter(), Counter(), Answers()
        tokenizer, self.prompts = transformers.AutoTokenizer.from_pretrained(base), []
        for number in range(PROMPTS):
            text = "".join(self.draw.choices("abcdefgh ", k=100 + 80 * number))
            messages = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            self.prompts.append((messages, tuple(ids), 8 + 8 * number))

    def apply(self, name=None):
        """A version that no name has had, for that name or a new one."""
        number = next(self.numbers)
        folder = self.folder / "adapters" / f"v{number}"
        models.make_adapter(self.base, folder, r=(4, 8, 16)[number % 3], lora_alpha=2)
        self.folders[digest := engines.digest(folder, self.described)] = folder
        if name is None:
            self.names.append(name := Name(f"adapter{number}"))
        name.digests.append(digest)
        self.kubectl("apply", "-f", "-", body=manifest(name.name, f"./{folder.name}"))

    def change(self, turn):
        if turn % 3 == 0:
            self.apply()
        elif turn % 3 == 1:
            self.apply(self.names[turn % NAMES])
        else:  # any but the first, which is the busy one
            name = self.names[1 + turn % (NAMES - 1)]
            name.deleted = True
            self.kubectl("delete", "loraadapter", name.name)
            self.names.remove(name)

    async def ask(self, session):
        draw = self.draw
        name = self.names[0] if draw.random() < 0.4 else draw.choice([*self.names, self.the_base])
        messages, prompt, length = draw.choice(self.prompts)
        body = {"model": name.name, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        body |= {"n": draw.choice([1, 1, 1, 3]), "stream": draw.random() < 0.5}
        if draw.random() < 0.8:  # so that the prompt is computed
            body["cache_salt"] = str(draw.random())
        if is_chat := draw.random() < 0.5:
            path, body = "/v1/chat/completions", body | {"messages": messages, "logprobs": True}
        else:
            path, body = "/v1/completions", body | {"prompt": prompt, "logprobs": 0}
        # A client leaves at any moment, or in mid-stream.
        kind, newest = draw.random(), name.newest_seen
        seconds = draw.expovariate(2) if (leaves := kind < 0.08) else self.patience
        try:
            async with asyncio.timeout(seconds), session.post(self.url + path, json=body) as reply:
                if reply.status == 200 and body["stream"] and kind > 0.9:
                    await reply.content.readline()
                    reply.close()
                    return "aborted"
                text = await reply.text()
        except TimeoutError:
            return "aborted" if leaves else self.fault("a request hung")
        except aiohttp.ClientError as error:
            return self.fault(f"the connection failed: {error!r}")
        if reply.status == 429:
            return "429" if "Retry-After" in reply.headers else self.fault("no Retry-After")
        if reply.status == 404 and (name.deleted or newest < 0):
            return "404"
        if reply.status != 200 or 'data: {"error"' in text:
            return self.fault(f"{reply.status}: {text[-300:]}")
        digest = reply.headers["X-Lorafleet-Digest"]
        if digest not in name.digests[max(newest, 0) :]:
            return self.fault("an answer came from another name's version, or an older one")
        name.newest_seen = max(name.newest_seen, name.digests.index(digest))
        choices = read(text, body["stream"], is_chat)
        if [len(tokens) for tokens, _ in choices] != [length] * body["n"]:
            return self.fault("an answer is not whole")
        for tokens, logprobs in choices:
            self.answers.add(self.folders[digest], prompt, tokens, logprobs)
        return "answered"

    def fault(self, what):
        self.faults[what] += 1
        return "failed"

    async def capacity(self, session):
        """Requests a second, from clients that each wait for an answer."""
        ends = []

        async def client():
            while len(ends) < WARM_UP + CALIBRATION:
                await self.ask(session)
                ends.append(time.monotonic())

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return CALIBRATION / (ends[WARM_UP + CALIBRATION - 1] - ends[WARM_UP - 1])

    async def run(self, seconds, memory):
        """Returns the capacity."""

        async def every(pause, work):
            for turn in itertools.count():
                await asyncio.sleep(pause)
                if time.monotonic() > stop:
                    return
                await asyncio.to_thread(work, turn)

        async def counted():
            outcome = await self.ask(session)
            self.counts[outcome] += 1
            flying.remove(asyncio.current_task())

        flying, connector = set(), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as session:
            capacity = await self.capacity(session)
            # The busy adapter may hold half the queue, and gets only an equal share of the pod.
            self.patience += QUEUE * (NAMES + 1) / capacity
            stop = (due := time.monotonic()) + seconds
            async with asyncio.TaskGroup() as group:
                group.create_task(every(CHURN_SECONDS, self.change))
                group.create_task(every(1, lambda _: memory.sample()))
                while (due := due + self.draw.expovariate(2 * capacity)) < stop:
                    await asyncio.sleep(due - time.monotonic())
                    if len(flying) < MOST_IN_FLIGHT:
                        flying.add(group.create_task(counted()))
                    else:
                        self.fault("requests piled up, neither answered nor refused")
        return capacity


def read(text, streamed, is_chat):
    """Each choice's tokens and log-probabilities."""
    events = text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1] if streamed else [text]
    choices = {}
    for event in events:
        for choice in json.loads(event.removeprefix("data: "))["choices"]:
            tokens, logprobs = choices.setdefault(choice["index"], ([], []))
            given = choice["logprobs"]
            if is_chat:
                tokens += (models.token_id(entry["token"]) for entry in given["content"])
                logprobs += (entry["logprob"] for entry in given["content"])
            else:
                tokens += map(models.token_id, given["tokens"])
                logprobs += given["token_logprobs"]
    return list(choices.values())


def holds_nothing(pod):
    """Once every object has gone."""

    def is_empty():
        stats = pod.engine()
        return not any(stats[n] for n in ("waiting", "kv_blocks_used", "adapter_bytes_used"))

    with contextlib.suppress(AssertionError):
        return eventually(is_empty)
    return False


def make_base(folder):
    """With weights to suit its width, since wider ones would magnify rounding."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(models.make_config(**SIZE))
    models.randomise(model.parameters(), SIZE["hidden_size"] ** -0.5)
    model.save_pretrained(folder)
    return models.save_tokenizer(folder)


def soak(folder, seconds):
    base = make_base(folder / "base")
    (folder / "adapters").mkdir()
    # The control plane prints its logs when it stops.
    with contextlib.redirect_stdout(None), contextlib.ExitStack() as stack:
        kubectl, servers = stack.enter_context(control_plane(folder)), {}
        env = {
            "KUBECONFIG": str(kubectl.config),
            "LORAFLEET_REQUEST_LIMITS": f"queueLength={QUEUE}",
        }

        def start(name, *arguments):
            servers[name] = Server(arguments, folder / f"{name}.log", env=env, program=SCRIPT)
            stack.callback(servers[name].kill)
            return servers[name].wait_ready("/health")

        pod = start("pod", "serve", base, "--served-model-name", "base", "--threads", 1, *POD)
        kubectl.add_pod("pod", {"lorafleet.dev/pool": "default"}, pod)
        router = start("router", "router").wait_ready()
        kubectl.add_pod("router", {"lorafleet.dev/router": "true"}, router)
        start("operator", "operator", "--local-root", folder / "adapters")
        run, memory = Soak(folder, base, kubectl, router.url), Memory(servers)
        for _ in range(NAMES):
            run.apply()
        eventually(lambda: len(router.models()) > NAMES, 120)
        capacity = asyncio.run(run.run(seconds, memory))
        stats = pod.engine()
        kubectl("delete", "loraadapters", "--all")
        is_empty = holds_nothing(pod)
        tracebacks = sum(server.log.read_text().count("Traceback") for server in servers.values())
    for fault, count in run.faults.most_common(10):
        print(f"{count} times: {fault}")
    distance, counts = float(np.max(list(run.answers.distances(base)))), run.counts
    served = sum(folder in run.answers for folder in run.folders.values() if folder)
    return report(
        [
            ("Capacity, in requests a second", f"{capacity:.1f}", None),
            ("Offered, in requests a second", f"{counts.total() / seconds:.1f}", None),
            ("Answered", counts["answered"], counts["answered"] > 0),
            ("Left by the client", counts["aborted"], None),
            ("Refused with 429, which shows the overload", counts["429"], counts["429"] > 0),
            ("404, before a name's start or after its end", counts["404"], None),
            ("5xx, hangs, and answers of a wrong version", run.faults.total(), not run.faults),
            ("Versions that answered", f"{served} of {len(run.folders) - 1}", served > NAMES),
            ("Pre-emptions, evictions", f"{stats['preemptions']}, {stats['evictions']}", None),
            ("Choices checked against PEFT", run.answers.count, None),
            ("Largest difference in a log-probability", f"{distance:.1e}", distance < TOLERANCE),
            ("Tracebacks in the logs", tracebacks, not tracebacks),
            ("Blocks and adapters held at the end", "none" if is_empty else "some", is_empty),
            *memory.rows(),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    folder = Path(tempfile.mkdtemp(prefix="lorafleet-soak-"))
    if not soak(folder, seconds):
        sys.exit(f"The logs are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
