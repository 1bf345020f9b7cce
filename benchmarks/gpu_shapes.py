"""For gpu_dry.py: bases with the widths of published ones and no values, and adapters for them."""

import functools

import numpy as np
import torch
import transformers

from lorafleet_adapters import artifact
from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.weights import FourBit
from lorafleet_server.models.loading.coded import CodedWeight
from lorafleet_server.models.loading.four_bit import FourBitWeight
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights

GROUP_SIZE = 128
_ADAPTED_EXPERTS = 4  # so that an adapter's file is small


def _one_full_in(period, other, layers):
    """At least one layer of each kind, and a full one last."""
    layers = max(2, layers)
    kinds = [other if (n + 1) % period else "full_attention" for n in range(layers - 1)]
    return {"num_hidden_layers": layers, "layer_types": [*kinds, "full_attention"]}


def llama(layers, **changes):
    """Llama 3's 8B."""
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    return transformers.LlamaConfig(max_position_embeddings=131072, **sizes | changes)


def qwen3_5(layers, **changes):
    """The config's defaults, with recurrent layers and 256 experts, but a quarter of those."""
    sizes = _one_full_in(4, "linear_attention", layers) | {"num_experts": 64}
    return transformers.Qwen3_5MoeTextConfig(**sizes | changes)


def gemma4(layers, **changes):
    """The config's defaults, with experts too, and shared KV if there are layers enough."""
    sizes = _one_full_in(6, "sliding_attention", layers)
    sizes |= {"num_kv_shared_layers": max(0, layers - 6) // 2}
    sizes |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True}
    sizes |= {"num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704}
    return transformers.Gemma4TextConfig(**sizes | changes)


def gpt_oss(layers, **changes):
    """The 20B, which has 24 layers."""
    sizes = _one_full_in(2, "sliding_attention", min(layers, 24)) | {"num_local_experts": 32}
    return transformers.GptOssConfig(**sizes | changes)


class EmptyWeights:
    """Stands in for a checkpoint. `stored` makes each quantised matrix from its two sizes."""

    def __init__(self, shapes, dtype, stored=None):
        self._shapes, self._dtype, self._stored = shapes, dtype, stored or self._dense

    def plain(self, module):
        return torch.empty(self._shapes[module], dtype=self._dtype, device="cuda")

    def linear(self, module):
        make = self._stored if module.endswith("_proj") else self._dense
        return LinearWeights(make(*self._shapes[module]))

    def experts(self, name):
        count, *sizes = self._shapes[name]
        return (self._stored(*sizes) for _ in range(count))

    def finish(self):
        pass

    def _dense(self, outputs, inputs):
        return DenseWeight(torch.empty(outputs, inputs, dtype=self._dtype, device="cuda"))


def four_bit(outputs, inputs):
    words, scales, zeros = (
        torch.empty(inputs // size, outputs, dtype=dtype, device="cuda")
        for size, dtype in ((8, torch.int32), (GROUP_SIZE, None), (GROUP_SIZE, torch.uint8))
    )
    return FourBitWeight(FourBit(words, scales, zeros, GROUP_SIZE, inputs))


def fp8(outputs, inputs):
    return _coded(Coding.FP8, outputs, inputs, GROUP_SIZE, torch.float32)


def mxfp4(outputs, inputs):
    return _coded(Coding.MXFP4, outputs, inputs, 32, torch.uint8)


def _coded(coding, outputs, inputs, group_size, scales_dtype):
    codes = torch.empty(outputs, inputs // coding.per_byte, dtype=torch.uint8, device="cuda")
    scales = torch.empty(outputs, inputs // group_size, dtype=scales_dtype, device="cuda")
    return CodedWeight(Coded(coding, codes, scales, group_size, inputs))


def write_adapters(config, folder):
    """One of plain LoRA, and some with weights of their own. All have few modules."""
    shapes, (vocabulary, hidden) = config.shapes(), config.shapes()["lm_head"]
    ones = functools.partial(np.ones, dtype=np.float16)

    def first(*endings):
        found = (next((name for name in shapes if name.endswith(end)), None) for end in endings)
        return [name for name in found if name]

    def lora(module, rank):
        *stacked, outputs, inputs = shapes[module]
        a, b, ids = artifact.PAIRS[artifact.WHOLE]
        some = [_ADAPTED_EXPERTS] if stacked else []
        parts = {a: ones((*some, rank, inputs)), b: ones((*some, outputs, rank))}
        return parts | ({ids: np.arange(*some)} if stacked else {})

    q, k = first("q_proj", "k_proj")
    routers = ("mlp.gate", "mlp.router", "router.proj")
    adapted = first("q_proj", "in_proj_qkv", "experts.gate_up_proj", "experts.down_proj", *routers)
    rows = {artifact.ROW_IDS: np.array([3, vocabulary]), artifact.ROWS: ones((2, hidden))}
    embedding = {artifact.LOW_RANK_A: ones((4, vocabulary)), artifact.LOW_RANK_B: ones((hidden, 4))}
    kinds = {
        "lora": {module: lora(module, 16) for module in adapted},
        "dora": {q: lora(q, 70) | {artifact.MAGNITUDE: ones(shapes[q][0])}},
        "norms": {name: {artifact.REPLACE: ones(shape)} for name, shape in config.norms().items()},
        "new tokens": {"embed_tokens": rows, "lm_head": rows},
        "embedding": {"embed_tokens": embedding},
        "saved linear": {k: {artifact.REPLACE: ones(shapes[k])}},
    }
    for name, parts in kinds.items():
        scales = {module: 2 for module in parts if artifact.LOW_RANK_A in parts[module]}
        size = vocabulary + 1 if name == "new tokens" else None
        artifact.write(artifact.Contents(parts, scales, size), folder / name)
        yield name, (folder / name, size)
