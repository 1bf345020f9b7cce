"""For gpu.py: the kernels against the reference, and the engine against PEFT."""

import contextlib
import multiprocessing.connection
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import triton
from gpu_rig import Rig, prompts

from lorafleet_kernels.selftest import SelfTest
from lorafleet_kernels.tables import Scoring
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_server.engine.request import SamplingParams
from lorafleet_server.engine.sampling.sampler import sample
from lorafleet_server.engine.settings import usable_cores

SHAPE, RANKS = (1000, 256, 528, 2, 4, 2), (16, 3, 80)
FLOAT32_TOLERANCE = 1e-4  # of a log-probability


def dtypes(device):
    if device.type == "cpu":
        return [torch.float32]
    return [torch.float32, torch.float16, torch.bfloat16][: 2 + torch.cuda.is_bf16_supported(False)]


def run(device):
    """Runs every check, whichever fail, since a GPU's time is scarce."""
    checks = [(check, device, dtype) for dtype in dtypes(device) for check in (kernels, engine)]
    checks += [(prompts_in_torch, device, torch.float16), (sampler, device, torch.float32)]
    if device.type == "cpu":
        return False not in [passes(*check) for check in checks]
    return all_pass_apart(checks)


def all_pass_apart(checks):
    """A process for each: they compile side by side, and a bad address spoils only its own."""
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_exit_by, args=check) for check in checks]
    for process in processes:
        while len(busy := [p.sentinel for p in processes if p.is_alive()]) > usable_cores() // 2:
            multiprocessing.connection.wait(busy)
        process.start()
    for process, (check, _, dtype) in zip(processes, checks, strict=True):
        process.join()
        if process.exitcode < 0:
            print(f"FAILED  {check.__name__} in {dtype}: signal {-process.exitcode}")
    return not any(process.exitcode for process in processes)


def _exit_by(*check):
    sys.exit(0 if passes(*check) else 1)


def passes(check, device, dtype):
    try:
        check(device, dtype)
    except Exception:
        print(f"FAILED  {check.__name__} in {dtype}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok      {check.__name__} in {dtype}", flush=True)
    return True


def kernels(device, dtype):
    test = SelfTest(TritonKernels(device, dtype))
    if device.type == "cpu":  # where the interpreter is slow
        test.run([(2, 1, 16)])
        return
    test.run([(32, 8, 128)])
    for tokens in (1, 150):
        test.lora(4096, (4096, 1024, 1024), [(16,) * 3, (600, 0, 1)], [(tokens, 0), (1, 1)])
    # Apart, since the error allowed goes by the largest value, and a long context's are small.
    for spans in ([(20000, 1)], [(3000, 300)], [(900, 1), (70, 65), (0, 1)]):
        test.attention(32, 8, 128, spans, Scoring(0.1))
    test.attention(2, 1, 256, [(900, 1), (100, 90)], Scoring(0.1, cap=30, window=512))
    test.pointwise(33, 4096)
    test.four_bit(32, 1024, 4096, 128)


def prompts_in_torch(device, dtype):
    """The way of sm_70 and sm_75, which any GPU can take."""
    test = SelfTest(TritonKernels(device, dtype))
    test.kernels.tensor_cores = False
    test.four_bit(70, 67, 72, 32)
    test.lora(72, (40, 19, 19), [(1, 0, 3), (40, 8, 0)], [(19, 1), (70, 0)])
    test.attention(4, 2, 128, [(37, 1), (5, 300 if device.type == "cuda" else 9)], Scoring(0.1))


def sampler(device, dtype):
    logits = torch.randn(8, 5000, generator=torch.Generator().manual_seed(0), dtype=dtype) * 4
    logits[-1, 9] = torch.nan
    filters = ({}, {"top_k": 40}, {"top_p": 0.8}, {"min_p": 0.05})
    rules = [
        SamplingParams(max_tokens=1, temperature=t, **some) for t in (0.8, 0) for some in filters
    ]
    for draw in (0.1, 0.3, 0.6):
        ours, plain = (sample(rows, rules, [draw] * 8) for rows in (logits.to(device), logits))
        assert ours == plain, (ours, plain)


def engine(device, dtype):
    with tempfile.TemporaryDirectory() as folder:
        _engine(Rig(SHAPE, RANKS, device, dtype, Path(folder)), device)


def _engine(rig, device):
    memory = dict.fromkeys(("kv_cache_memory_bytes", "adapter_memory_bytes"), 32 << 20)
    rig.start(max_num_seqs=8, max_num_batched_tokens=200, max_model_len=1024, **memory)
    adapters = [None, *rig.names, rig.names[0]]
    asked = prompts(0, [1, 14, 70, 600, 33], rig.config.vocab_size)
    with compilations() as compiled:
        answers = rig.generate(asked, adapters, 20, logprobs=0).tokens
        rule = {"logprobs": 2, "temperature": 1, "top_p": 0.9, "seed": 1}
        first, second = (rig.generate(asked, adapters, 8, cache_salt=s, **rule) for s in "ab")
    took_the_tuned_path(rig, compiled)
    assert first.tokens == second.tokens, "the same batch gave other bits"
    if device.type == "cuda":
        one_wait_per_step(rig, asked[:3], adapters[:3])
    answered_as_peft(rig, adapters, asked, answers)


def took_the_tuned_path(rig, compiled):
    kernels = rig.engine.model.kernels
    if kernels.device.type == "cuda":
        assert kernels.name == "triton", "the kernels failed their self-test"
        assert rig.engine.model_runner.graphs, "the graphs failed their self-test"
    assert not compiled, f"requests made Triton compile {compiled}"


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


def one_wait_per_step(rig, asked, adapters):
    """Of the prompts' step and then three replayed ones, with every kind of sampling."""
    rule = {"temperature": 1, "top_k": 9, "logprobs": 1, "presence_penalty": 1, "min_tokens": 2}
    rig.submit(asked, adapters, 4, logit_bias={1: 1}, repetition_penalty=1.1, **rule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            while rig.engine.scheduler.sequences:
                rig.engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    assert len(waits) == 4, f"four steps waited for the GPU at {waits}"


@contextlib.contextmanager
def compilations():
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["repr"])
    try:
        yield compiled
    finally:
        triton.knobs.runtime.jit_post_compile_hook = None
