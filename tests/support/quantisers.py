"""4-bit copies of a tiny base. Each function also writes the dequantised model, as the oracle."""

import shutil

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from support import models

SHAPES = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 264}
FILE = "model.safetensors"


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


def with_compressed_tensors(base, folder, weights):
    """Quantised, packed and described by that library."""
    packed, dense = (shutil.copytree(base, folder / name) for name in ("packed", "dense"))
    model, plain = models.oracle(base), models.oracle(base)
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight = module.weight.data
            groups = weight.unflatten(1, (-1, weights.get("group_size") or weight.shape[1]))
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.data = scale
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero
            plain.get_submodule(name).weight.data = fake_quantize(
                weight, scale, zero, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    models.save_file({k: v.contiguous() for k, v in model.state_dict().items()}, packed / FILE)
    compressor.update_config(packed)
    plain.save_pretrained(dense)
    return packed, dense
