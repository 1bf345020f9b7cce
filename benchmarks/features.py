"""What each adapter feature, and a 4-bit base, costs the CPU path. All are ratios from one run."""

import itertools
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import workload
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from lorafleet_adapters import artifact
from lorafleet_adapters.storage.store import digest_of
from lorafleet_adapters.validation.validate import validate
from lorafleet_kernels.choose import use_integer_products
from lorafleet_kernels.weights import FourBit
from lorafleet_server.description import describe
from lorafleet_server.engine.core import Engine, load
from lorafleet_server.engine.request import Request, SamplingParams
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

PLAIN, ROUNDS, STEPS, LAYER_ROUNDS = "Plain LoRA", 21, 5, 9
FEATURES = {
    PLAIN: {},
    "DoRA": {"use_dora": True},
    "Saved norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm", "norm"]},
    "16 trainable tokens": {"trainable_token_indices": list(range(100, 116))},
    "Saved head and embedding": {"modules_to_save": ["lm_head", "embed_tokens"]},
}


def make_artifact(folder, base, options):
    config = LoraConfig(
        r=workload.RANK, lora_alpha=workload.ALPHA, target_modules="all-linear", **options
    )
    model = AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)
    model = get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.02
    model.save_pretrained(folder)
    return to_artifact(folder, base)


def to_artifact(folder, base):
    artifact.write(validate(folder, base)[0], folder / "artifact")
    return folder / "artifact"


def step_seconds(engine, ids, adapters):
    """The median decode step of a request for each adapter."""
    numbers = [next(ids) for _ in adapters]
    for number, name in zip(numbers, adapters, strict=True):
        engine.submit(
            Request(id=number, prompt=[9], sampling=SamplingParams(max_tokens=999), adapter=name)
        )
    while len(engine.step()) < len(adapters):
        time.sleep(0.01)
    times = [seconds_of(engine.step) for _ in range(STEPS)]
    for number in numbers:
        engine.abort(number)
    return statistics.median(times)


def features(engine, paths):
    ids = itertools.count()
    digests = {name: digest_of(path) for name, path in paths.items()}
    others = [digests[name] for name in workload.NAMES[1:]]
    for name in workload.NAMES[1:]:
        engine.add_adapter(digests[name], paths[name], None)
    step_seconds(engine, ids, others)
    loads, sizes, ratios = {}, {}, {name: [] for name in FEATURES}
    for name in FEATURES:
        before, start = engine.adapters.used_bytes, time.perf_counter()
        engine.add_adapter(digests[name], paths[name], None)
        engine.submit(
            Request(
                id=next(ids),
                prompt=[9],
                sampling=SamplingParams(max_tokens=1),
                adapter=digests[name],
            )
        )
        while not engine.step():
            time.sleep(0.001)
        loads[name], sizes[name] = time.perf_counter() - start, engine.adapters.used_bytes - before
    for _ in range(ROUNDS):
        order = random.sample(list(FEATURES), len(FEATURES))
        times = {name: step_seconds(engine, ids, [digests[name], *others]) for name in order}
        for name, seconds in times.items():
            ratios[name].append(seconds / times[PLAIN])
    print("| One of 32 adapters has | Decode step | Time to load | Memory |")
    print("| --- | --- | --- | --- |")
    for name in list(FEATURES)[1:]:
        figures = (
            statistics.median(ratios[name]),
            loads[name] / loads[PLAIN],
            sizes[name] / sizes[PLAIN],
        )
        print("| {} | {:.2f} | {:.1f} | {:.2f} |".format(name, *figures))


def four_bit(kernels, outputs=28672, inputs=4096, group=128):
    """Llama 3 8B's gate and up projections, which no cache holds."""
    words = torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32)
    scales = torch.rand(inputs // group, outputs)
    weight = FourBit(words, scales, torch.full_like(scales, 8).byte(), group, inputs)
    use_integer_products(kernels)
    if not kernels.integer_products:
        sys.exit("There are no integer products to time. Build the kernels again: make install")
    forms = (torch.randn(outputs, inputs), weight, replace(weight, int8_inputs=True))
    layers = large, small, _ = [kernels.keep(kernels.pack(form)) for form in forms]
    print(f"\n4-bit weights take {small.weight.nbytes / large.weight.nbytes:.2f} of the room.\n")
    print("| Tokens | 4-bit's time, over bf16's | In integers |\n| --- | --- | --- |")
    for tokens in (1, 4, 32, 256):
        x = torch.randn(tokens, inputs)
        rounds = [
            [seconds_of(kernels.linear, x, layer) for layer in layers] for _ in range(LAYER_ROUNDS)
        ]
        exact, integer = (statistics.median(one[i] / one[0] for one in rounds) for i in (1, 2))
        print(f"| {tokens} | {exact:.2f} | {integer:.2f} |")


def seconds_of(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main():
    torch.manual_seed(0)
    model, settings = locate(workload.MODEL), EngineSettings(dtype="bfloat16", device="cpu")
    base = describe(workload.MODEL, model, Tokenizer(model.folder, None))
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: make_artifact(Path(folder, name), base, FEATURES[name]) for name in FEATURES}
        ranks = dict.fromkeys(workload.NAMES[1:], workload.RANK)
        workload.write_adapters(Path(folder), AutoConfig.from_pretrained(workload.MODEL), ranks)
        paths |= {name: to_artifact(Path(folder, name), base) for name in ranks}
        engine = Engine(load(model, settings), settings)
        print(f"\n{engine.model.kernels.name}. Each figure is over that of plain LoRA:\n")
        features(engine, paths)
    four_bit(engine.model.kernels)


if __name__ == "__main__":
    main()
