"""What a pod says of a base, or a request, that it cannot serve."""

import shutil

import pytest
import torch

from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from support import models
from support.engines import Driver


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "olmoe", "architectures": None}, "olmoe"),
        ({"model_type": "llava", "text_config": {"model_type": "olmo"}}, "olmo"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "chatglm", "rmsnorm": False}, "rmsnorm"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3"),
        ({"quantization_config": {"quant_method": "gptq", "format": "marlin"}}, "marlin"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "novel"),
        ({"num_attention_heads": 0}, "damaged"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "heads"),
        ({"num_hidden_layers": 3}, "no tensor layers.2"),
        ({"num_hidden_layers": 1}, "does not use: layers.1"),
        ({"intermediate_size": 160}, r"shape \[150, 72\]"),
    ],
)
def test_a_base_that_would_run_wrongly_is_refused_by_name(copy, change, message):
    models.set_config(copy, **change)
    with pytest.raises(ModelError, match=message):
        Driver(copy)


def test_a_config_that_states_no_dtype_has_that_of_its_weights(copy):
    models.oracle(copy).bfloat16().save_pretrained(copy)
    models.set_config(copy, dtype=None)
    files = locate(str(copy))
    assert files.spec.checkpoint_dtype == "bfloat16" and files.spec == files.config.spec()


def test_a_config_that_our_own_decoder_lacks_goes_to_the_class_in_transformers(copy):
    models.set_config(copy, hidden_act="gelu")
    with pytest.raises(ModelError, match="gelu"):
        Driver(copy, model_impl="vllm")
    assert Driver(copy).ask(range(30)).distance(models.oracle(copy)) < models.TOLERANCE["float32"]


def test_an_adapter_given_as_the_base_is_told_what_to_do(adapters):
    with pytest.raises(ModelError, match="--lora-modules"):
        locate(str(adapters["plain"]))


def test_the_fingerprint_follows_the_weights_and_not_the_path_or_the_shards(base, tmp_path):
    sharded = models.make_base(tmp_path / "sharded", shard_size="100KB")
    retrained = models.make_base(tmp_path / "retrained", seed=1)
    ours, same, other = (locate(str(path)).fingerprint for path in (base, sharded, retrained))
    assert ours == same != other


def test_weights_that_need_all_of_float32_keep_it(copy):
    model = models.oracle(copy)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.01
    model.save_pretrained(copy)
    assert Driver(copy).ask(range(30)).distance(model) < models.TOLERANCE["float32"]


def test_a_default_context_that_cannot_fit_is_cut_loudly_and_a_chosen_one_is_refused(base, caplog):
    driver = Driver(base, kv_cache_memory_bytes=384 * 64)
    assert "CONTEXT CUT" in caplog.text
    assert len(driver.ask(range(60), max_tokens=4).tokens) == 4
    with pytest.raises(ModelError, match="--kv-cache-memory-bytes"):
        Driver(base, kv_cache_memory_bytes=384 * 64, max_model_len=65)


@pytest.mark.parametrize(
    ("prompt", "sampling"),
    [
        ([], {}),
        ([-1], {}),
        ([models.VOCAB], {}),
        (["sql"], {}),
        ([1] * 4096, {}),
        ([1], {"max_tokens": 4096}),
        ([1], {"temperature": float("nan")}),
        ([1], {"top_p": 0}),
        ([1], {"logprobs": 260}),
    ],
)
def test_a_bad_argument_fails_in_its_caller_and_never_reaches_the_loop(base, prompt, sampling):
    driver = Driver(base)
    with pytest.raises(InvalidRequest):
        driver.submit(prompt, **sampling)
    assert len(driver.ask([1]).tokens) == 6
