"""Writes the files beside it with quantisers that are too large to install for every test run.

Each has one layer of a tiny Llama as the library saved it, its `quantization_config`, and the
weights that the library itself computes with. With bitsandbytes, nvidia-modelopt and auto-gptq
installed, run from the root: PYTHONPATH=tests .venv/bin/python tests/server/makers_files/write.py
"""

import importlib.metadata
import importlib.util
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support import models
from support.quantisers import FILE, MAKERS_FILES, MAKERS_SHAPES


def linears(model):
    return {name: one for name, one in model.named_modules() if name.endswith("_proj")}


def saved(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return models.load_file(folder / FILE), settings


def with_bitsandbytes(base, folder, kind, dtype, **more):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=dtype, **more
    )
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, dtype=dtype)
    model.save_pretrained(folder)
    model.train()  # as an adapter's training sees it
    dense = {n: one(torch.eye(one.in_features, dtype=dtype)).T for n, one in linears(model).items()}
    return *saved(folder), dense


def with_modelopt(base, folder, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = models.oracle(base)
    mtq.quantize(model, getattr(mtq, preset), lambda m: m(torch.arange(64)[None]))
    shapes = {name: one.weight.shape for name, one in linears(model).items()}
    export_hf_checkpoint(model, export_dir=folder)
    (tensors, settings), dense = saved(folder), {}
    for name, shape in shapes.items():
        codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            dense[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=tensors[f"{name}.weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            dense[name] = from_quantized_weight(codes, scale.view(-1, 1), "fp8", torch.float32)
    return tensors, settings, dense


def with_autogptq(base, folder, desc_act):
    """Its layer packs and unpacks. The package around that needs an older transformers."""
    package = Path(importlib.util.find_spec("auto_gptq").origin).parent
    source = importlib.util.spec_from_file_location(
        "qlinear", package / "nn_modules/qlinear/qlinear_cuda.py"
    )
    source.loader.exec_module(qlinear := importlib.util.module_from_spec(source))
    tensors, dense, size = {}, {}, 16
    for name, linear in linears(models.oracle(base)).items():
        outputs, inputs = linear.weight.shape
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        groups = linear.weight.data[:, order].view(outputs, -1, size)
        low, high = groups.amin(-1).clamp(max=-0.01), groups.amax(-1).clamp(min=0.01)
        scales = (high - low) / 254
        layer = qlinear.QuantLinear(8, size, inputs, outputs, False, weight_dtype=torch.float32)
        layer.pack(linear, scales, (-low / scales).ceil(), (order.argsort() // size).int())
        tensors |= {f"{name}.{key}": value for key, value in layer.state_dict().items()}
        dense[name] = layer(torch.eye(inputs)).T
    return tensors, {"quant_method": "gptq", "bits": 8, "desc_act": desc_act}, dense


DOUBLE = {"bnb_4bit_use_double_quant": True}
FILES = {
    "bitsandbytes-nf4-double": lambda *at: with_bitsandbytes(*at, "nf4", torch.bfloat16, **DOUBLE),
    "bitsandbytes-nf4-float32": lambda *at: with_bitsandbytes(*at, "nf4", torch.float32),
    "bitsandbytes-fp4-float16": lambda *at: with_bitsandbytes(
        *at, "fp4", torch.float16, bnb_4bit_quant_storage=torch.float16
    ),
    "nvidia-modelopt-fp8": lambda *at: with_modelopt(*at, "FP8_DEFAULT_CFG"),
    "nvidia-modelopt-fp8-channel": lambda *at: with_modelopt(*at, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "nvidia-modelopt-nvfp4": lambda *at: with_modelopt(*at, "NVFP4_DEFAULT_CFG"),
    "auto-gptq-8": lambda *at: with_autogptq(*at, desc_act=False),
    "auto-gptq-8-activation-order": lambda *at: with_autogptq(*at, desc_act=True),
}


def main():
    for name, write in FILES.items():
        with tempfile.TemporaryDirectory() as scratch:
            base = models.make_base(Path(scratch, "base"), **MAKERS_SHAPES)
            tensors, settings, dense = write(base, Path(scratch, "quantised"))
            tensors = {key: value for key, value in tensors.items() if "_proj." in key}
            tensors |= {f"dense.{module}.weight": value for module, value in dense.items()}
            library = next(n for n in ("bitsandbytes", "nvidia-modelopt", "auto-gptq") if n in name)
            notes = {
                "settings": json.dumps(settings),
                "library": f"{library} {importlib.metadata.version(library)}",
            }
            tensors = {key: value.detach().contiguous().clone() for key, value in tensors.items()}
            models.save_file(tensors, MAKERS_FILES / f"{name}.safetensors", notes)


if __name__ == "__main__":
    main()
