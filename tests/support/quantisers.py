"""Quantised copies of a tiny base. Each function also writes the dequantised one, as the oracle."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import models

SHAPES = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 264}
FILE = "model.safetensors"
MAKERS_FILES = Path(__file__).parents[1] / "server" / "makers_files"
# A row of 32 or of 96 is not a whole number of bitsandbytes' blocks.
MAKERS_SHAPES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1}
MAKERS_SHAPES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def _words(nibbles, order=range(8)):
    """Packs along the last axis. `order` says which of eight values each nibble takes."""
    eights = nibbles.numpy().astype(np.uint32).reshape(len(nibbles), -1, 8)
    words = sum(eights[:, :, value] << np.uint32(4 * place) for place, value in enumerate(order))
    return torch.from_numpy(words.view(np.int32))


def by_hand(base, folder, settings, skip="lm_head"):
    """AWQ's or GPTQ's layout, with random levels, zeros and scales."""
    packed, dense = (shutil.copytree(base, folder / name) for name in ("packed", "dense"))
    tensors, plain = models.load_file(base / FILE), models.load_file(base / FILE)
    for key in [key for key in tensors if key.endswith(("proj.weight", "lm_head.weight"))]:
        if skip and skip in key:
            continue
        module, (outputs, inputs) = key.removesuffix("weight"), tensors.pop(key).shape
        size = inputs if settings["group_size"] == -1 else settings["group_size"]
        groups = torch.arange(inputs) // size
        if settings.get("desc_act"):  # q and k agree, and v has an order of its own
            groups = groups[torch.randperm(inputs, generator=torch.manual_seed("v_" in key))]
        count = int(groups.max()) + 1
        levels, zeros = torch.randint(16, (inputs, outputs)), torch.randint(6, 10, (count, outputs))
        zeros[0, 1::5] = 0  # which GPTQ's first format cannot hold within a nibble
        scales = (torch.rand(count, outputs) * 0.02 + 0.01).half()
        plain[key] = ((levels - zeros[groups]) * scales.float()[groups]).T.contiguous()
        if settings["quant_method"] == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": _words(levels, order), "qzeros": _words(zeros, order)}
        else:
            stored = _words(zeros) - (settings.get("checkpoint_format") != "gptq_v2") * 0x11111111
            parts = {"qweight": _words(levels.T).T, "qzeros": stored, "g_idx": groups.int()}
            parts["bias"] = tensors.get(f"{module}bias", torch.zeros(outputs))
        tensors |= {module + k: v.contiguous() for k, v in (parts | {"scales": scales}).items()}
    models.save_file(tensors, packed / FILE)
    models.save_file(plain, dense / FILE, {"format": "pt"})
    models.set_config(packed, quantization_config={"bits": 4} | settings)
    return packed, dense


def _rewritten(base, folder, settings, tensors, weights):
    """Copies in which `tensors`, and the dequantised `weights`, replace the weights of that key."""
    packed, dense = (shutil.copytree(base, folder / name) for name in ("packed", "dense"))
    plain = models.load_file(base / FILE)
    kept = {key: value for key, value in plain.items() if key not in weights}
    models.save_file(kept | {k: v.contiguous() for k, v in tensors.items()}, packed / FILE)
    weights = {key: value.float().contiguous() for key, value in weights.items()}
    models.save_file(plain | weights, dense / FILE, {"format": "pt"})
    models.set_config(packed, quantization_config=settings)
    return packed, dense


def _projections(base):
    found = models.load_file(base / FILE).items()
    return {key: value for key, value in found if re.search(r"(proj\w*|\.w\d)\.weight$", key)}


def with_compressed_tensors(base, folder, weights, activations=None, of_attention=None):
    """Quantised, packed and described by that library. `of_attention` makes it mixed."""
    model, dense = torch.nn.Module(), {}
    for key, weight in _projections(base).items():  # the file's modules, so experts are linears
        *path, name, _ = key.split(".")
        parent = model
        for part in path:
            parent = parent._modules.setdefault(part, torch.nn.Module())
        parent.add_module(name, linear := torch.nn.Linear(*weight.shape[::-1], bias=False))
        linear.weight.data = weight
    groups = {
        f"group_{number}": {
            "targets": [targets],
            "weights": {"num_bits": 4, "type": "int"} | stated,
            "input_activations": activations,
        }
        for number, (targets, stated) in enumerate(
            [("Linear", weights), ("re:.*self_attn.*proj", of_attention)]
        )
        if stated
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            dense[f"{name}.weight"] = _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    packed, dense = _rewritten(base, folder, None, model.state_dict(), dense)
    compressor.update_config(packed)
    return packed, dense


def _calibrate(module, args):
    """Sets a linear's scales from its extremes, and returns its weight as the library rounds it."""
    weight = module.weight.data
    rows = len(weight) if args.strategy == "tensor" else 1
    height, width = args.block_structure or (rows, args.group_size or weight.shape[1])
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % width, 0, -len(weight) % height)
    )
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    overall = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = overall = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    module.weight_scale.data = scale = scale.reshape(module.weight_scale.shape)
    module.weight_zero_point.data = zero = zero.reshape(scale.shape)
    return fake_quantize(weight, scale, zero, args, global_scale=overall)


def with_transformers_fp8(base, folder, block, scale_fmt="float"):
    """Quantised, and then dequantised, by the operations with which transformers loads a model."""
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantiser, weights = SimpleNamespace(quantization_config=config), _projections(base)
    tensors, back = Fp8Quantize(quantiser).convert(weights), Fp8Dequantize(quantiser)
    dense = {
        key: back._dequantize_one(tensors[key], tensors[f"{key}_scale_inv"], torch.float32)
        for key in weights
    }
    return _rewritten(base, folder, config.to_dict(), tensors, dense)


def as_gpt_oss(base, folder):
    """Random MXFP4 experts, which transformers dequantises. Its quantiser needs a GPU."""
    tensors, dense = {}, {}
    for key, weight in models.load_file(base / FILE).items():
        if key.endswith("_proj") and ".experts." in key:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16)).byte()
            scales = tensors[f"{key}_scales"] = torch.randint(120, 124, shape).byte()
            dense[key] = convert_moe_packed_tensors(blocks, scales)
    return _rewritten(base, folder, {"quant_method": "mxfp4"}, tensors, dense)


def from_makers_file(base, folder, name):
    """For a base of `MAKERS_SHAPES`. See `write.py` beside the files."""
    with safe_open(MAKERS_FILES / f"{name}.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["settings"])
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    dense = {k[len("dense.") :]: tensors.pop(k) for k in list(tensors) if k.startswith("dense.")}
    return _rewritten(base, folder, settings, tensors, dense)
