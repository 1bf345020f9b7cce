"""For gpu.py: the stages that measure one engine with an 8B shape and 32 adapters of rank 16."""

import functools
import gzip
import itertools
import json
import random
import statistics
import time
from collections import Counter

import gpu_checks
import torch
from gpu_rig import LLAMA_8B, TINY, Rig, prompts
from torch.profiler import ProfilerActivity

from lorafleet_server.engine.settings import EngineSettings

TOP_P = {"temperature": 0.8, "top_p": 0.9}
_seeds = itertools.count()  # new prompts each time, so that the prefix cache gives nothing


def measured(stage):
    """Gives a stage the shared engine, and fails it if that compiles or is on a slow path."""

    def run(place):
        rig = _rig(place)
        with gpu_checks.compilations() as compiled:
            figures = stage(place, rig)
        gpu_checks.took_the_tuned_path(rig, compiled)
        return figures

    return run


@functools.cache
def _rig(place):
    shape, adapters = (TINY, 2) if place.tiny else (LLAMA_8B, 32)
    rig = Rig(shape, [16] * adapters, place.device, gpu_checks.usual_dtype(place), place.scratch)
    rig.start(max_model_len=8192, max_num_seqs=8 if place.tiny else 128)
    rig.generate(_prompts(rig, [1] * adapters), rig.names, 1)  # which loads them
    return rig


def _prompts(rig, lengths):
    return prompts(next(_seeds), lengths, rig.config.vocab_size)


def _median_run(place, rig, adapters, prompt, answer, **rule):
    runs = [
        rig.generate(_prompts(rig, [prompt] * len(adapters)), adapters, answer, **rule)
        for _ in range(1 if place.tiny else 3)
    ]
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def _copy_bandwidth(device):
    """Bytes read and written per second by a large copy."""
    source = torch.ones(1 << (27 if device.type == "cuda" else 20), device=device)
    target, times = torch.empty_like(source), []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - start) / 20)
    return 2 * source.nbytes / min(times)


@measured
def throughput(place, rig):
    """32 requests at once, of 128 tokens in and 128 out."""
    prompt, answer = (2, 2) if place.tiny else (128, 128)
    batch, config, itemsize = len(rig.names), rig.config, rig.dtype.itemsize
    base = _median_run(place, rig, [None] * batch, prompt, answer)
    adapted = _median_run(place, rig, rig.names, prompt, answer)
    top_p = _median_run(place, rig, rig.names, prompt, answer, **TOP_P)
    token_bytes = 2 * sum(plan.kv_heads * plan.head_dim for plan in config.attentions) * itemsize
    read = rig.engine.model.nbytes - config.vocab_size * config.hidden_size * itemsize
    read += batch * (prompt + answer // 2) * token_bytes
    runs = {"base": base, "adapters": adapted, "adapters, top-p": top_p}
    bandwidth = _copy_bandwidth(place.device)
    return {
        "tokens_per_second": {name: batch * answer / run.seconds for name, run in runs.items()},
        "step_ms": {name: 1e3 * statistics.median(run.steps) for name, run in runs.items()},
        "read_gb": {"base": read / 1e9, "adapters": rig.engine.adapters.used_bytes / 1e9},
        "copy_gb_per_second": bandwidth / 1e9,
        "adapters_over_base": base.seconds / adapted.seconds,
        "decode_over_bandwidth": read / statistics.median(base.steps) / bandwidth,
    }


@measured
def rows(place, rig):
    """A decode step's milliseconds, by its rows and their contexts. The last has one long row."""
    loads = {f"{n} x {length}": [length] * n for length in (128, 1024) for n in (1, 32, 128)}
    loads |= {"16 x 8000": [8000] * 16, "31 x 128 + 8000": [128] * 31 + [8000]}
    figures = {}
    for name, lengths in ({"1 x 2": [2]} if place.tiny else loads).items():
        figures[name] = {}
        for kind, adapters in (("base", [None]), ("adapters", rig.names)):
            with rig.decoding(_prompts(rig, lengths), adapters):
                steps = [rig.timed_step()[0] for _ in range(1 if place.tiny else 20)]
            figures[name][kind] = 1e3 * statistics.median(steps)
    return figures


def _staggered(place, rig, requests):
    """Requests of mixed lengths and adapters, half with top-p, which come one by one.

    Arrivals are counted in steps, so that a GPU of any speed always has requests to serve.
    """
    generator, unit = random.Random(0), 2 if place.tiny else 128
    adapters, asked, first = [None, *rig.names], {}, {}
    started, tokens = time.perf_counter(), 0
    while len(asked) < requests or rig.engine.scheduler.sequences:
        is_empty = not rig.engine.scheduler.sequences
        if len(asked) < requests and (generator.random() < 0.3 or is_empty):
            prompt = min(32 * unit, 1 + int(2 * unit * generator.lognormvariate(0, 1)))
            answer = generator.randint(1 + unit // 8, 3 * unit // 2)
            adapter, rule = generator.choice(adapters), TOP_P if len(asked) % 2 else {}
            [request] = rig.submit(_prompts(rig, [prompt]), [adapter], answer, **rule)
            asked[request] = time.perf_counter()
        for output in rig.timed_step()[1]:
            tokens += 1
            first.setdefault(output.request_id, time.perf_counter() - asked[output.request_id])
    return {
        "tokens_per_second": tokens / (time.perf_counter() - started),
        "first_token_ms": {
            "median": 1e3 * statistics.median(first.values()),
            "most": 1e3 * max(first.values()),
        },
    }


def _trace(place, name, run, host=False):
    """The device's events while `run` runs. With the `host`'s, it keeps a trace for Perfetto."""
    on_gpu, path = place.device.type == "cuda", place.scratch / "trace.json"
    activities = [ProfilerActivity.CUDA] * on_gpu + [ProfilerActivity.CPU] * (host or not on_gpu)
    with torch.profiler.profile(activities=activities) as profiler:
        run()
    profiler.export_chrome_trace(str(path))
    if host:
        (place.out / f"profile-{name}.json.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if on_gpu else ("cpu_op",)
    events = [
        one for one in json.loads(path.read_bytes())["traceEvents"] if one.get("cat") in kinds
    ]
    assert events, "the profiler saw nothing run on the device"
    return events


def idle_share(events):
    """Of the time from the first event to the end of the last. Those of two streams may overlap."""
    spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in events)
    idle, reached = 0, spans[0][0]
    for start, end in spans:
        idle, reached = idle + max(0, start - reached), max(reached, end)
    return idle / (reached - spans[0][0])


@measured
def arrivals(place, rig):
    """The rates are taken with no profiler. Its cost counts against the idle share."""
    figures = _staggered(place, rig, 2 if place.tiny else 300)
    events = _trace(place, "arrivals", lambda: _staggered(place, rig, 1 if place.tiny else 80))
    return figures | {"idle_share": idle_share(events)}


@measured
def profile(place, rig):
    """The microseconds of a step's dearest kernels: base only, with adapters, and with a prompt."""
    length, steps, figures = *((2, 1) if place.tiny else (256, 8)), {}

    def run(prompt):
        for _ in range(steps):
            if prompt:
                rig.submit(_prompts(rig, [prompt]), rig.names[:1], 1, **TOP_P)
            rig.timed_step()

    loads = {"base": ([None], 0), "adapters": (rig.names, 0), "mixed": (rig.names, length)}
    for name, (adapters, prompt) in loads.items():
        with rig.decoding(_prompts(rig, [length] * len(rig.names)), adapters):
            events = _trace(place, name, functools.partial(run, prompt), host=True)
        spent = Counter()
        for event in events:
            spent[event["name"][:48]] += event["dur"] / steps
        figures[name] = {"idle_share": idle_share(events), **dict(spent.most_common(12))}
    return figures


@measured
def memory(place, rig):
    """The dearest steps: every row sampled with top-p and scored, beside scored prompts."""
    count, length = (2, 2) if place.tiny else (120, 8000)
    lengths, rule = [2] * count + [length] * 2, TOP_P | {"logprobs": 20, "prompt_logprobs": 1}
    adapters = itertools.islice(itertools.cycle(rig.names), len(lengths))
    rig.generate(_prompts(rig, lengths), adapters, 1 if place.tiny else 80, **rule)
    stats, block_bytes = rig.engine.stats(), rig.engine.model_runner.layout.block_bytes
    figures = {
        "cache_gib": stats.kv_blocks * block_bytes / 2**30,
        "adapters_gib": stats.adapter_bytes_used / 2**30,
    }
    if place.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        figures["used_share"], allowed = 1 - free / total, EngineSettings.gpu_memory_utilization
        assert figures["used_share"] <= allowed, f"it is over its share of {allowed}: {figures}"
    return figures


def beside_peft(place):
    """Short answers, since PEFT is slow. Then this engine's answers are compared with PEFT's."""
    prompt, answer = (2, 2) if place.tiny else (128, 32)
    rig = _rig(place)
    _rig.cache_clear()  # the comparison stops the engine
    lengths = [prompt] * len(rig.names)
    ours = _median_run(place, rig, rig.names, prompt, answer).seconds
    adapters, asked = [None, *rig.names[1:]], _prompts(rig, lengths)
    answers = rig.generate(asked, adapters, min(answer, 8), logprobs=0).tokens
    gpu_checks.took_the_tuned_path(rig, [])
    rig.stop()
    rig.peft_seconds(_prompts(rig, lengths), 2)
    peft = rig.peft_seconds(_prompts(rig, lengths), answer)
    some = slice(None, None, max(1, len(lengths) // 3))
    gpu_checks.answered_as_peft(rig, adapters[some], asked[some], answers[some])
    tokens = answer * len(lengths)
    return {
        "tokens_per_second": {"ours": tokens / ours, "PEFT": tokens / peft},
        "ours_over_peft": peft / ours,
    }
