"""For gpu.py: the kernels against the reference, and the engine against PEFT."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import SkipTest

import torch
import triton
from gpu_rig import TINY, Rig, prompts

from lorafleet_kernels import slow_paths
from lorafleet_kernels.coded.selftest import check_product
from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.delta_rule.choose import check_delta_rule, tuned_delta_rule
from lorafleet_kernels.delta_rule.interface import DeltaShape
from lorafleet_kernels.experts.choose import choose_expert_kernels
from lorafleet_kernels.experts.selftest import ROUTINGS, ExpertsSelfTest
from lorafleet_kernels.recurrent import ZEROS, Segment
from lorafleet_kernels.selftest import SelfTest
from lorafleet_kernels.tables import Scoring
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_kernels.triton.mechanisms import drop_failing
from lorafleet_server.engine.sampling.device_sampler import check_picker, pick_by_pivot

SHAPE, RANKS = (1000, 256, 528, 2, 4, 2), (16, 3, 80)
FLOAT32_TOLERANCE = 1e-4  # of a log-probability
# The tests that use a GPU where there is one. The second list needs the `dev` extra.
BARE_TESTS = ["server/test_sampler.py"]
OTHER_TESTS = ["kernels/test_against_reference.py", "server/test_graphs.py"]


def usual_dtype(place):
    """What `--dtype auto` gives a bfloat16 checkpoint."""
    is_old = place.device.type == "cuda" and torch.cuda.get_device_capability()[0] < 8
    return torch.float16 if is_old else torch.bfloat16


def _dtype(place, name):
    if name == "bfloat16" and usual_dtype(place) != torch.bfloat16:
        raise SkipTest("this GPU has no bfloat16")
    return getattr(torch, name)


def kernels(place, dtype):
    """The start-up checks, and then an 8B's sizes."""
    test = SelfTest(TritonKernels(place.device, _dtype(place, dtype)))
    heads = [(2, 1, 16) if place.tiny else (32, 8, 128)]
    drop_failing(test.kernels, heads)
    assert not slow_paths.reported(), f"these failed: {slow_paths.reported()}"
    test.run(heads)
    if place.tiny:
        return
    for tokens in (1, 150):
        test.lora(4096, (4096, 1024, 1024), [(16,) * 3, (600, 0, 1)], [(tokens, 0), (1, 1)])
    # Apart, since the error allowed goes by the largest value, and a long context's are small.
    for spans in ([(20000, 1)], [(3000, 300)], [(900, 1), (70, 65), (0, 1)]):
        test.attention(32, 8, 128, spans, Scoring(0.1))
    test.attention(2, 1, 256, [(900, 1), (100, 90)], Scoring(0.1, cap=30, window=512))
    for spans in ([(900, 1)], [(100, 90), (0, 1)]):
        test.attention(64, 8, 64, spans, Scoring(0.1, window=128), extras=True)
        test.attention(8, 1, 512, spans, Scoring(0.05))
    test.pointwise(33, 4096)
    for tokens in (1, 32, 300):
        test.four_bit(tokens, 1024, 4096, 128)


def _random_coded(coding, outputs, inputs):
    def codes(columns, low=0, high=256):
        return torch.randint(low, high, (outputs, columns), dtype=torch.uint8)

    values, groups = codes(inputs // coding.per_byte), inputs // 32
    scales, rest = torch.rand(outputs, groups) / 512, {}
    if coding == Coding.FP8:
        values &= 0xF7  # so that none is NaN
    elif coding == Coding.INT8:
        rest = {"zeros": codes(groups)}
    elif coding == Coding.MXFP4:
        scales = codes(groups, 118, 123)
    elif coding == Coding.NVFP4:
        scales, rest = codes(groups, 48, 64), {"output_scales": torch.rand(outputs, 1) / 64}
    return Coded(coding, values, scales, 32, inputs, **rest)


def layers(place, dtype):
    """Coded weights, the delta rule and the experts: at start-up's sizes, and then Qwen3.5's."""
    backend = TritonKernels(place.device, _dtype(place, dtype))
    experts = ExpertsSelfTest(choose_expert_kernels(backend))
    assert not slow_paths.reported(), f"these failed: {slow_paths.reported()}"
    for coding in Coding:
        weight = _random_coded(coding, *((67, 64) if place.tiny else (1024, 2048)))
        for tokens in (3,) if place.tiny else (1, 32, 300):
            check_product(backend, weight, tokens)
    shape = DeltaShape(1, 2, 16, 16, 4) if place.tiny else DeltaShape(16, 32, 128, 128, 4)
    check_delta_rule(rule := tuned_delta_rule(backend, shape), backend)
    if place.tiny:
        return
    prompt = Segment(0, 600, ZEROS, 0), Segment(600, 1, ZEROS, 1)
    check_delta_rule(rule, backend, (prompt, (Segment(601, 70, 0, 2), Segment(671, 1, 1, 1))))
    for tokens in (1, 32, 300):
        experts.route(tokens, 256, ROUTINGS[0])
        experts.mix(tokens, experts=32, top_k=8, hidden=2048, inner=512)


def without_tensor_cores(place):
    """The way of sm_70 and sm_75, which any GPU can take."""
    test = SelfTest(TritonKernels(place.device, torch.float16))
    test.kernels.tensor_cores = False
    for tokens in (3, 70):
        test.four_bit(tokens, 67, 72, 32)
    test.lora(72, (40, 19, 19), [(1, 0, 3), (40, 8, 0)], [(19, 1), (70, 0), (1, 1)])
    test.attention(4, 2, 128, [(37, 1), (5, 20 if place.tiny else 300)], Scoring(0.1))


def sampler(place):
    check_picker(pick_by_pivot, place.device)


def engine(place, dtype):
    """A small base's answers against PEFT's, and the way that they were made."""
    shape, lengths, tokens = (TINY, [1, 2, 18], 2) if place.tiny else (SHAPE, [1, 70, 600], 20)
    rig = Rig(
        shape, RANKS[: 2 + (not place.tiny)], place.device, _dtype(place, dtype), place.scratch
    )
    memory = dict.fromkeys(("kv_cache_memory_bytes", "adapter_memory_bytes"), 32 << 20)
    rig.start(max_num_seqs=8, max_num_batched_tokens=200, max_model_len=1024, **memory)
    adapters = [None, *rig.names]
    asked = prompts(0, [*lengths, 33][: len(adapters)], rig.config.vocab_size)
    with compilations() as compiled:
        answers = rig.generate(asked, adapters, tokens, logprobs=0).tokens
        if place.device.type == "cuda":
            rule = {"logprobs": 2, "temperature": 1, "top_p": 0.9, "seed": 1}
            first, second = (rig.generate(asked, adapters, 8, cache_salt=s, **rule) for s in "ab")
            assert first.tokens == second.tokens, "the same batch gave other bits"
            no_hidden_waits(rig, asked, adapters)
    took_the_tuned_path(rig, compiled)
    answered_as_peft(rig, adapters, asked, answers)


def tests(place):
    """With no GPU they are only collected, since `make test` runs them."""
    has_all = all(map(importlib.util.find_spec, ("hypothesis", "xdist", "openai", "lorafleet")))
    files, root = BARE_TESTS + OTHER_TESTS * has_all, Path(__file__).parents[1]
    command = [sys.executable, "-m", "pytest", "-q", *(f"tests/{file}" for file in files)]
    command += ["--collect-only"] * (place.device.type == "cpu")
    if not has_all:
        command += ["--noconftest", "-o", "addopts=--import-mode=importlib"]
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command += ["-o", "pythonpath=. tests kernels adapters server"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return {"files": " ".join(files), "outcome": done.stdout.splitlines()[-1]}


def took_the_tuned_path(rig, compiled):
    assert not slow_paths.reported(), f"it runs without {slow_paths.reported()}"
    assert not compiled, f"requests made Triton compile {compiled}"
    if rig.engine.model.kernels.device.type == "cuda":
        assert rig.engine.model_runner.graphs, "it has no graphs"


def answered_as_peft(rig, adapters, asked, answers):
    """In a half type, we may be twice as far from PEFT in float32 as PEFT in that type is."""
    rig.stop()  # for the room that float32 takes
    ids = [[token.id for token in answer] for answer in answers]
    cases = list(zip(adapters, asked, ids, strict=True))
    rounded = [rig.peft_logprobs(*case) for case in cases]
    rig.model.float()
    for case, answer, peer in zip(cases, answers, rounded, strict=True):
        exact = rig.peft_logprobs(*case)
        allowed = max(FLOAT32_TOLERANCE, 2 * (peer - exact).abs().max().item())
        chosen = exact[range(len(answer)), case[2]]
        reported = torch.tensor([token.logprob for token in answer])
        error = torch.maximum((chosen - reported).abs(), exact.amax(-1) - chosen).max().item()
        assert error <= allowed, f"{case[0]} is {error:.3g} from PEFT (allowed: {allowed:.3g})"


def no_hidden_waits(rig, asked, adapters):
    """With every kind of sampling. A step's own wait is in download.py."""
    rule = {"temperature": 1, "top_k": 9, "logprobs": 1, "presence_penalty": 1, "min_tokens": 2}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            rig.generate(asked, adapters, 4, logit_bias={1: 1}, repetition_penalty=1.1, **rule)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    waits = [place for place in waits if "download.py" not in place]
    assert not waits, f"steps waited for the GPU at {waits}"


@contextlib.contextmanager
def compilations():
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["repr"])
    try:
        yield compiled
    finally:
        triton.knobs.runtime.jit_post_compile_hook = None
