"""An engine in the test's own process."""

import functools
import itertools
import random
import sys
import threading
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

from lorafleet_adapters import artifact
from lorafleet_adapters.storage.store import digest_of
from lorafleet_adapters.validation.validate import validate
from lorafleet_kernels import choose
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_server.description import describe
from lorafleet_server.engine.core import Engine, load
from lorafleet_server.engine.request import Failure, Request, SamplingParams
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.load import load_decoder
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import models
from support.processes import eventually

SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 4 << 20, "adapter_memory_bytes": 16 << 20}
BACKENDS = [
    "reference-float32",
    *(f"{variant}-{dtype}" for variant in variants() for dtype in models.TOLERANCE),
    *([pytest.param("triton-float32", marks=pytest.mark.slow)] if sys.platform == "linux" else []),
]
_passed = set()


def _self_test_once(kernels, shapes, four_bit, self_test=choose.replace_failing):
    """The self-test takes longer than most tests, so what has passed it is not tested again."""
    key = kernels.name, kernels.dtype, tuple(shapes), four_bit
    if not (replaced := [] if key in _passed else self_test(kernels, shapes, four_bit)):
        _passed.add(key)
    return replaced


def description(base):
    return describe(str(base), locate(str(base)), Tokenizer(base, None))


def digest(folder, described):
    artifact.write(validate(folder, described)[0], folder.with_suffix(".digested"))
    return digest_of(folder.with_suffix(".digested"))


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def model_on(backend, base):
    """With no self-test. "native" stands for this CPU's fastest variant."""
    variant, dtype = backend.split("-")
    dtype = getattr(torch, dtype)
    if variant == "triton":
        from lorafleet_kernels.triton.backend import TritonKernels

        kernels = TritonKernels(torch.device("cuda" if torch.cuda.is_available() else "cpu"), dtype)
    elif variant == "reference":
        kernels = ReferenceKernels(torch.device("cpu"), dtype)
    else:
        kernels = CpuKernels(variants()[0] if variant == "native" else variant, dtype, threads=2)
    return load_decoder(locate(str(base)), kernels)


def driver_on(backend, base, **settings):
    return Driver(base, model_on(backend, base), **settings)


@dataclass
class Answer:
    id: int
    prompt: list
    outputs: list = field(default_factory=list)
    error: Exception | None = None

    @property
    def tokens(self):
        return [output.token.id for output in self.outputs]

    @property
    def logprobs(self):
        return [output.token.logprob for output in self.outputs]

    def distance(self, oracle):
        assert self.error is None and self.outputs[-1].finish_reason
        return models.distance(oracle, self.prompt, self.tokens, self.logprobs)


class Driver:
    def __init__(self, base, model=None, overlap=None, **settings):
        files, settings = locate(str(base)), EngineSettings(**SMALL | settings)
        threads, self._loaded = torch.get_num_threads(), threading.Event()
        with mock.patch.object(choose, "replace_failing", _self_test_once):
            self.engine = self._start(files, model, settings, overlap)
        torch.set_num_threads(threads)
        self._base = base
        self.digests = {None: None}
        self._answers, self._ids = {}, itertools.count()

    @functools.cached_property
    def description(self):
        return description(self._base)

    def _start(self, files, model, settings, overlap):
        return Engine(model or load(files, settings), settings, self._loaded.set, overlap=overlap)

    def add(self, folder):
        """Returns its folder's name, which stands for its digest in `submit`."""
        path = folder.with_suffix(".artifact")
        contents, _ = validate(folder, self.description)
        artifact.write(contents, path)
        return self.add_artifact(folder.name, path, contents.vocab_size)

    def add_artifact(self, name, path, vocab_size=None):
        self.digests[name] = digest_of(path)
        self.engine.add_adapter(self.digests[name], path, vocab_size)
        return name

    def bring_in(self, name):
        """Into memory with no forward pass, which is slow in Triton's interpreter."""
        adapters, digest = self.engine.adapters, self.digests[name]
        eventually(lambda: adapters.is_measured(digest), pause=0.002)
        assert adapters.acquire(digest)
        eventually(lambda: adapters.is_ready(digest), pause=0.002)
        adapters.release(digest)

    def submit(self, prompt, adapter=None, is_probe=False, **sampling):
        answer = Answer(next(self._ids), list(prompt))
        sampling = SamplingParams(**{"max_tokens": 6, "logprobs": 0} | sampling)
        self.engine.submit(
            Request(
                id=answer.id,
                prompt=answer.prompt,
                sampling=sampling,
                adapter=self.digests[adapter],
                is_probe=is_probe,
            )
        )
        self._answers[answer.id] = answer
        return answer

    def step(self):
        self._loaded.clear()
        outputs = self.engine.step()
        for output in outputs:
            if isinstance(output, Failure):
                self._answers[output.request_id].error = output.error
            else:
                self._answers[output.request_id].outputs.append(output)
        # The engine's process sleeps in this same case, so a wake-up that never came would hang it.
        if not outputs and not self.engine.scheduler.running and self.engine.scheduler.waiting:
            assert self._loaded.wait(20), "requests wait, and nothing will wake the engine"

    def finish(self):
        while self.engine.scheduler.sequences:
            self.step()

    def ask(self, prompt, adapter=None, **sampling):
        answer = self.submit(prompt, adapter, **sampling)
        self.finish()
        return answer

    def holds_nothing(self):
        residents = self.engine.adapters.residents.values()
        states = [one for one in self.engine.model_runner.cache if isinstance(one, dict)]
        held = [*states, self.engine.executor._sampler._kept, *(r.users for r in residents)]
        if slots := self.engine.scheduler.cache.slots:
            held.append(slots.pool.total - slots.pool.free)
        return self.engine.stats().kv_blocks_used == 0 and not any(held)
