"""A base with experts and a hybrid one, with adapters for them, for `throughput.py`."""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

import torch
import workload
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3_5TextConfig

from lorafleet_server.models.loading.locate import locate

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS_RANK = 8
QWEN3_5 = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "intermediate_size": 3584,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,  # llama.cpp's converters need it, though nothing runs that layer
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


class Adapters(NamedTuple):
    """32 adapters with the same settings. All have a pair on every linear layer of the blocks."""

    title: str
    prefix: str
    rank: int
    on_experts: bool = False

    @property
    def names(self):
        return [f"{self.prefix}{number}" for number in range(workload.ADAPTERS)]


class Base(NamedTuple):
    title: str
    model: str  # its name on the Hub, or its folder
    folder: Path  # of its adapters
    kinds: list[Adapters]
    kv_bytes: int  # ample for a batch
    is_hybrid: bool = False
    is_large: bool = False  # so that a pod, llama.cpp and PEFT do not fit in 14 GB together


DISTINCT = Adapters("32 distinct adapters", "adapter", workload.RANK)
ON_EXPERTS = Adapters("32 with rank 8 on every expert", "experts", EXPERTS_RANK, True)


def granite(cache):
    """Its only linear layers are attention's."""
    kinds = [DISTINCT, ON_EXPERTS]
    folder = workload.cached(cache / "granite", functools.partial(_write_adapters, GRANITE, kinds))
    return Base(GRANITE, GRANITE, folder, kinds, 512 << 20, is_large=True)


def qwen3_5(cache):
    """Qwen3.5-0.8B's text model, with random weights."""
    model = str(workload.cached(cache / "qwen3_5" / "bfloat16", _write_qwen3_5))
    write = functools.partial(_write_adapters, model, [DISTINCT])
    folder = workload.cached(cache / "qwen3_5" / "adapters", write)
    return Base("The Qwen3.5 shape", model, folder, [DISTINCT], 1536 << 20, is_hybrid=True)


BASES = {"granite": granite, "qwen3_5": qwen3_5}


def limit(speed, model, kind, at_once):
    """As `limit.tokens_per_second`. A token meets some of the experts, and a step reads all."""
    config = (skeleton := _skeleton(model)).config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    used = stored = 0
    for shape in _matrices(skeleton).values():
        is_stack, (outputs, inputs) = len(shape) == 3, shape[-2:]
        count = math.prod(shape[:-2])
        is_adapted = kind and (kind.on_experts or not is_stack)
        pair = kind.rank * (outputs + inputs) if is_adapted else 0
        active = count * share if is_stack else 1
        used += active * (outputs * inputs + pair)
        stored += count * outputs * inputs + at_once * active * pair
    head, outputs = config.vocab_size * config.hidden_size, workload.OUTPUT_TOKENS
    prefill = 2 * at_once * (workload.PROMPT_TOKENS * used + head) / speed.flops
    step = max(2 * at_once * (used + head) / speed.flops, 2 * (stored + head) / speed.bandwidth)
    return at_once * outputs / (prefill + (outputs - 1) * step)


@functools.cache
def _skeleton(model):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))


def _matrices(skeleton):
    """The shapes of the blocks' linear layers and stacks of experts, by name."""
    modules = dict(skeleton.model.named_modules(prefix="model"))
    linears = {n: m.weight.shape for n, m in modules.items() if isinstance(m, torch.nn.Linear)}
    return linears | {n: p.shape for n, p in skeleton.named_parameters() if ".experts." in n}


def _random(shape, draws):
    return (torch.randn(shape, generator=draws) * 0.02).bfloat16()


def _write_adapters(model, kinds, folder):
    """Random matrices in PEFT's format."""
    draws, matrices = torch.Generator().manual_seed(0), _matrices(_skeleton(model))
    for kind in kinds:
        shapes, modules, parameters = {}, set(), set()
        for name, (*experts, outputs, inputs) in matrices.items():
            path, _, last = name.rpartition(".")
            if not experts:
                modules.add(last)
            elif kind.on_experts:
                parameters.add(f"experts.{last}")
                name = f"{path}.base_layer" if last == "gate_up_proj" else path
            else:
                continue
            rows = kind.rank * math.prod(experts)
            shapes[f"base_model.model.{name}.lora_A.weight"] = (rows, inputs)
            shapes[f"base_model.model.{name}.lora_B.weight"] = (outputs, rows)
        settings = {"peft_type": "LORA", "r": kind.rank, "lora_alpha": 2 * kind.rank}
        settings |= {"target_modules": sorted(modules), "target_parameters": sorted(parameters)}
        for name in kind.names:
            (folder / name).mkdir(parents=True)
            (folder / name / "adapter_config.json").write_text(json.dumps(settings))
            tensors = {key: _random(shape, draws) for key, shape in shapes.items()}
            save_file(tensors, folder / name / "adapter_model.safetensors")


def _write_qwen3_5(folder):
    """The tokenizer is the small model's, with made-up words to fill the vocabulary."""
    small = locate(workload.MODEL).folder
    config = Qwen3_5TextConfig(**QWEN3_5, eos_token_id=workload.config().eos_token_id)
    config.architectures, config.dtype = ["Qwen3_5ForCausalLM"], torch.bfloat16
    config.save_pretrained(folder)

    draws, tensors = torch.Generator().manual_seed(0), {}
    for name, parameter in _skeleton(str(folder)).named_parameters():
        tensors[name] = _random(parameter.shape, draws)
        if name.endswith("linear_attn.norm.weight"):  # other norms add the 1 themselves
            tensors[name] += 1
        elif name.endswith("conv1d.weight"):
            tensors[name] *= 16
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    tokenizer = json.loads((small / "tokenizer.json").read_text("utf-8"))
    words = tokenizer["model"]["vocab"]
    words |= {f"~{number}~": number for number in range(len(words), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((small / "tokenizer_config.json").read_text("utf-8"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
