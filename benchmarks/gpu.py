"""Checks the GPU path and measures an 8B Llama shape with random weights, in stages.

    python benchmarks/gpu.py [STAGE ...] [--tiny] [--out FOLDER]

It runs from a checkout, offline, with torch, Triton, transformers and PEFT alone. Each stage has a
time limit, and writes FOLDER/STAGE.json as it ends. One that fails or hangs gives exit status 1,
and the rest still run. A missed target is only reported.
"""

import argparse
import contextlib
import fnmatch
import importlib
import itertools
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import SkipTest

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("kernels", "adapters", "server", "tests")]
os.environ["HF_HUB_OFFLINE"] = "1"


class Stage(NamedTuple):
    """A function that takes a `Place` and `arguments`, and returns its figures or raises."""

    function: str  # as "module.name"
    seconds: int  # its time limit, with that of starting its process and its engine
    process: str | None = None  # neighbours with the same one share a process; None is a new one
    arguments: tuple = ()


class Place(NamedTuple):
    """Where a stage runs."""

    device: object
    tiny: bool
    out: Path  # for what is to be kept
    scratch: Path


NO_GPU = "no GPU"
# In the order of their worth, should the GPU's time run out.
STAGES = {
    **{
        f"check-{check}-{dtype}": Stage(f"gpu_checks.{check}", 240, None, (dtype,))
        for dtype in ("bfloat16", "float16", "float32")
        for check in ("kernels", "engine")
    },
    **{
        f"check-layers-{dtype}": Stage("gpu_checks.layers", 240, None, (dtype,))
        for dtype in ("bfloat16", "float16", "float32")
    },
    **{
        f"check-{family}": Stage("gpu_families.engine", 300, None, (family,))
        for family in ("qwen3_5", "gemma4", "gpt_oss")
    },
    "check-sm75": Stage("gpu_checks.without_tensor_cores", 240),
    "check-sampler": Stage("gpu_checks.sampler", 120),
    "throughput": Stage("gpu_speed.throughput", 300, "8B"),
    "arrivals": Stage("gpu_speed.arrivals", 240, "8B"),
    "profile": Stage("gpu_speed.profile", 240, "8B"),
    "rows": Stage("gpu_speed.rows", 240, "8B"),
    "memory": Stage("gpu_speed.memory", 240, "8B"),
    "peft": Stage("gpu_speed.beside_peft", 300, "8B"),
    "churn": Stage("gpu_stress.churn", 180, "stress"),
    "offsets": Stage("gpu_stress.offsets", 180, "stress"),
    "sweep-attention": Stage("gpu_sweeps.attention", 120, "sweeps"),
    "sweep-lora": Stage("gpu_sweeps.lora", 120, "sweeps"),
    "sweep-four-bit": Stage("gpu_sweeps.four_bit", 120, "sweeps"),
    "tests": Stage("gpu_checks.tests", 240),
    "dry": Stage("gpu_dry.counts", 7200, NO_GPU),
    "host": Stage("gpu_dry.host_time", 300, NO_GPU),
}
# For an H100: the stage, its figure, and the least or the most that it should be.
TARGETS = (
    ("throughput", "adapters_over_base", ">=", 0.8),
    ("throughput", "decode_over_bandwidth", ">=", 0.7),
    ("arrivals", "idle_share", "<", 0.05),
    ("peft", "ours_over_peft", ">=", 10),
    ("host", "long_over_short", "<", 2),
)


def work(connection, interpreted, tiny, out, scratch):
    """A worker's process: runs each stage that it is sent, and sends back the result."""
    os.setpgid(0, 0)  # so that a timeout ends its children too
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))  # which Triton reads on import
    sys.stdout.reconfigure(line_buffering=True)
    logging.basicConfig(format="  %(message)s")
    import torch
    import triton

    if interpreted:
        importlib.import_module("support.interpreter").speed_up()  # which also mends its bfloat16
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    about = {"device": name, "torch": torch.__version__, "triton": triton.__version__, "tiny": tiny}
    while stage := connection.recv():
        module, function = stage.function.split(".")
        try:
            function = getattr(importlib.import_module(module), function)
            figures = function(Place(device, tiny, out, scratch), *stage.arguments)
            result = {"status": "ok", "figures": figures or {}}
        except SkipTest as error:
            result = {"status": "skipped", "why": str(error)}
        except Exception:
            result = {"status": "failed", "why": traceback.format_exc()}
        connection.send(result | about)


class Worker:
    """A process for stages, so that a hang or a bad address spoils no later one."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self._scratch = tempfile.TemporaryDirectory()
        self._connection, theirs = context.Pipe()
        arguments = (theirs, *arguments, Path(self._scratch.name))
        self._process = context.Process(target=work, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def run(self, stage, seconds):
        try:
            self._connection.send(stage)
            if self._connection.poll(seconds):
                return self._connection.recv()
            return {"status": "timed out", "why": f"it took more than {seconds:g} s"}
        except (EOFError, ConnectionError):
            self._process.join()
            return {"status": "failed", "why": f"its process ended with {self._process.exitcode}"}

    def stop(self):
        self._process.kill()
        with contextlib.suppress(ProcessLookupError):  # if it had no group yet
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._scratch.cleanup()


def run_in_turn(names, options):
    """Runs stages in one process, or in a new one after a failure. Returns their results."""
    interpreted = not options.has_gpu and STAGES[names[0]].process != NO_GPU
    results, worker = {}, None
    try:
        for name in names:
            started, stage = time.perf_counter(), STAGES[name]
            worker = worker or Worker(interpreted, options.tiny, options.out)
            results[name] = result = worker.run(stage, options.timeout or stage.seconds)
            result["seconds"] = round(time.perf_counter() - started, 1)
            (options.out / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
            details = [
                f"{key}: {_short(value)}" for key, value in result.get("figures", {}).items()
            ]
            head = f"{result['status']:9} {name} ({result['seconds']} s) {result.get('why', '')}"
            print(head.rstrip(), *details, sep="\n    ", flush=True)
            if result["status"] not in ("ok", "skipped"):
                worker = worker.stop()
    finally:
        if worker:
            worker.stop()
    return results


def _short(value):
    if isinstance(value, dict):
        return ", ".join(f"{key}={_short(inner)}" for key, inner in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run(names, options):
    """The checks run side by side, since they mostly compile. All else has the GPU to itself."""

    def process(name):
        shared = STAGES[name].process
        return (shared or name) if options.has_gpu else shared == NO_GPU

    turns = [list(group) for _, group in itertools.groupby(names, process)]
    checks = [turn for turn in turns if options.has_gpu and turn[0].startswith("check-")]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        done = list(pool.map(run_in_turn, checks, itertools.repeat(options)))
    done += [run_in_turn(turn, options) for turn in turns if turn not in checks]
    return {name: result for results in done for name, result in results.items()}


def print_targets(results, judged):
    print("\n| Figure | Measured | Target on an H100 | |\n| --- | --- | --- | --- |")
    for stage, figure, sign, target in TARGETS:
        if (value := results.get(stage, {}).get("figures", {}).get(figure)) is None:
            print(f"| {figure} | | {sign} {target} | not measured |")
            continue
        met = value < target if sign == "<" else value >= target
        verdict = "not judged" if not judged else "met" if met else "MISSED"
        print(f"| {figure} | {value:.3f} | {sign} {target} | {verdict} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.epilog = f"The stages: {', '.join(STAGES)}. The last two need no GPU."
    parser.add_argument("stages", nargs="*", default=["*"], help="names, or patterns: 'check-*'")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, which needs no GPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="for the results")
    parser.add_argument("--timeout", type=float, help="seconds for each stage, in place of its own")
    options = parser.parse_args()
    if unknown := [one for one in options.stages if not fnmatch.filter(STAGES, one)]:
        parser.error(f"no stage is called {unknown[0]}. {parser.epilog}")
    names = [name for name in STAGES if any(fnmatch.fnmatch(name, one) for one in options.stages)]
    import torch

    options.has_gpu = torch.cuda.is_available()
    if not (options.has_gpu or options.tiny or all(STAGES[n].process == NO_GPU for n in names)):
        parser.error("torch sees no GPU. `dry` and `host` need none, nor does --tiny.")
    options.out.mkdir(parents=True, exist_ok=True)
    results = run(names, options)
    if any(stage in results for stage, *_ in TARGETS):
        print_targets(results, judged=not options.tiny)
    if failed := [name for name in names if results[name]["status"] not in ("ok", "skipped")]:
        print(f"\nFAILED: {', '.join(failed)}. No figure counts until they pass.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
