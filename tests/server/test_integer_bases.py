"""`--quantization int8` and `--activation-dtype`, with adapters on top."""

import shutil

import pytest
import torch

from lorafleet_kernels.cpu.backend import has_bfloat16_dots
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.weights import Int8
from lorafleet_server.models import load
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from support import models
from support.engines import Driver, prompt
from support.quantisers import FILE, SHAPES, by_hand
from support.ranks import Ranks, stop_followers

# On a log-probability. Rounding to int8 errs about four times as much as rounding to bfloat16.
EXACT, ROUNDED = models.TOLERANCE["float32"], 4 * models.TOLERANCE["bfloat16"]
GPTQ = {"quant_method": "gptq", "group_size": 32}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return models.make_base(folder, family="qwen2", tie_word_embeddings=True, **SHAPES)


@pytest.fixture(scope="module")
def driver(base):
    return Driver(base, quantization="int8")


@pytest.fixture(scope="module")
def reference(base):
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    kernels.integer_products = True
    return Driver(base, load.load_decoder(locate(str(base)), kernels))


@pytest.fixture(scope="module")
def dequantised(base, driver, tmp_path_factory):
    folder = shutil.copytree(base, tmp_path_factory.mktemp("dequantised") / "base")
    tensors = models.load_file(base / FILE)
    for key, saved in tensors.items():
        if saved.dim() == 2:
            name = key.removeprefix("model.").removesuffix(".weight")
            tensors[key] = driver.engine.model.modules.by_name[name].base.rows(slice(0, len(saved)))
            assert 0 < (tensors[key] - saved).norm() < 0.01 * saved.norm()
    models.save_file(tensors, folder / FILE, {"format": "pt"})
    return folder


def test_every_matrix_is_int8_and_the_blocks_run_in_one_call(driver, dequantised):
    model = driver.engine.model
    layers = [model.modules.by_name[name].weight for name in model.modules.numbered]
    assert all(isinstance(layer.weight, Int8) for layer in layers)
    assert model.modules.by_name["embed_tokens"].weight is model.modules.by_name["lm_head"].weight
    assert model.fused
    assert driver.ask(prompt(0, 30)).distance(models.oracle(dequantised)) < ROUNDED


@pytest.mark.parametrize("feature", ["biases", "dora-on-both", "saved-linears", "grown"])
def test_adapters_keep_their_full_precision(
    driver, reference, dequantised, tmp_path, monkeypatch, feature
):
    lora = models.FEATURES[feature]
    adapter = models.make_adapter(dequantised, tmp_path / feature, **lora)
    oracle = models.oracle(dequantised, adapter, lora.get("vocab_size"))
    assert driver.ask(prompt(1, 30), driver.add(adapter)).distance(oracle) < ROUNDED
    # All that is lost is the rounding of the base and of its inputs.
    monkeypatch.setattr(Int8, "product", lambda weight, x: x @ weight.dense().T)
    assert reference.ask(prompt(1, 30), reference.add(adapter)).distance(oracle) < EXACT


def test_of_a_saved_embedding_only_the_rows_that_changed_take_room(base, driver, tmp_path):
    original = models.load_file(base / FILE)["model.embed_tokens.weight"].clone()
    original[7] += 0.01
    saved = models.make_adapter(base, tmp_path / "saved", modules_to_save=["embed_tokens"])
    key = "base_model.model.model.embed_tokens.weight"
    adapter = models.edited(saved, tmp_path / "one-row", tensors=lambda t: t | {key: original})
    digest = driver.digests[driver.add(adapter)]
    layout = driver.engine.adapters._measure(digest, adapter.with_suffix(".artifact"))
    assert layout.modules["embed_tokens"].replaced_rows.tolist() == [7]


@pytest.mark.parametrize("way", ["transformers", "ranks"])
def test_int8_stays_near_peft_on_transformers_class_and_on_several_ranks(base, tmp_path, way):
    adapter = models.make_adapter(base, tmp_path / "dora", use_dora=True)
    if way == "ranks":
        driver = Ranks(base, 2, quantization="int8")
    else:
        driver = Driver(base, quantization="int8", model_impl="transformers")
        assert driver.engine.model.implementation == "transformers"
        modules = driver.engine.model.modules.by_name
        assert isinstance(modules["layers.0.mlp.down_proj"].weight.weight, Int8)
        assert isinstance(modules["lm_head"].weight.weight, torch.Tensor)
    answer = driver.ask(prompt(2, 30), driver.add(adapter))
    stop_followers()
    assert EXACT < answer.distance(models.oracle(base, adapter)) < ROUNDED
    assert answer.distance(models.oracle(base)) > 4 * ROUNDED


@pytest.mark.parametrize("settings", [GPTQ, GPTQ | {"desc_act": True, "group_size": 16}])
def test_a_4_bit_base_takes_int8_inputs_and_an_int8_head(base, tmp_path, settings):
    packed, dense = by_hand(base, tmp_path, settings)
    adapter = models.make_adapter(dense, tmp_path / "dora", use_dora=True)
    driver = Driver(packed, activation_dtype="int8")
    modules = driver.engine.model.modules.by_name
    assert modules["layers.0.mlp.down_proj"].weight.weight.int8_inputs
    assert isinstance(modules["lm_head"].weight.weight, Int8)
    answer = driver.ask(prompt(3, 30), driver.add(adapter))
    assert answer.distance(models.oracle(dense, adapter)) < ROUNDED


@pytest.mark.skipif(not has_bfloat16_dots(), reason="needs a CPU with AVX512-BF16")
@pytest.mark.parametrize("way", ["vllm", "transformers"])
def test_bfloat16_inputs_stay_within_what_bfloat16_allows(base, tmp_path, way):
    adapter = models.make_adapter(base, tmp_path / "dora", use_dora=True)
    driver = Driver(base, dtype="bfloat16", activation_dtype="bfloat16", model_impl=way)
    assert "bfloat16 dots" in driver.engine.stats().kernels
    answer = driver.ask(prompt(4, 30), driver.add(adapter))
    assert answer.distance(models.oracle(base, adapter)) < models.TOLERANCE["bfloat16"]


def test_a_flag_that_does_not_fit_the_base_or_the_device_is_refused(base, tmp_path, monkeypatch):
    with pytest.raises(ModelError, match=r"this one is gptq.*--activation-dtype int8 instead"):
        Driver(by_hand(base, tmp_path, GPTQ)[0], quantization="int8")
    with pytest.raises(ModelError, match=r"stored in 4 bits.*--quantization int8 alone"):
        Driver(base, activation_dtype="int8")
    with pytest.raises(ModelError, match="for weights in bfloat16, and these are in float32"):
        Driver(base, activation_dtype="bfloat16")
    for unknown in ({"quantization": "fp8"}, {"activation_dtype": "fp8"}):
        with pytest.raises(ModelError, match="is 'fp8'"):
            Driver(base, **unknown)
    monkeypatch.setattr(load, "choose_device", lambda _: torch.device("cuda"))
    with pytest.raises(ModelError, match="--quantization int8 runs only on a CPU"):
        Driver(base, quantization="int8")
