"""lorafleet's CPU path over HTTP, beside its peers and the machine's limit, in one run."""

import argparse
import itertools
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import engines
import httpx
import limit
import load
import peft_peer
import workload
from matplotlib.figure import Figure
from workload import CONCURRENCY, NAMES, REQUESTS

OURS, BASE, MIXED = "lorafleet", "Base only", "32 distinct adapters"
SCENARIOS = {  # models, requests, how many at a time
    BASE: (["base"], REQUESTS, CONCURRENCY),
    "One adapter": (NAMES[:1], REQUESTS, CONCURRENCY),
    MIXED: (NAMES, REQUESTS, CONCURRENCY),
    "One stream, with an adapter": (NAMES[:1], 4, 1),
}
TOLERANCE = {"float32": 0.005, "bfloat16": 0.18, "float16": 0.05}  # on a log-probability


@dataclass
class Result:
    rates: dict[str, list[float]]
    error: float | None = None
    start_seconds: float | None = None

    def median(self, scenario):
        return statistics.median(self.rates[scenario]) if scenario in self.rates else None


def measure(label, engine, model, rounds, scenarios=SCENARIOS):
    # The warm-up is a mixed batch too, so its answers are the ones that are checked.
    calls = workload.calls(NAMES, CONCURRENCY, seed=0, output_tokens=16)
    _, replies = load.send(engine, calls, CONCURRENCY, logprobs=True)
    sampled = zip(calls[::4], engine.answers(replies[::4]), strict=True)
    error = max(peft_peer.distance(model, c.model, c.prompt, *answer) for c, answer in sampled)
    return Result(rates_of(label, engine, rounds, scenarios), error, engine.start_seconds)


def rates_of(label, engine, rounds, scenarios):
    seeds, rates = itertools.count(1), {name: [] for name in scenarios}
    for _, name in itertools.product(range(rounds), scenarios):
        models, count, concurrency = SCENARIOS[name]
        calls = workload.calls(models, count, next(seeds))
        rates[name].append(load.send(engine, calls, concurrency)[0])
        print(f"  {label}, {name}: {rates[name][-1]:.1f}", file=sys.stderr)
    return rates


def measure_vllm(folder, program, model, rounds):
    """With LoRA off for the base, which is its best setting there."""
    with engines.vllm(folder, program) as engine:
        result = measure("vLLM", engine, model, rounds, [s for s in SCENARIOS if s != BASE])
    with engines.vllm(folder, program, names=()) as engine:
        load.send(engine, workload.calls(["base"], CONCURRENCY, 0, 2, 16), CONCURRENCY)  # warm-up
        result.rates |= rates_of("vLLM", engine, rounds, [BASE])
    return result


def print_table(results, limits):
    def row(*cells):
        print(f"| {' | '.join(cells)} |")

    def cell(value, form):
        return "" if value is None else format(value, form)

    heads = ["Workload", *results, "Over the fastest peer", "Machine's limit", "Share of it"]
    row(*heads)
    row(*["---"] * len(heads))
    for name, most in limits.items():
        ours, *peers = (result.median(name) for result in results.values())
        spread = f"{min(results[OURS].rates[name]):.0f} to {max(results[OURS].rates[name]):.0f}"
        best = max(filter(None, peers), default=None)
        row(
            *(name, f"{ours:.0f} ({spread})", *(cell(peer, ".1f") for peer in peers)),
            *(cell(best and ours / best, ".2f"), f"{most:.0f}", f"{ours / most:.0%}"),
        )
    row("Largest distance from PEFT", *(cell(r.error, ".2g") for r in results.values()), *[""] * 3)
    row("Seconds to start", *(cell(r.start_seconds, ".1f") for r in results.values()), *[""] * 3)


def plot(results, limits, path):
    figure = Figure((9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(results)
    for number, (label, result) in enumerate(results.items()):
        bars = {i: rate for i, name in enumerate(limits) if (rate := result.median(name))}
        places = [i - 0.4 + (number + 0.5) * width for i in bars]
        axes.bar_label(axes.bar(places, list(bars.values()), width, label=label), fmt="%.0f")
    ends = [[i + side for i in range(len(limits))] for side in (-0.4, 0.4)]
    axes.hlines(list(limits.values()), *ends, "grey", "dashed", label="Machine's limit")
    axes.set(xticks=range(len(limits)), xticklabels=list(limits), ylabel="Output tokens a second")
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=TOLERANCE)
    parser.add_argument("--rounds", type=int, default=3, help="ours; the table has their median")
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--vllm", metavar="PROGRAM", help="the `vllm` command of a build for CPUs")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help="with build/bin built")
    parser.add_argument("--plot", type=Path, default=Path("build/throughput.png"))
    options = parser.parse_args()

    gemms, bandwidth, results = limit.gemm_rates(), limit.read_bandwidth(), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = workload.make_adapters(folder)
        with engines.lorafleet(folder, "--dtype", options.dtype) as engine:
            kernels = httpx.get(f"{engine.url}/admin/engine").json()["kernels"]
            results[OURS] = measure(OURS, engine, model, options.rounds)
        if options.vllm:
            results["vLLM"] = measure_vllm(folder, options.vllm, model, options.peer_rounds)
        if options.llama_cpp:
            with engines.llama_cpp(folder, options.llama_cpp.absolute()) as engine:
                results["llama.cpp"] = measure("llama.cpp", engine, model, options.peer_rounds)
    peft_peer.tokens_per_second(model, workload.calls(NAMES, CONCURRENCY, 0, 2, 16))  # warm-up
    # Its batches run one after another, so one gives the rate of any number.
    peft = peft_peer.tokens_per_second(model, workload.calls(NAMES, CONCURRENCY, seed=1))
    results["PEFT"] = Result({MIXED: [peft]})

    flops = max(gemms.values())
    limits = {
        name: limit.tokens_per_second(model, flops, bandwidth, len(set(models) - {"base"}), at_once)
        for name, (models, _, at_once) in SCENARIOS.items()
    }
    print(f"\n{kernels}, {options.dtype}. Output tokens a second:\n")
    print_table(results, limits)
    print("\nGFLOP/s:", ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in gemms.items()))
    print(f"Read bandwidth: {bandwidth / 1e9:.1f} GB/s")
    plot(results, limits, options.plot)
    print(f"The plot is {options.plot}")
    if not results[OURS].error <= TOLERANCE[options.dtype]:
        sys.exit("The answers are not PEFT's, so these figures mean nothing.")


if __name__ == "__main__":
    main()
