"""Each format of 4-bit integers against its dequantised model, with adapters on top."""

import json
from unittest import mock

import pytest
import torch

from lorafleet_server.models import load
from lorafleet_server.models.spec import ModelError
from support import models
from support.engines import BACKENDS, Driver, driver_on, prompt
from support.models import TOLERANCE
from support.quantisers import FILE, SHAPES, by_hand, with_compressed_tensors

pytestmark = pytest.mark.slow

AWQ = {"quant_method": "awq", "group_size": 32, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "group_size": 32}
FORMATS = {
    "awq": (by_hand, AWQ),
    "awq-but-for-one-layer": (by_hand, AWQ, "k_proj"),
    "gptq": (by_hand, GPTQ),
    "gptq-one-group-and-the-head": (by_hand, GPTQ | {"group_size": -1}, None),
    "gptq-activation-order": (by_hand, GPTQ | {"desc_act": True, "group_size": 64}),
    "gptq-v2": (by_hand, GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 16}),
    "compressed": (with_compressed_tensors, {"strategy": "group", "group_size": 32}),
    "compressed-asymmetric": (with_compressed_tensors, {"group_size": 16, "symmetric": False}),
    "compressed-by-channel": (with_compressed_tensors, {"strategy": "channel"}),
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return models.make_base(tmp_path_factory.mktemp("qwen"), family="qwen2", **SHAPES)


def worst_distance(driver, dense, folder):
    lora = {"use_dora": True, "modules_to_save": ["1.self_attn.v_proj"], "bias": "all"}
    adapter = models.make_adapter(dense, folder / "adapter", **lora)
    adapted, plain = driver.submit(prompt(0, 30), driver.add(adapter)), driver.submit(prompt(1, 9))
    driver.finish()
    return max(
        adapted.distance(models.oracle(dense, adapter)), plain.distance(models.oracle(dense))
    )


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_dequantised_model_with_an_adapter_on_top(name, qwen, tmp_path):
    quantise, *arguments = FORMATS[name]
    packed, dense = quantise(qwen, tmp_path, *arguments)
    assert worst_distance(Driver(packed), dense, tmp_path) < TOLERANCE["float32"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_awq_base_takes_an_adapter_and_stays_4_bit_on_every_backend(backend, tmp_path):
    fused = models.make_base(tmp_path / "phi3", family="phi3", **SHAPES)
    packed, dense = by_hand(fused, tmp_path, AWQ)
    driver = driver_on(backend, packed)
    assert worst_distance(driver, dense, tmp_path) < TOLERANCE[backend.split("-")[1]]
    modules = driver.engine.model.modules
    for layer in (modules.by_name[name].weight for name in modules.numbered if name != "lm_head"):
        inputs, tile = layer.in_features, 128 if backend.startswith("triton") else 1
        padding = -inputs % tile
        assert layer.weight.nbytes * 8 / layer.out_features == inputs * (4 + 40 / 32) + padding * 4


def test_four_bit_products_are_checked_at_start_up_only_for_such_a_base(qwen, tmp_path):
    with mock.patch.object(load, "choose_kernels", wraps=load.choose_kernels) as choose:
        Driver(qwen), Driver(by_hand(qwen, tmp_path, AWQ)[0])
    assert [call.args[-1] for call in choose.call_args_list] == [False, True]


def test_settings_in_a_file_of_their_own_are_found(qwen, tmp_path):
    packed, dense = by_hand(qwen, tmp_path, GPTQ)
    models.set_config(packed, quantization_config=None)
    (packed / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    (packed / FILE).rename(packed / "gptq_model-4bit-32g.safetensors")
    assert Driver(packed).ask(prompt(0, 9)).distance(models.oracle(dense)) < TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("g_idx", torch.arange(96).int() % 5, "of one size"),
        ("qweight", torch.zeros(18, 96).int(), r"shape \[18, 96\]"),
        ("qweight", torch.zeros(12, 96), "dtype"),
        ("bias", torch.ones(96), "has a bias"),
    ],
)
def test_a_layer_that_is_not_as_its_format_says_is_refused(qwen, tmp_path, part, tensor, message):
    packed, _ = by_hand(qwen, tmp_path, GPTQ)
    odd = {f"model.layers.1.self_attn.o_proj.{part}": tensor}
    models.save_file(
        {k: v.clone() for k, v in models.load_file(packed / FILE).items()} | odd, packed / FILE
    )
    with pytest.raises(ModelError, match=message):
        Driver(packed)
