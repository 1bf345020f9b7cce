"""FP8, 8-bit integers, MXFP4, NVFP4 and NF4, against what their makers' libraries dequantise."""

import json
import shutil
import tracemalloc

import pytest
import torch

from lorafleet_adapters import artifact
from lorafleet_adapters.validation.validate import validate
from lorafleet_kernels.coded.weight import Coded
from lorafleet_server.merging.merge import merge
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.loading.locate import fingerprint_of, locate
from lorafleet_server.models.loading.quantised import read_format
from lorafleet_server.models.loading.weights import LinearWeights, join
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import models, quantisers
from support.engines import Driver, description, driver_on, prompt
from support.models import TOLERANCE
from support.quantisers import FILE, from_makers_file, with_transformers_fp8
from support.quantisers import with_compressed_tensors as compressed
from support.ranks import Ranks, stop_followers

FP8, INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8}
BY_CHANNEL, BY_TENSOR = {"strategy": "channel"}, {"strategy": "tensor"}
BY_BLOCK = {"strategy": "block", "block_structure": [24, 64]}  # the last of which are partial
MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = {"type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
ASYMMETRIC = {"group_size": 16, "symmetric": False}
MAKERS = sorted(path.stem for path in quantisers.MAKERS_FILES.glob("*.safetensors"))
FORMATS = {
    "fp8-block": (with_transformers_fp8, (16, 32)),
    "fp8-block-of-exponents": (with_transformers_fp8, (32, 16), "ue8m0"),
    "fp8-tensor": (with_transformers_fp8, None),
    "compressed-fp8-tensor": (compressed, FP8 | BY_TENSOR, FP8 | BY_TENSOR),
    "compressed-fp8-channel": (compressed, FP8 | BY_CHANNEL),
    "compressed-fp8-block": (compressed, FP8 | BY_BLOCK),
    "compressed-mxfp8": (compressed, FP8 | MX),
    "compressed-mxfp4": (compressed, MX),
    "compressed-nvfp4": (compressed, NVFP4, NVFP4 | {"num_bits": 4, "dynamic": "local"}),
    "compressed-int8": (compressed, INT8 | BY_CHANNEL),
    "compressed-int8-asymmetric": (compressed, INT8 | ASYMMETRIC),
    "compressed-w8a8": (compressed, INT8 | ASYMMETRIC, INT8 | BY_TENSOR),
    "compressed-mixed": (compressed, NVFP4, None, FP8 | BY_CHANNEL),
} | {name: (from_makers_file, name) for name in MAKERS}
EXPERTS = {"num_experts_per_tok": 2, "hidden_size": 64, "head_dim": 8, "num_hidden_layers": 1}
EXPERTS |= {"num_local_experts": 4, "intermediate_size": 32}
NF4, STATE = "bitsandbytes-nf4-double", "weight.quant_state.bitsandbytes__nf4"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.make_base(tmp_path_factory.mktemp("base"), **quantisers.MAKERS_SHAPES)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return models.make_adapter(base, tmp_path_factory.mktemp("adapter") / "dora", use_dora=True)


def quantised(name, base, folder):
    quantise, *arguments = FORMATS[name]
    return quantise(base, folder, *arguments)


def read(folder):
    """Each linear's `Weight`, from a checkpoint of which nothing is left over."""
    files = locate(str(folder))
    checkpoint = Checkpoint(folder, files.config)
    weights = {name: checkpoint.linear(name).weight for name in files.spec.linears}
    for name in files.spec.other_weights:
        checkpoint.plain(name)
    checkpoint.finish()
    return weights


def edit_tensors(folder, changes):
    tensors = {key: value.clone() for key, value in models.load_file(folder / FILE).items()}
    tensors |= {key: change(tensors.get(key)) for key, change in changes.items()}
    models.save_file({k: v for k, v in tensors.items() if v is not None}, folder / FILE)


def worst_distance(driver, dense, adapter):
    adapted, plain = driver.submit(prompt(0, 20), driver.add(adapter)), driver.submit(prompt(1, 3))
    driver.finish()
    return max(
        adapted.distance(models.oracle(dense, adapter)), plain.distance(models.oracle(dense))
    )


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_cut_and_joined_as_its_library_dequantises_it(name, base, tmp_path):
    packed, dense = quantised(name, base, tmp_path)
    weights, theirs = read(packed), models.load_file(dense / FILE)
    del weights["lm_head"]
    for module, weight in weights.items():
        assert isinstance(weight.values, Coded)
        # NVFP4's two scales may be multiplied in another order.
        torch.testing.assert_close(
            weight.dense(), theirs[f"model.{module}.weight"], rtol=3e-7, atol=0
        )
    weight = weights["layers.0.mlp.down_proj"]
    halves = [LinearWeights(weight.outputs(slice(first, None, 2))) for first in (0, 1)]
    assert torch.equal(join(halves).weight.dense()[16:], weight.dense()[1::2])
    if "activation-order" in name:
        with pytest.raises(ModelError, match="activation order"):
            weight.inputs(slice(48, 96), "down")
    else:
        assert torch.equal(weight.inputs(slice(48, 96), "down").dense(), weight.dense()[:, 48:])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("bitsandbytes-nf4-double", "native"),
        ("compressed-mixed", "native"),
        ("auto-gptq-8-activation-order", "native"),
        ("nvidia-modelopt-nvfp4", "reference"),
    ],
)
def test_a_base_answers_as_its_dequantised_model_under_dora(name, backend, base, adapter, tmp_path):
    packed, dense = quantised(name, base, tmp_path)
    driver = driver_on(f"{backend}-float32", packed)
    assert worst_distance(driver, dense, adapter) < TOLERANCE["float32"]
    assert isinstance(driver.engine.model.modules.by_name[DOWN[6:]].weight.weight, Coded)


@pytest.mark.slow
def test_two_ranks_share_an_nf4_base_within_its_blocks(base, adapter, tmp_path):
    packed, dense = quantised(NF4, base, tmp_path)
    try:
        assert worst_distance(Ranks(packed, 2), dense, adapter) < TOLERANCE["float32"]
    finally:
        stop_followers()


@pytest.mark.slow
@pytest.mark.parametrize("name", [NF4, "mxfp4-experts"])
def test_a_merge_is_the_dequantised_model_with_its_adapter(name, base, tmp_path):
    if name == NF4:
        packed, dense = quantised(name, base, tmp_path)
    else:
        plain = models.make_base(tmp_path / "base", family="gpt_oss", **EXPERTS)
        packed, dense = quantisers.as_gpt_oss(plain, tmp_path)
    adapter, path = models.make_adapter(dense, tmp_path / "a"), tmp_path / "artifact"
    artifact.write(validate(adapter, description(packed))[0], path)
    (output := tmp_path / "merged").mkdir()
    merge(locate(str(packed)), Tokenizer(packed, None), path, "float32", output)
    ours, theirs = (
        model(input_ids=torch.tensor([prompt(0, 20)])).logits
        for model in (models.oracle(output), models.oracle(dense, adapter))
    )
    assert (ours - theirs).abs().max() < TOLERANCE["float32"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantise"),
    [
        ("gpt_oss", quantisers.as_gpt_oss),
        ("mixtral", lambda *at: compressed(*at, NVFP4)),
        ("mixtral", lambda *at: with_transformers_fp8(*at, (16, 16))),
    ],
)
def test_quantised_experts_answer_as_their_dequantised_model(family, quantise, tmp_path):
    plain = models.make_base(tmp_path / "base", family=family, **EXPERTS)
    packed, dense = quantise(plain, tmp_path)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = models.make_adapter(
        dense, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=experts
    )
    assert worst_distance(Driver(packed), dense, adapter) < TOLERANCE["float32"]


def test_stacked_fp8_experts_are_read_with_each_one_s_own_scales(tmp_path):
    plain = models.make_base(tmp_path / "base", family="granitemoe", **EXPERTS)
    codes, scales = torch.randn(4, 64, 32).to(torch.float8_e4m3fn), torch.rand(4, 2, 2)
    stack = "model.layers.0.block_sparse_moe"
    changes = {
        f"{stack}.output_linear.weight": lambda _: None,
        f"{stack}.experts.down_proj": lambda _: codes,
        f"{stack}.experts.down_proj_scale_inv": lambda _: scales,
    }
    edit_tensors(plain, changes)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 16]}
    models.set_config(plain, quantization_config=settings)
    experts = Checkpoint(plain, locate(str(plain)).config).experts(f"{stack[6:]}.experts.down_proj")
    expected = codes.float() * scales.repeat_interleave(32, 1).repeat_interleave(16, 2)
    assert torch.equal(torch.stack([weight.dense() for weight in experts]), expected)


def test_stacked_4_bit_experts_are_the_same_as_one_by_one(tmp_path):
    plain = models.make_base(tmp_path / "base", family="mixtral", **EXPERTS)
    packed, _ = compressed(plain, tmp_path, {"group_size": 16})

    def down_proj():
        checkpoint = Checkpoint(packed, locate(str(packed)).config)
        return [weight.dense() for weight in checkpoint.experts("layers.0.mlp.experts.down_proj")]

    expected, tensors = down_proj(), models.load_file(packed / FILE)
    changes = {key: lambda _: None for key in tensors if ".w2." in key}
    for part in ("packed", "scale"):
        stack = torch.stack([tensors[key] for key in sorted(changes) if key.endswith(f"t_{part}")])
        changes[f"model.layers.0.mlp.experts.down_proj_{part}"] = lambda _, stack=stack: stack
    edit_tensors(packed, changes)
    torch.testing.assert_close(down_proj(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "fp8"),
        ({"quantization_config": {"quantization": {"quant_algo": "NVFP4"}}}, "modelopt"),
        (
            {"quantization_config": {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}},
            "modelopt",
        ),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
    ],
)
def test_settings_are_found_in_each_form_that_quantisers_write(saved, expected, tmp_path):
    assert read_format(saved, tmp_path) == expected


def test_the_fingerprint_holds_one_expert_at_a_time(tmp_path):
    models.save_file({str(n): torch.zeros(2, 256, 256) for n in range(16)}, tmp_path / FILE)
    tracemalloc.start()
    try:
        fingerprint_of(tmp_path, {})
        assert tracemalloc.get_traced_memory()[1] < 4 * 256 * 256 * 4
    finally:
        tracemalloc.stop()


def test_modelopt_s_own_file_of_settings_is_found(base, tmp_path):
    packed, _ = quantised("nvidia-modelopt-fp8", base, tmp_path)
    models.set_config(packed, quantization_config=None)
    stated = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (packed / "hf_quant_config.json").write_text(json.dumps(stated))
    of_cache = [f"model.layers.0.self_attn.k_proj.k_{part}" for part in ("scale", "bias")]
    edit_tensors(packed, dict.fromkeys(of_cache, lambda _: torch.tensor(0.5)))
    assert isinstance(read(packed)[DOWN[6:]].values, Coded)


@pytest.mark.parametrize("part", ["weight", "weight_scale_inv"])
def test_the_fingerprint_reads_8_bit_floats(part, base, tmp_path):
    packed, _ = quantised("fp8-block-of-exponents", base, tmp_path)
    other = shutil.copytree(packed, tmp_path / "other")
    edit_tensors(other, {f"{DOWN}.{part}": lambda t: (t.view(torch.uint8) ^ 2).view(t.dtype)})
    assert locate(str(packed)).fingerprint != locate(str(other)).fingerprint


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("fp8-block", "weight_scale_inv", lambda _: None, "dtype torch.float8_e4m3fn"),
        ("fp8-block", "weight_scale_inv", lambda t: t[:, :2].clone(), "no blocks that fit"),
        ("fp8-block", "weight", lambda t: t.to(torch.float8_e5m2), "dtype torch.float8_e5m2"),
        ("fp8-block", "weight", lambda t: torch.full_like(t, torch.nan), "has a NaN"),
        ("fp8-block", "weight_scale_inv", lambda t: t * torch.nan, "has a NaN"),
        (NF4, "weight.nested_absmax", lambda t: t * torch.nan, "has a NaN"),
        ("nvidia-modelopt-nvfp4", "weight_scale_2", lambda _: None, "no tensor .*weight_scale_2"),
        ("nvidia-modelopt-nvfp4", "weight_scale", lambda t: t[:, :4].clone(), "of one size"),
        ("nvidia-modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(96), "does not use"),
        (NF4, STATE, lambda t: t[:9].clone(), "is damaged"),
        (NF4, "weight.nested_absmax", lambda _: None, "dtype torch.uint8"),
    ],
)
def test_a_layer_that_is_not_as_its_format_says_is_refused(
    name, part, change, message, base, tmp_path
):
    packed, _ = quantised(name, base, tmp_path)
    edit_tensors(packed, {f"{DOWN}.{part}": change})
    with pytest.raises(ModelError, match=message):
        read(packed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quantised with hqq.* bitsandbytes"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_4bit"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3, and only 4 or 8"),
        ({"group_size": 64, "bits": 4}, "a method that its config does not name"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo is NVFP4_AWQ"),
    ],
)
def test_a_kind_that_cannot_be_read_is_refused_by_name(settings, message, base, tmp_path):
    models.set_config(copy := shutil.copytree(base, tmp_path / "b"), quantization_config=settings)
    with pytest.raises(ModelError, match=message):
        locate(str(copy))


def test_integer_products_are_refused_for_other_weights_than_4_bit_integers(base, tmp_path):
    with pytest.raises(ModelError, match="4-bit integers"):
        Driver(quantised("fp8-block", base, tmp_path)[0], activation_dtype="int8")
