"""Other mixes of adapters, prompts and models. Each figure is a ratio from one run."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import engines
import limit
import load
import random_base
import turns
import workload
from workload import CONCURRENCY, MODEL, NAMES, RANK, write_adapters


def ranks(folder, config, options):
    """Prompts of one token, so that the time is that of decode steps."""
    even = write_adapters(folder, config, dict.fromkeys(NAMES, RANK))
    uneven = write_adapters(folder, config, {f"small{n}": 8 for n in range(31)} | {"large": 256})
    with engines.lorafleet(folder, names=even + uneven) as engine:
        rates = [
            [
                load.send(engine, workload.calls(names, CONCURRENCY, seed, 24, 1), CONCURRENCY)[0]
                for names in (even, uneven)
            ]
            for seed in range(7)
        ]
    ratio = statistics.median(a / b for a, b in rates)
    print(f"A step with 31 adapters of rank 8 and one of 256 takes {ratio:.2f} of 32 of rank 16's.")


def zipf(folder, config, options, count=1000):
    """On q and v alone, so that all of them fit in this machine's memory."""
    draw = random.Random(0)
    sizes = {f"zipf{number}": draw.choice((8, 16, 32, 64)) for number in range(count)}
    names = write_adapters(folder, config, sizes, ("q", "v"))
    weights = [1 / place for place in range(1, count + 1)]
    size = sum(path.stat().st_size for path in folder.glob("zipf*/*.safetensors"))
    with (
        engines.lorafleet(folder, "--adapter-memory-bytes", 2 * size, names=names) as whole,
        engines.lorafleet(folder, "--adapter-memory-bytes", size // 10, names=names) as tenth,
    ):
        batches = [
            workload.calls(draw.choices(names, weights, k=CONCURRENCY), CONCURRENCY, seed)
            for seed in range(1 + options.rounds)
        ]
        # The pilot asks for the first batch's adapters, so that round has no cold start.
        measured = turns.rounds({"whole": whole, "tenth": tenth}, batches, CONCURRENCY)
        next(measured)
        before = tenth.stats()["cold_starts"]
        rounds = list(measured)
        held, stats = whole.stats()["adapters_in_memory"], tenth.stats()
    print(
        f"{stats['adapters_in_memory']} adapters in memory give "
        f"{turns.ratio(rounds, 'tenth', 'whole')} of the throughput of {held}, with "
        f"{stats['cold_starts'] - before} cold starts in {len(rounds) * CONCURRENCY} requests."
    )


def long_prompts(folder, config, options):
    _against_the_base(folder, config, MODEL, requests=8, prompt_tokens=2048)


def one_billion(folder, config, options):
    model = random_base.one_billion(options.cache)
    _against_the_base(folder, random_base.shape(), model, CONCURRENCY, workload.PROMPT_TOKENS)


def _against_the_base(folder, config, model, requests, prompt_tokens):
    names = write_adapters(folder, config, dict.fromkeys(NAMES[:requests], RANK))
    machine = limit.Machine()
    print(f"{requests} prompts of {prompt_tokens} at once, in output tokens a second:")
    with engines.lorafleet(folder, names=names, model=model) as engine:
        load.send(engine, workload.calls(names, requests, 0, 2, 16), requests)  # warm-up
        for label, models, adapters in (("The base", ["base"], 0), ("Distinct", names, requests)):
            most = limit.tokens_per_second(
                machine.measure(), config, adapters, requests, prompt_tokens, attention=True
            )
            calls = workload.calls(models, requests, 1, prompt_tokens=prompt_tokens)
            rate = load.send(engine, calls, requests)[0]
            print(f"  {label}: {rate:.1f}, which is {rate / most:.0%} of the limit of {most:.1f}.")


def main():
    parts = {part.__name__: part for part in (ranks, zipf, long_prompts, one_billion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rounds", type=int, default=3, help="of zipf")
    workload.add_cache_option(parser)
    options = parser.parse_args()
    engines.stop_on_sigterm()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), workload.config(), options)


if __name__ == "__main__":
    main()
