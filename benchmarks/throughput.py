"""lorafleet's CPU path over HTTP, beside its peers and the machine's limit, in one run."""

import argparse
import contextlib
import functools
import itertools
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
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
    rates: dict[str, list[float]] = field(default_factory=dict)
    error: float | None = None
    start_seconds: float | None = None

    def median(self, scenario):
        return statistics.median(self.rates[scenario]) if scenario in self.rates else None


def check(engine, model):
    """The warm-up is a mixed batch too, so its answers are the ones that are checked."""
    calls = workload.calls(NAMES, CONCURRENCY, seed=0, output_tokens=16)
    _, replies = load.send(engine, calls, CONCURRENCY, logprobs=True)
    sampled = zip(calls[::4], engine.answers(replies[::4]), strict=True)
    error = max(peft_peer.distance(model, c.model, c.prompt, *a) for c, a in sampled if a[0])
    return Result(error=error, start_seconds=engine.start_seconds)


def start_all(stack, folder, options, model):
    """Each one's engine for each scenario, and its result so far."""
    ours = functools.partial(engines.lorafleet, folder, "--dtype", options.dtype)
    starts = {OURS: functools.partial(ours, "--model-impl", options.model_impl)}
    if options.baseline:
        starts["Baseline"] = functools.partial(ours, program=options.baseline)
    if options.vllm:
        starts["vLLM"] = functools.partial(engines.vllm, folder, options.vllm)
    if options.llama_cpp:
        starts["llama.cpp"] = functools.partial(engines.llama_cpp, folder, options.llama_cpp)
    running, results = {}, {}
    for label, start in starts.items():
        engine = stack.enter_context(start())
        running[label], results[label] = dict.fromkeys(SCENARIOS, engine), check(engine, model)
    if options.vllm:  # with LoRA off for the base, which is its best setting there
        engine = running["vLLM"][BASE] = stack.enter_context(starts["vLLM"](names=()))
        load.send(engine, workload.calls(["base"], CONCURRENCY, 0, 2, 16), CONCURRENCY)  # warm-up
    return running, results


def take_turns(running, results, turns, machine, config):
    """Adds to the results, and returns the limits that were measured before our turns."""
    seeds, limits = itertools.count(1), {name: [] for name in SCENARIOS}
    for (name, (models, count, at_once)), label in itertools.product(SCENARIOS.items(), turns):
        if label == OURS:
            speed, adapters = machine.measure(), len(set(models) - {"base"})
            most = limit.tokens_per_second(speed, config, adapters, at_once, workload.PROMPT_TOKENS)
            limits[name].append(most)
        calls = workload.calls(models, count, next(seeds))
        rate, _ = load.send(running[label][name], calls, at_once)
        results[label].rates.setdefault(name, []).append(rate)
        print(f"  {label}, {name}: {rate:.1f}", file=sys.stderr)
    return {name: statistics.median(values) for name, values in limits.items()}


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
    parser.add_argument("--model-impl", default="auto", help="as for `lorafleet serve`")
    parser.add_argument("--baseline", metavar="PROGRAM", help="another version's `lorafleet`")
    parser.add_argument("--vllm", metavar="PROGRAM", help="the `vllm` command of a build for CPUs")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help="with build/bin built")
    parser.add_argument("--plot", type=Path, default=Path("build/throughput.png"))
    options = parser.parse_args()

    machine = limit.Machine()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = workload.make_adapters(folder)
        running, results = start_all(stack, folder, options, model)
        kernels = httpx.get(f"{running[OURS][BASE].url}/admin/engine").json()["kernels"]
        # The peers' turns lie between ours, so that a drift in the machine's speed favours none.
        peers = [label for label in running if label != OURS] * options.peer_rounds
        pairs = itertools.zip_longest([OURS] * options.rounds, peers)
        turns = [label for pair in pairs for label in pair if label]
        limits = take_turns(running, results, turns, machine, model.config)
    peft_peer.tokens_per_second(model, workload.calls(NAMES, CONCURRENCY, 0, 2, 16))  # warm-up
    # Its batches run one after another, so one gives the rate of any number.
    peft = peft_peer.tokens_per_second(model, workload.calls(NAMES, CONCURRENCY, seed=1))
    results["PEFT"] = Result({MIXED: [peft]})

    print(f"\n{kernels}, {options.dtype}. Output tokens a second:\n")
    print_table(results, limits)
    flops, bandwidths = zip(*machine.speeds, strict=True)
    for unit, rates in (("GFLOP/s", flops), ("GB/s read", bandwidths)):
        print(f"{unit}: {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f}")
    plot(results, limits, options.plot)
    print(f"The plot is {options.plot}")
    if not results[OURS].error <= TOLERANCE[options.dtype]:
        sys.exit("The answers are not PEFT's, so these figures mean nothing.")


if __name__ == "__main__":
    main()
