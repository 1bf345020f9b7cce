"""lorafleet's CPU path over HTTP, beside PEFT's mixed batch and the machine's limit, in one run."""

import argparse
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import httpx
import limit
import load
import peft_peer
import workload
from workload import CONCURRENCY, NAMES, REQUESTS

from lorafleet_server.models.locate import locate
from lorafleet_server.text.tokenizer import Tokenizer

MIXED = "32 distinct adapters"
SCENARIOS = {  # models, requests, how many at a time
    "Base only": (["base"], REQUESTS, CONCURRENCY),
    "One adapter": (NAMES[:1], REQUESTS, CONCURRENCY),
    MIXED: (NAMES, REQUESTS, CONCURRENCY),
    "One stream, with an adapter": (NAMES[:1], 4, 1),
}
TOLERANCE = {"float32": 0.005, "bfloat16": 0.18, "float16": 0.05}  # on a log-probability


def measure(url, rounds):
    seeds, rates = itertools.count(1), {name: [] for name in SCENARIOS}
    load.send(url, workload.calls(NAMES, CONCURRENCY, seed=0), CONCURRENCY)  # warm-up
    for _ in range(rounds):
        for name, (models, count, concurrency) in SCENARIOS.items():
            calls = workload.calls(models, count, next(seeds))
            rates[name].append(load.send(url, calls, concurrency)[0])
            print(f"  {name}: {rates[name][-1]:.0f}", file=sys.stderr)
    return rates


def worst_error(url, model):
    """Sends the mixed batch once more, and checks every fourth answer against PEFT."""
    vocabulary = Tokenizer(locate(workload.MODEL).folder, None).vocabulary
    ids = {vocabulary.token_bytes(token): token for token in range(vocabulary.size)}
    calls = workload.calls(NAMES, CONCURRENCY, seed=-1000)
    _, replies = load.send(url, calls, CONCURRENCY, logprobs=0)
    errors = []
    for call, reply in list(zip(calls, replies, strict=True))[::4]:
        answer = reply["choices"][0]["logprobs"]
        tokens = [ids[as_bytes(spelling)] for spelling in answer["tokens"]]
        errors.append(
            peft_peer.distance(model, call.model, call.prompt, tokens, answer["token_logprobs"])
        )
    return max(errors)


def as_bytes(spelling):
    if spelling.startswith("bytes:\\x"):
        return bytes.fromhex(spelling.removeprefix("bytes:").replace("\\x", ""))
    return spelling.encode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=TOLERANCE)
    parser.add_argument("--rounds", type=int, default=3, help="the table has their median")
    options = parser.parse_args()

    gemms, bandwidth = limit.gemm_rates(), limit.read_bandwidth()
    with tempfile.TemporaryDirectory() as folder:
        model = workload.make_adapters(folder)
        with load.pod(Path(folder), options.dtype) as url:
            kernels = httpx.get(f"{url}/admin/engine").json()["kernels"]
            rates, error = measure(url, options.rounds), worst_error(url, model)
    peft_peer.tokens_per_second(model, workload.calls(NAMES, CONCURRENCY, 0, 2))  # warm-up
    peft = peft_peer.tokens_per_second(model, workload.calls(NAMES, REQUESTS, seed=1))

    print(f"\n{kernels}, {options.dtype}. Output tokens a second:\n")
    print("| Workload | lorafleet | Range | Machine's limit | Share of it |")
    print("| --- | --- | --- | --- | --- |")
    for name, (models, _, concurrency) in SCENARIOS.items():
        adapters = len(set(models) - {"base"})
        most = limit.tokens_per_second(model, max(gemms.values()), bandwidth, adapters, concurrency)
        ours, spread = statistics.median(rates[name]), f"{min(rates[name]):.0f} to "
        spread += f"{max(rates[name]):.0f}"
        print(f"| {name} | {ours:.0f} | {spread} | {most:.0f} | {ours / most:.0%} |")
    ratio = statistics.median(rates[MIXED]) / peft
    print(f"\nPEFT's mixed batch, {MIXED}: {peft:.1f}. lorafleet is {ratio:.1f} times that.")
    print("GFLOP/s:", ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in gemms.items()))
    print(f"Read bandwidth: {bandwidth / 1e9:.1f} GB/s")
    print(f"Largest distance from PEFT's log-probabilities: {error:.2g}")
    if not error <= TOLERANCE[options.dtype]:
        sys.exit("The answers are not PEFT's, so these figures mean nothing.")


if __name__ == "__main__":
    main()
