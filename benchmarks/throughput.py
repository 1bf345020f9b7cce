"""lorafleet's CPU path over HTTP, beside its peers and the machine's limit, in one run."""

import argparse
import contextlib
import functools
import itertools
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import engines
import limit
import load
import modern_bases
import random_base
import results
import turns
import workload
from results import BASE_ONLY, BASELINE, EXACT, INT8, LIMITS, SPECULATION, Results
from workload import CONCURRENCY, NAMES


class Scenario(NamedTuple):
    title: str
    models: list[str]
    at_once: int


SCENARIOS = {
    "base": Scenario(BASE_ONLY, ["base"], CONCURRENCY),
    "distinct": Scenario("32 distinct adapters", NAMES, CONCURRENCY),
    "stream": Scenario("One stream, with an adapter", NAMES[:1], 1),
    "one": Scenario("One adapter", NAMES[:1], CONCURRENCY),
}
FOUR_BIT = "four_bit"  # the workload that has a model of its own
STREAM_REQUESTS = 4  # in a round
VLLM, PEFT, LLAMA_F16 = "vLLM", "PEFT", "llama.cpp F16"
TOLERANCE = {"float32": 0.005, "bfloat16": 0.18, "float16": 0.05}  # on a log-probability
MEDIAN_TOLERANCE = 0.1
KV_BYTES = 320 << 20  # ample for a batch. By default each server would fill gigabytes with prefixes


class Run:
    """Measures the workloads, and reports and saves each round as it ends."""

    def __init__(self, options):
        self.options, self.seeds, self.parts = options, itertools.count(1), []

    def small_model(self, scenarios):
        options, config = self.options, workload.config()
        folder, found = workload.cached_adapters(options.cache), Results(workload.MODEL)
        machine = limit.Machine()
        with contextlib.ExitStack() as stack:
            peft, running = stack.enter_context(engines.peft(folder)), {}
            for label, server in self._small_servers(folder).items():
                running[label] = self._start(found, label, stack.enter_context(server), peft)
            self.parts.append(found)
            for with_lora, group in itertools.groupby(scenarios, lambda s: s.models != ["base"]):
                with contextlib.ExitStack() as inner:
                    # vLLM is fastest on the base with LoRA off, so it is started once for each.
                    if options.vllm:
                        server = engines.vllm(folder, options.vllm, NAMES if with_lora else ())
                        vllm = inner.enter_context(server)
                        running[VLLM] = self._start(found, VLLM, vllm, peft) if with_lora else vllm
                    for title, models, at_once in group:
                        servers = running | (
                            {PEFT: peft} if models == NAMES and options.peft else {}
                        )
                        requests = options.requests if at_once > 1 else STREAM_REQUESTS
                        for rates in self._rounds(found, title, servers, models, requests, at_once):
                            found.speeds.append(speed := machine.measure())
                            rates |= _limits(speed, config, models, at_once, running)
        found.plot(options.plot)

    def four_bit(self):
        """One stream on the 1B shape, where a step is bound by reading the weights."""
        options, names = self.options, NAMES[:1]
        found, folder = Results("The 1B shape in 4 bits"), random_base.adapters(options.cache)
        gptq = random_base.one_billion(options.cache, four_bit=True)
        ours = functools.partial(engines.lorafleet, folder, names=names, model=gptq)
        servers = {EXACT: ours(), INT8: ours("--activation-dtype", "int8")}
        if options.llama_cpp:
            dense = random_base.one_billion(options.cache)
            peer = engines.llama_cpp(folder, options.llama_cpp, "Q4_0", names, dense)
            servers["llama.cpp Q4_0"] = peer
        with contextlib.ExitStack() as stack:
            running = {
                label: self._start(found, label, stack.enter_context(server))
                for label, server in servers.items()
            }
            self.parts.append(found)
            for title, models in (("One stream", ["base"]), ("One stream, with an adapter", names)):
                list(self._rounds(found, title, running, models, requests=1, at_once=1))

    def modern_base(self, base):
        """A base with experts or recurrent layers: a round of each workload beside each peer."""
        options, found, machine = self.options, Results(base.title), limit.Machine()
        flags = ["--dtype", options.dtype, "--model-impl", options.model_impl]
        flags += ["--kv-cache-memory-bytes", base.kv_bytes, "--adapter-memory-bytes", 2 << 30]
        names = [name for kind in base.kinds for name in kind.names]
        peers = [LLAMA_F16] * bool(options.llama_cpp) + [PEFT] * options.peft
        heats = [[peer] for peer in peers] if base.is_large and peers else [peers]
        with engines.lorafleet(base.folder, *flags, names=names, model=base.model) as pod:
            self._start(found, EXACT, pod)
            self.parts.append(found)
            for kind in (None, *base.kinds):
                title, answers = kind.title if kind else BASE_ONLY, {}
                for heat in heats if kind else [[p for p in peers if p != PEFT]]:
                    with contextlib.ExitStack() as stack:
                        servers = {EXACT: pod}
                        for label in heat:
                            servers[label] = stack.enter_context(self._peer(label, base, kind))
                        if kind:
                            self._judge(found, base, kind, servers, answers)
                        # These run one adapter at a time, so a few requests show their rate.
                        serial = [LLAMA_F16, *[PEFT] * kind.on_experts] if kind else []
                        samples = dict.fromkeys(serial, options.sample)
                        models = kind.names if kind else ["base"]
                        batch = workload.calls(models, CONCURRENCY, next(self.seeds))
                        (rates,) = turns.rounds(
                            servers, [batch], CONCURRENCY, options.turn_seconds, samples=samples
                        )
                    found.speeds.append(speed := machine.measure())
                    rates[LIMITS[EXACT]] = modern_bases.limit(speed, base.model, kind, CONCURRENCY)
                    self._record(found, title, rates)

    def _peer(self, label, base, kind):
        llama_cpp = functools.partial(
            engines.llama_cpp, base.folder, self.options.llama_cpp, "F16", model=base.model
        )
        if not kind:
            return llama_cpp(names=[], slots=CONCURRENCY)
        sample = kind.names[: self.options.sample]
        if label == PEFT:
            return engines.peft(base.folder, sample if kind.on_experts else kind.names, base.model)
        if kind.on_experts:
            converter = Path(__file__).absolute().with_name("experts_to_gguf.py")
            return llama_cpp(names=sample, converter=converter)
        return llama_cpp(names=sample, unjoined=base.is_hybrid)

    def _judge(self, found, base, kind, servers, answers):
        """Keeps each server's short answers in `answers`, and compares them once PEFT is up.

        The distance is the answers' median, since a near tie between experts puts a few far off.
        They are short, since a long one repeats itself with a certainty that hides any error.
        """
        sample = kind.names[: min(self.options.sample, 2)]
        calls = workload.calls(sample, 5, 0, output_tokens=2, prompt_tokens=16)
        for label in servers.keys() - answers.keys() - {PEFT}:
            _, replies = load.send(servers[label], calls, len(sample), logprobs=True)
            answers[label] = servers[label].answers(replies, base.model)
        for label, given in answers.items() if PEFT in servers else ():
            pairs = [(call, *one) for call, one in zip(calls, given, strict=True) if one[0]]
            is_greedy = label == EXACT  # to ignore the end token, llama.cpp never picks it
            distance = statistics.median(servers[PEFT].distance(*p, is_greedy) for p in pairs)
            found.distances[label] = max(distance, found.distances.get(label, 0))
            _report(line := f"{kind.title}: {label} is {distance:.2g} from PEFT")
            if label == EXACT and not distance <= MEDIAN_TOLERANCE:
                sys.exit(f"{line}. Its answers are wrong, so its speed would mean nothing.")

    def _small_servers(self, folder):
        options, sizes = self.options, ("--kv-cache-memory-bytes", KV_BYTES)
        serve = functools.partial(engines.lorafleet, folder, "--dtype", options.dtype, *sizes)
        ours = functools.partial(serve, "--model-impl", options.model_impl)
        servers = {EXACT: ours()}
        if options.quantization:
            servers[INT8] = ours("--quantization", options.quantization)
        if options.speculative_config:
            servers[SPECULATION] = ours("--speculative-config", options.speculative_config)
        if options.baseline:
            servers[BASELINE] = serve(program=options.baseline)
        for weights in options.llama_cpp_formats if options.llama_cpp else ():
            servers[f"llama.cpp {weights}"] = engines.llama_cpp(folder, options.llama_cpp, weights)
        return servers

    def _start(self, found, label, engine, peft=None):
        """Notes how a server started and, given `peft`, how far its answers are from those."""
        line = f"{label} is up"
        if engine.start_seconds:
            found.start_seconds[label] = engine.start_seconds
            line += f" after {engine.start_seconds:.1f} s"
        if label in (EXACT, INT8, SPECULATION, BASELINE):
            found.kernels[label] = engine.stats()["kernels"]
            line += f", on {found.kernels[label]}"
        if peft:
            found.distances[label] = distance = _distance(engine, peft)
            line += f", and {distance:.2g} from PEFT"
            if label in (EXACT, SPECULATION) and not distance <= TOLERANCE[self.options.dtype]:
                sys.exit(f"{line}. Its answers are wrong, so its speed would mean nothing.")
        _report(line)
        return engine

    def _rounds(self, found, title, servers, models, requests, at_once):
        """Yields each round's rates, to which the caller may add before they are saved."""
        options = self.options
        batches = [
            workload.calls(models, requests, next(self.seeds)) for _ in range(options.rounds)
        ]
        # A peer takes most of a batch's time, and little of a stream's.
        peers = [label for label in servers if label not in found.kernels and at_once > 1]
        once = [PEFT, *(f"llama.cpp {weights}" for weights in options.llama_cpp_formats[1:])]
        most_rounds = {label: 1 if label in once else options.peer_rounds for label in peers}
        for rates in turns.rounds(servers, batches, at_once, options.turn_seconds, most_rounds):
            yield rates
            self._record(found, title, rates)

    def _record(self, found, title, rates):
        found.rounds.setdefault(title, []).append(rates)
        results.save(self.parts, self.options.plot)
        _report(f"{title}: " + ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))


def _distance(engine, peft):
    """Compares every fourth answer of a mixed batch."""
    calls = workload.calls(NAMES, CONCURRENCY, seed=0, output_tokens=16)
    _, replies = load.send(engine, calls, CONCURRENCY, logprobs=True)
    sampled = zip(calls[::4], engine.answers(replies[::4]), strict=True)
    return max(peft.distance(call, *answer) for call, answer in sampled if answer[0])


def _limits(speed, config, models, at_once, running):
    shape = (config, len(set(models) - {"base"}), at_once, workload.PROMPT_TOKENS)
    return {
        name: limit.tokens_per_second(speed, *shape, integers=label == INT8)
        for label, name in LIMITS.items()
        if label in running
    }


def _report(line):
    print(f"  {line}", file=sys.stderr)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [*SCENARIOS, FOUR_BIT, *modern_bases.BASES]
    add("--dtype", default="bfloat16", choices=TOLERANCE)
    add("--model-impl", default="auto", help="as for `lorafleet serve`")
    add("--workloads", nargs="+", choices=names, default=list(SCENARIOS))
    add("--requests", type=int, default=2 * CONCURRENCY, help="in a round, 32 at a time")
    add("--rounds", type=int, default=3, help="of each workload; the table has their median")
    add("--peer-rounds", type=int, default=2, help="how many of a batch's rounds the peers are in")
    add("--sample", type=int, default=2, help="requests for a peer that runs them one by one")
    add("--turn-seconds", type=float, default=turns.SECONDS, help="of the quickest server")
    add("--plot", type=Path, default=Path("build/throughput.png"), help="beside a .md and a .json")
    workload.add_cache_option(parser)
    add = parser.add_argument_group("more servers").add_argument
    add("--quantization", choices=["int8"], help="lorafleet with this flag")
    add("--speculative-config", nargs="?", const='{"method": "ngram"}', help="the same; JSON")
    add("--baseline", metavar="PROGRAM", help="another version's `lorafleet`")
    add("--vllm", metavar="PROGRAM_OR_URL", help="a CPU build's `vllm` command, or its server")
    add("--llama-cpp", type=Path, metavar="CHECKOUT", help="with llama-server and llama-quantize")
    add("--llama-cpp-formats", nargs="+", choices=["Q8_0", "Q4_0", "F16"], default=["Q8_0"])
    add("--peft", action=argparse.BooleanOptionalAction, default=True, help="on distinct adapters")
    options = parser.parse_args()
    if not all(n > 0 for n in (options.rounds, options.peer_rounds, options.turn_seconds)):
        parser.error("--rounds, --peer-rounds and --turn-seconds must be above 0")
    if not 1 <= options.sample <= CONCURRENCY:
        parser.error(f"--sample must be from 1 to {CONCURRENCY}")
    if options.requests < CONCURRENCY:
        parser.error(f"--requests must be at least {CONCURRENCY}, to fill a batch")
    if options.llama_cpp and not (server := options.llama_cpp / engines.LLAMA_SERVER).exists():
        parser.error(f"--llama-cpp: {server} has not been built")
    return options


def main():
    run = Run(options := parse_options())
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    engines.stop_on_sigterm()
    if scenarios := [SCENARIOS[name] for name in options.workloads if name in SCENARIOS]:
        run.small_model(scenarios)
        print(f"\n{run.parts[-1].markdown()}\nThe plot is {options.plot}\n", flush=True)
    if FOUR_BIT in options.workloads:
        run.four_bit()
        print(f"\n{run.parts[-1].markdown()}")
    for name in (name for name in options.workloads if name in modern_bases.BASES):
        run.modern_base(modern_bases.BASES[name](options.cache))
        print(f"\n{run.parts[-1].markdown()}", flush=True)


if __name__ == "__main__":
    main()
