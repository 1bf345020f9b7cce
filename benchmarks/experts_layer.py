"""Times one layer of experts of Granite 3.1 1B-A400M's shape, beside this machine's limits.

    python benchmarks/experts_layer.py [--threads N]

With one thread, the clock is the thread's CPU time, which other processes disturb least. Several
layers take turns, so that no weights stay in the CPU's caches.
"""

import argparse
import itertools
import statistics
import time

import torch

from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.experts.cpu import CpuExperts
from lorafleet_kernels.experts.interface import ExpertLora, Gating, Routing
from lorafleet_kernels.memory import lasting
from lorafleet_kernels.tables import LoraWeights, Projection

HIDDEN, INNER, EXPERTS, TOP_K = 1024, 512, 32, 8
LAYERS, ADAPTERS, RANK, DTYPE = 3, 32, 8, torch.bfloat16
EXPERT_SIZE = 3 * HIDDEN * INNER


def packed(kernels, outputs, inputs, count):
    weight = kernels.pack(torch.randn(outputs, inputs) * inputs**-0.5)
    return [kernels.keep(weight) for _ in range(count)]


def adapters():
    """Each has its own pair for every expert of every layer, as PEFT's stacked layout does."""
    sizes = [EXPERTS * RANK * width for width in (HIDDEN, INNER, INNER, INNER, HIDDEN)]
    first = 4 * EXPERTS  # after the directory, which all of them share
    arena = lasting((first + ADAPTERS * LAYERS * sum(sizes),), DTYPE, torch.device("cpu"))
    arena.fill_(0.01)
    arena[:first].view(torch.int32).copy_(torch.arange(EXPERTS).repeat_interleave(2))
    places = []
    for start in range(first, len(arena), sum(sizes)):
        a, gate, up, down_a, down, _ = itertools.accumulate(sizes, initial=start)
        places += [[a, gate, RANK, 0], [a, up, RANK, 0], [down_a, down, RANK, 0]]
    table = torch.tensor(places).view(ADAPTERS, -1, 4)
    return LoraWeights(arena, table, torch.ones(table.shape[:2]))


def median_times(works, clock, rounds):
    """They take turns, so that a drift in the machine's speed reaches all alike."""
    times = [[] for _ in works]
    turn = itertools.count()
    for _ in range(rounds):
        for work, taken in zip(works, times, strict=True):
            layer, start = next(turn) % LAYERS, clock()
            work(layer)
            taken.append(clock() - start)
    return [statistics.median(taken) for taken in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    clock = time.thread_time if threads == 1 else time.perf_counter
    torch.set_num_threads(1)
    torch.manual_seed(0)
    kernels = CpuKernels(variants()[0], DTYPE, threads)
    ours, weights = CpuExperts(kernels), adapters()
    layers = [
        (
            ours.stack(packed(kernels, 2 * INNER, HIDDEN, EXPERTS), Projection(at, (INNER, INNER))),
            ours.stack(packed(kernels, HIDDEN, INNER, EXPERTS), Projection(at + 2, (HIDDEN,))),
        )
        for at in range(0, 3 * LAYERS, 3)
    ]
    # A token's products as one dense matrix, and one as large as a whole layer.
    dense = packed(kernels, TOP_K * 3 * INNER, HIDDEN, LAYERS)
    whole = packed(kernels, EXPERTS * 3 * INNER, HIDDEN, LAYERS)
    one = torch.randn(1, HIDDEN)
    (read,) = median_times([lambda layer: kernels.linear(one, whole[layer])], clock, 15)
    bandwidth = EXPERTS * EXPERT_SIZE * DTYPE.itemsize / read
    print(f"{kernels.name}, {threads} thread(s), reading {bandwidth / 1e9:.1f} GB/s\n")
    print(f"| Tokens | Experts | With rank {RANK} on each | Reading them | The dense product |")
    print("| --- | --- | --- | --- | --- |")
    for tokens, rounds in ((1, 60), (32, 30), (512, 6)):
        x = torch.randn(tokens, HIDDEN)
        choice = ours.route(torch.randn(tokens, EXPERTS), Routing(TOP_K))
        # A decode step has an adapter for each token, and a prompt has 128 tokens.
        slots = torch.arange(tokens, dtype=torch.int32) // (1 if tokens <= ADAPTERS else 128)

        def mix(lora, x=x, choice=choice):
            return lambda layer: ours.mix(x, *layers[layer], Gating(), choice, lora)

        works = [mix(None), mix(ExpertLora(weights, slots, RANK))]
        works.append(lambda layer, x=x: kernels.linear(x, dense[layer]))
        works.append(lambda layer: kernels.linear(one, whole[layer]))  # empties the caches
        base, adapted, product, read = median_times(works, clock, rounds)
        times = (base, adapted, read * len(choice.experts.unique()) / EXPERTS, product)
        print(f"| {tokens} | {' | '.join(f'{1000 * t:.2f} ms' for t in times)} |")


if __name__ == "__main__":
    main()
