"""Prints the dry runs as JSON. It is a program, since Triton only interprets in the tests."""

import functools
import json
import sys
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import gpu_dry
import gpu_shapes

from lorafleet_kernels.triton import pointwise
from lorafleet_server.engine.execution import cuda_graphs
from lorafleet_server.engine.execution.cuda_graphs import Adapted, Key


def planted(dry):
    """What the null GPU makes of each of several mistakes, in a step or in a capture."""
    gpu, runner, kernels = dry.gpu, dry.engine.model_runner, dry.engine.model.kernels
    x, side = torch.ones(4, 32, device="cuda"), torch.cuda.Stream()

    def in_a_step(mistake):
        def run(*arguments, run=runner.run):
            mistake()
            return run(*arguments)

        with mock.patch.object(runner, "run", run):
            return dry.mixed_step(dry.plain[:2], {})

    def unjoined():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)

    def freed():
        held = [x.clone()]
        replay = kernels.capture(lambda: x.add_(held[0]))
        held.clear()
        replay()

    def eager():
        with mock.patch.object(runner, "graphs", None):
            return dry.mixed_step(dry.plain[:2], {})

    mistakes = {
        "no graphs": eager,
        "a read": lambda: in_a_step(lambda: x.sum().item()),
        "a blocking upload": lambda: in_a_step(lambda: torch.tensor([1], device="cuda")),
        "a new variant": lambda: in_a_step(lambda: pointwise.gate(x.half(), False, 1.0)),
        "mixed devices": lambda: in_a_step(lambda: x + torch.ones(32)),
        "a read in a capture": lambda: kernels.capture(lambda: x.tolist()) and None,
        "an unjoined stream": lambda: kernels.capture(unjoined) and None,
        "freed memory": freed,
    }
    found = {}
    for name, mistake in mistakes.items():
        gpu.faults.clear()
        found[name] = {"step": mistake(), "faults": list(gpu.faults)}
    return found


def memory(dry):
    """The cache's bytes beside the adapters that are in, and all that both could have."""
    engine = dry.engine
    stats = engine.stats()
    return {
        "cache": stats.kv_blocks * engine.model_runner.layout.block_bytes,
        "adapters": stats.adapter_bytes_used,
        "most for adapters": stats.adapter_bytes,
        "spare": engine.adapters.buffer.nbytes,
        "share": dry.gpu.peak / torch.cuda.mem_get_info()[1],
    }


if __name__ == "__main__":
    # A step's launches from Python do not grow with the layers, unless it is eager.
    with gpu_dry.dry_engine(gpu_dry.Case(layers=1), **gpu_dry.SMALL) as dry:
        plain = {"steps": dry.mixed_steps()}
        dry.assorted_load()
        dry.gpu.build()
        plain |= {"faults": list(dry.gpu.faults), "memory": memory(dry), "planted": planted(dry)}
    rest = gpu_dry.Case(stored=gpu_shapes.four_bit, ranks=2, drafts=True, layers=1)
    rest = gpu_dry.dry_run(rest, build=False, max_num_seqs=16, max_num_batched_tokens=32)
    shape = functools.partial(gpu_shapes.qwen3_5, num_experts=8)
    hybrid = gpu_dry.Case(shape=shape, stored=gpu_shapes.fp8, layers=2)
    # The fewest graphs that take every step, since each costs the test time.
    keys = [*(Key(128, True, adapted) for adapted in Adapted), Key(32, False, Adapted.BY_LORA)]
    with mock.patch.object(cuda_graphs, "graph_keys", lambda *_: keys):
        hybrid = gpu_dry.dry_run(hybrid, build=False, **gpu_dry.SMALL)
    runs = {"plain": plain, "4 bits, two ranks and drafts": rest, "an FP8 hybrid MoE": hybrid}
    print(json.dumps(runs))
