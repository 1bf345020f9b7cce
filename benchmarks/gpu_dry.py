"""The dry run: the real engine with real shapes, on a GPU that only counts (gpu_null.py)."""

import argparse
import contextlib
import itertools
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gpu_shapes
import torch
from gpu_null import H100, T4, Card, NullGpu

from lorafleet_kernels import selftest
from lorafleet_kernels.choose import choose_device, choose_kernels
from lorafleet_kernels.coded import selftest as coded_selftest
from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.ipc.rpc import frame
from lorafleet_server.engine.parallel.group import Channels, Rank
from lorafleet_server.engine.parallel.leader import start_leader
from lorafleet_server.engine.request import Failure, Request, SamplingParams
from lorafleet_server.engine.settings import EngineSettings, NgramSettings
from lorafleet_server.lora import residency
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.families.pretrained import model_config
from lorafleet_server.models.shard import Shard

DECODES = 32
SMALL = {"max_num_seqs": 33, "max_num_batched_tokens": 128}  # for fewer graphs
TOP_P = {"temperature": 0.8, "top_p": 0.9}
# Each takes a way of its own through the sampler.
RULES = (
    {},
    TOP_P,
    {"temperature": 1, "top_k": 40, "min_p": 0.05, "logprobs": 5},
    {"temperature": 1, "presence_penalty": 1, "repetition_penalty": 1.1, "logit_bias": {1: 1}},
    {"prompt_logprobs": 1, "min_tokens": 2},
)


class Case(NamedTuple):
    """A GPU, a base, and how they are used."""

    card: Card = H100
    dtype: torch.dtype = torch.bfloat16
    stored: Callable | None = None  # see `EmptyWeights`
    ranks: int = 1
    drafts: bool = False
    layers: int = 32
    shape: Callable = gpu_shapes.llama


CASES = {
    "h100": Case(),
    "h100-4bit": Case(stored=gpu_shapes.four_bit),
    "h100-two-ranks": Case(ranks=2),
    "h100-drafts": Case(drafts=True),
    "t4-4bit": Case(T4, torch.float16, gpu_shapes.four_bit),
    "h100-qwen3.5": Case(shape=gpu_shapes.qwen3_5),
    "h100-qwen3.5-two-ranks": Case(shape=gpu_shapes.qwen3_5, ranks=2),
    "h100-qwen3.5-fp8": Case(stored=gpu_shapes.fp8, shape=gpu_shapes.qwen3_5),
    "h100-gemma4": Case(shape=gpu_shapes.gemma4),
    "h100-gpt-oss": Case(shape=gpu_shapes.gpt_oss),
    "t4-gpt-oss-mxfp4": Case(
        T4, torch.float16, gpu_shapes.mxfp4, layers=12, shape=gpu_shapes.gpt_oss
    ),
}


class _Inline:
    """An executor with no thread, since the null GPU is one thread's, and so that counts repeat."""

    def __init__(self, *_, **__):
        pass

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


class _SlowPaths(logging.Handler):
    def __init__(self, faults):
        super().__init__()
        self._faults = faults

    def emit(self, record):
        if record.levelno >= logging.WARNING and "CONTEXT CUT" not in record.msg:
            self._faults[self.format(record)] += 1


def _check_on_the_host(kernels, weight, tokens, check=coded_selftest.check_product):
    """A checkpoint's tensors lie there, unlike those of `EmptyWeights`."""
    check(kernels, weight.map(torch.Tensor.cpu), tokens)


class _Twin:
    """Stands in for a second rank, which finds what the first does."""

    def call(self, method, *arguments):
        frame((method, arguments))  # which fails on what could not be sent

    def results(self):
        return []

    def call_with(self, local, method, *_):
        result = local()
        return [result, result.replaces_rows if method == "fill" else result]


def _start(gpu, case, config, settings):
    shard = Shard(config, 0, case.ranks) if case.ranks > 1 else None
    shapes = config.attention_shapes(Shard(config, 0, case.ranks).share)
    kernels = choose_kernels(
        choose_device("cuda"), case.dtype, 1, shapes, case.stored is gpu_shapes.four_bit
    )
    gpu.launched.clear()  # the self-test's shapes are many, and no step has them
    model = Decoder(
        config, gpu_shapes.EmptyWeights(config.shapes(), case.dtype, case.stored), kernels, shard
    )
    if not shard:
        return Engine(model, settings)

    class First(Rank):
        def load(self):
            return model

        def join(self):
            pass

        def all_reduce(self, tensor):
            gpu.launch("all_reduce", [tensor])

        def on_all_ranks(self, is_true):
            return is_true

    rank, twins = First(0, None, settings, None), Channels(_Twin(), _Twin(), _Twin())
    return start_leader(rank, twins, contextlib.nullcontext, lambda: None)


class DryEngine:
    """An engine that has started as a pod's does, and ways to load it."""

    def __init__(self, gpu, case, config, folder, settings):
        self.gpu = gpu
        self._case, self._ids, self._random = case, itertools.count(), random.Random(0)
        speculation = NgramSettings() if case.drafts else None
        settings = EngineSettings(
            device="cuda", tensor_parallel_size=case.ranks, speculation=speculation, **settings
        )
        self.engine = _start(gpu, case, config, settings)
        gpu.all_equal = False  # so that an adapter's weights differ from the base's
        kinds = dict(gpu_shapes.write_adapters(config, folder))
        self.plain = [f"lora {number}" for number in range(DECODES + 1)]
        self.others = list(kinds)[1:]
        for name in self.plain + self.others:
            self.engine.add_adapter(name, *kinds.get(name, kinds["lora"]), verified=True)
        self.until_answered([self.submit(1, name, tokens=1) for name in self.plain + self.others])

    def submit(self, length, adapter=None, tokens=1000, **rule):
        prompt = self._random.choices(range(1000), k=length)
        sampling = SamplingParams(max_tokens=tokens, **rule)
        request = Request(id=next(self._ids), prompt=prompt, sampling=sampling, adapter=adapter)
        self.engine.submit(request)
        return request.id

    def step(self):
        """The step's counts, and the requests that got a token."""
        with self.gpu.counting() as counts:
            outputs = self.engine.step()
        for failure in (output for output in outputs if isinstance(output, Failure)):
            raise failure.error
        self.gpu.faults.update(f"a request's compile of {what}" for what in counts.compiles)
        return counts, {output.request_id for output in outputs}

    def until_answered(self, requests):
        """Steps until each has a token, and returns the steps' counts."""
        waiting, steps = set(requests), []
        while waiting:
            counts, answered = self.step()
            steps.append(counts)
            waiting -= answered
        return steps

    def clear(self):
        for request in list(self.engine.scheduler.sequences):
            self.engine.abort(request)
        self.step()

    def mixed_step(self, adapters, rule):
        """The counts of the dearest step from a prompt's arrival to its first token.

        The other adapters' requests decode meanwhile. The prompt's is in memory, but idle.
        """
        self.until_answered([self.submit(3, adapter, **rule) for adapter in adapters])
        steps = [self.step()[0] for _ in range(4)][
            2:
        ]  # the sampled ones repeat, which gives drafts
        length = 17 if self._case.drafts else self.engine.budget.step_tokens + 17
        steps += self.until_answered([self.submit(length, self.plain[-1], **rule)])
        self.clear()
        return {
            "launches": dict(max((step.launches for step in steps), key=lambda n: n.total())),
            **{
                what: max((getattr(step, what) for step in steps), key=len)
                for what in ("syncs", "drains", "compiles")
            },
        }

    def mixed_steps(self):
        """`mixed_step` for each kind of load: 32 decodes, or 4, which leave room for drafts."""
        plain = self.plain[: 4 if self._case.drafts else DECODES]
        steps = {"greedy": self.mixed_step(plain, {}), "top-p": self.mixed_step(plain, TOP_P)}
        for name in self.others:
            steps[name] = self.mixed_step([name, *plain[1:]], TOP_P)
        if self._case.drafts:
            assert self.engine.stats().speculation.draft_tokens, "no step had drafts"
        return steps

    def host_seconds(self, lengths):
        """The host's time for a decode step of such requests, less the null GPU's own."""
        adapters = itertools.cycle(self.plain)
        self.until_answered([self.submit(n, next(adapters), **TOP_P) for n in lengths])
        rounds = []
        for _ in range(5):
            started = time.thread_time()
            standing_in = sum(self.step()[0].seconds for _ in range(BLOCK_TOKENS))
            rounds.append((time.thread_time() - started - standing_in) / BLOCK_TOKENS)
        assert len(self.engine.scheduler.running) == len(lengths)
        self.clear()
        return statistics.median(rounds)

    def assorted_load(self):
        """Requests of many lengths, adapters and rules, any of which might need a new kernel."""
        lengths = (1, 2, 15, 16, 17, 33, 64, 65, 130, 300)
        adapters = itertools.cycle([None, self.plain[0], *self.others])
        for length, adapter, rule in zip(lengths, adapters, itertools.cycle(RULES)):
            self.until_answered([self.submit(length, adapter, tokens=5, **rule)])
        self.clear()


@contextlib.contextmanager
def dry_engine(case, **settings):
    """A `DryEngine` on a null GPU. Any warning of the engine's is among the GPU's faults."""
    gpu, config = NullGpu(case.card), model_config(case.shape(case.layers), None)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(logging.root, "handlers", [_SlowPaths(gpu.faults)]),
        mock.patch.object(residency, "ThreadPoolExecutor", _Inline),
        # Start-up checks run, and pass: each error and each largest value reads as 1.
        mock.patch.dict(selftest._TOLERANCE, dict.fromkeys(selftest._TOLERANCE, 1)),
        mock.patch.object(coded_selftest, "check_product", _check_on_the_host),
        mock.patch.object(coded_selftest, "compare"),  # its reference has real values
        gpu.installed(),
    ):
        yield DryEngine(gpu, case, config, Path(folder), settings)


def dry_run(case, build=True, **settings):
    """The counts of each kind of mixed step, and the faults of the whole run."""
    with dry_engine(case, **settings) as dry:
        steps = dry.mixed_steps()
        dry.assorted_load()
    if build:
        dry.gpu.build()
    return {"steps": steps, "kernels": len(dry.gpu.launched), "faults": list(dry.gpu.faults)}


def describe(name, result):
    """Prints a `dry_run`."""
    for load, step in result["steps"].items():
        launches = sorted(step["launches"].items(), key=lambda item: -item[1])
        print(
            f"{name}, {load}: {sum(step['launches'].values())} launches, "
            f"{len(step['syncs'])} syncs ({len(step['drains'])} with the GPU left idle), "
            f"{len(step['compiles'])} compiles"
        )
        print("   ", ", ".join(f"{count} {what}" for what, count in launches), *step["syncs"])
    for fault in result["faults"]:
        print(f"{name}: FAULT: {fault}")


def counts(place):
    """For gpu.py: every case, with all layers and the default flags unless it is tiny."""
    figures, layers, settings = {}, *((1, SMALL) if place.tiny else (32, {}))
    for name, case in CASES.items():
        result = dry_run(case._replace(layers=min(layers, case.layers)), **settings)
        assert not result["faults"], f"{name}: {result['faults']}"
        steps = result["steps"]
        figures[f"{name}, launches"] = {n: sum(steps[n]["launches"].values()) for n in steps}
        figures[f"{name}, syncs"] = max(len(step["syncs"]) for step in steps.values())
    return figures


def host_time(place):
    """For gpu.py: a step of 128 short requests, and one in which one of them is long instead."""
    count, longest = (8, 3000) if place.tiny else (128, 100_000)
    # A replay costs the host the same however many layers it has.
    with dry_engine(Case(layers=1), max_num_seqs=count) as dry:
        short, long = (dry.host_seconds([first] + [128] * (count - 1)) for first in (128, longest))
    assert not dry.gpu.faults, list(dry.gpu.faults)
    return {"short_ms": 1e3 * short, "long_ms": 1e3 * long, "long_over_short": long / short}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["h100"], help=", ".join(CASES))
    parser.add_argument("--layers", type=int, default=2, help="an 8B has 32")
    parser.add_argument("--build", action="store_true", help="compile each kernel to a cubin")
    options = parser.parse_args()
    for name in options.cases:
        describe(name, dry_run(CASES[name]._replace(layers=options.layers), options.build, **SMALL))


if __name__ == "__main__":
    main()
