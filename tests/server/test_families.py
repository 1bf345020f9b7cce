"""Each family, checkpoint layout and rotary scaling, against transformers."""

import dataclasses
import json
import shutil

import pytest
import sentencepiece
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.models.families import table as families
from lorafleet_server.models.load import load_decoder
from lorafleet_server.models.loading.locate import locate, locate_shapes
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.request import Chat
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import chatglm, models, modern_models
from support.engines import Driver, driver_on, prompt
from support.models import TOLERANCE

pytestmark = pytest.mark.slow

EXACT = TOLERANCE["float32"]
TRAINED = {"original_max_position_embeddings": 32}
LONG_ROPE = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 5.0, 9.0]}
SCALINGS = {
    "yarn": ("qwen2", {"rope_type": "yarn", "factor": 4.0} | TRAINED),
    "yarn-tuned": ("llama", {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4} | TRAINED),
    "proportional": ("llama", {"rope_type": "proportional", "partial_rotary_factor": 0.5}),
    "longrope": ("phi3", {"rope_type": "longrope"} | LONG_ROPE | TRAINED),
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "embed_dim": 16, "num_heads": 2}
_QWEN_TOWER |= {"intermediate_size": 16, "out_hidden_size": 72, "deepstack_visual_indexes": []}
MULTIMODAL = {
    "gemma3": ("gemma3_text", _TOWER),
    "idefics3": ("llama", _TOWER),
    "llava": ("llama", _TOWER),
    "mistral3": ("mistral", _TOWER),
    "qwen2_vl": ("qwen2_vl_text", _QWEN_TOWER),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TOWER),
}


def test_these_tests_cover_the_whole_table():
    modern = modern_models.BASES.values()  # which test_modern_families.py runs
    assert {*models.FAMILIES, *(row[0] for row in modern)} == set(families.FAMILIES)
    assert {*MULTIMODAL, *(row[2] for row in modern if row[2:])} == set(families.MULTIMODAL)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_layers_in_one_native_call_give_the_same_bits_as_one_operation_at_a_time(family, tmp_path):
    layers = {"num_hidden_layers": 4}
    if kinds := models.FAMILIES[family].get("layer_types"):
        layers["layer_types"] = kinds * 2
    base = models.make_base(tmp_path / "base", family=family, **layers)
    adapter, stacked, single = models.make_adapter(base, tmp_path / "a"), Driver(base), Driver(base)
    calls, fused = [], stacked.engine.model.fused
    spy = lambda *given: calls.append(1) or fused.run(*given)  # noqa: E731
    stacked.engine.model.fused = dataclasses.replace(fused, run=spy)
    single.engine.model.fused = None
    ours, plain = (d.ask(prompt(0, 70), d.add(adapter)) for d in (stacked, single))
    assert len(calls) == len(ours.tokens)
    assert (ours.tokens, ours.logprobs) == (plain.tokens, plain.logprobs)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_each_family_answers_from_a_sharded_checkpoint_with_and_without_an_adapter(
    family, tmp_path
):
    base = models.make_base(tmp_path / "base", family=family, shard_size="100KB")
    adapter, driver = models.make_adapter(base, tmp_path / "a"), Driver(base)
    adapted, plain = driver.ask(prompt(0, 70), driver.add(adapter)), driver.ask(prompt(0, 70))
    assert adapted.distance(models.oracle(base, adapter)) < EXACT
    assert plain.distance(models.oracle(base)) < EXACT


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "glm4"])
def test_the_gpu_path_has_windows_caps_and_every_norm(family, tmp_path):
    base = models.make_base(tmp_path, family=family)
    answer = driver_on("triton-float16", base).ask(prompt(0, 40), max_tokens=2)
    assert answer.distance(models.oracle(base)) < TOLERANCE["float16"]


@pytest.mark.parametrize("saved", ["another head", "both", "the head alone"])
def test_a_tie_is_what_the_checkpoint_makes_of_it_as_in_transformers(saved, tmp_path):
    base = models.make_base(tmp_path / "base")
    models.set_config(base, tie_word_embeddings=True)
    tensors = {k: v.clone() for k, v in models.load_file(base / "model.safetensors").items()}
    if saved != "another head":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if saved == "the head alone":
        del tensors["model.embed_tokens.weight"]
    models.save_file(tensors, base / "model.safetensors", {"format": "pt"})
    adapter = models.make_adapter(base, tmp_path / "a", target_modules=["lm_head"])
    driver, tied = Driver(base), saved != "another head"
    assert driver.description.tied_head == locate_shapes(str(base)).config.tied_head == tied
    answer = driver.ask(prompt(0, 20), driver.add(adapter))
    assert answer.distance(models.oracle(base, adapter)) < EXACT
    sizes = [
        path.stat().st_size for path in (adapter.with_suffix(".artifact"), adapter / models.WEIGHTS)
    ]
    assert sizes[0] < 1.1 * sizes[1]  # a tied weight is stored once


def scaled(folder, family, rotary, **settings):
    settings |= TRAINED if family == "phi3" else {}
    rotary = {"rope_theta": 1e4} | rotary
    return models.make_base(folder, family=family, rope_parameters=rotary, **settings)


@torch.no_grad()
def generated(model, text, count):
    """transformers' own loop, whose cache decides what a scaling that follows the length means."""
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([text])
    reply = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return torch.cat(reply.logits).log_softmax(-1).amax(-1).tolist()


@pytest.mark.parametrize("name", [*SCALINGS, "dynamic"])
def test_every_rotary_scaling_matches_before_across_and_beyond_the_trained_length(name, tmp_path):
    if name == "dynamic":
        rotary = {"rope_type": "dynamic", "factor": 4.0}
        base = scaled(tmp_path, "llama", rotary, max_position_embeddings=32)
    else:
        base = scaled(tmp_path, *SCALINGS[name], max_position_embeddings=128)
    driver = Driver(base, max_model_len=128, max_num_batched_tokens=24)
    for _ in range(2):  # their common prefix is cached then, and must not cross between them
        answers = [driver.submit(prompt(0, length), max_tokens=8) for length in (18, 28, 50, 70)]
        driver.finish()
        for answer in answers:
            expected = generated(models.oracle(base), answer.prompt, 8)
            assert answer.logprobs == pytest.approx(expected, abs=EXACT)


def test_a_config_from_before_transformers_5_reads_as_transformers_reads_it(tmp_path):
    base = models.make_base(tmp_path, family="gemma3_text")
    saved = json.loads((base / "config.json").read_text())
    for field in ("rope_parameters", "layer_types", "_sliding_window_pattern", "dtype"):
        saved.pop(field, None)
    saved |= {"rope_theta": 500.0, "rope_local_base_freq": 30.0, "sliding_window_pattern": 2}
    saved |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "torch_dtype": "bfloat16"}
    (base / "config.json").write_text(json.dumps(saved))
    assert locate(str(base)).spec.checkpoint_dtype == "bfloat16"
    assert Driver(base).ask(prompt(0, 40)).distance(models.oracle(base)) < EXACT


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_part_of_a_multimodal_model_takes_an_adapter_trained_on_the_whole(kind, tmp_path):
    family, tower = MULTIMODAL[kind]
    text = models.make_config(family, head_dim=12, final_logit_softcapping=3.0).to_dict()
    if "qwen" in kind:
        text["rope_parameters"] |= {"mrope_section": [2, 2, 2]}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=dict(tower))
    model, base = AutoModelForImageTextToText.from_config(config), tmp_path / "base"
    models.randomise(model.parameters(), 0.12)
    model.save_pretrained(base)
    models.save_tokenizer(base)
    adapter = models.make_adapter(model, tmp_path / "a", modules_to_save=["lm_head"])
    whole = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    driver = Driver(base)
    answer = driver.ask(prompt(0, 40), driver.add(adapter))
    assert answer.distance(PeftModel.from_pretrained(whole, adapter).eval()) < EXACT


@pytest.mark.parametrize("family", ["gemma", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("activations", ["as on a CPU", "as on a T4"])
def test_gemma_stays_finite_in_float16(family, activations, tmp_path):
    base = models.make_base(tmp_path / "base", family=family)
    model, peaks = models.oracle(base), []
    for layer in model.model.layers:
        for weight in (layer.mlp.up_proj.weight, layer.mlp.down_proj.weight):
            weight.data *= 512
        if family != "gemma":
            layer.post_feedforward_layernorm.weight.data += 2**17
        for module in (layer, layer.mlp):
            module.register_forward_hook(lambda _, __, out: peaks.append(out.abs().max()))
    model.save_pretrained(base)
    lora = {"lora_bias": True, "lora_alpha": 2**14, "target_modules": ["down_proj"]}
    adapter = models.make_adapter(base, tmp_path / "a", **lora)
    if activations == "as on a CPU":
        driver = Driver(base, dtype="float16")
    else:
        kernels = ReferenceKernels(torch.device("cpu"), torch.float16)
        kernels.activation_dtype = torch.float16
        driver = Driver(base, load_decoder(locate(str(base)), kernels))
    assert driver.ask(prompt(0, 20)).distance(model) < TOLERANCE["float16"]
    assert min(peaks) > torch.finfo(torch.float16).max  # or this test would show nothing
    answer = driver.ask(prompt(0, 20), driver.add(adapter))
    assert answer.distance(models.oracle(base, adapter)) < TOLERANCE["float16"]


@pytest.fixture(scope="module")
def glms(tmp_path_factory):
    return chatglm.make_base(tmp_path_factory.mktemp("chatglm"))


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_chatglm3s_own_layout_answers_in_float16_too_with_no_remote_code(glms, dtype, tmp_path):
    plain, fused = chatglm.make_adapter(glms[0], tmp_path)
    driver, oracle = Driver(glms[1], dtype=dtype), models.oracle(glms[0], plain)
    in_use = str(driver.engine.model.kernels.dtype).removeprefix("torch.")
    assert in_use == {"auto": "float16"}.get(dtype, dtype)
    for adapter in (plain, fused):
        assert driver.ask(prompt(0, 40), driver.add(adapter)).distance(oracle) < TOLERANCE[in_use]


def test_chatglm3s_prompts_are_built_as_it_was_trained(glms):
    tokenizer = Tokenizer(glms[1], None)
    pieces = sentencepiece.SentencePieceProcessor(
        model_file=str(glms[1] / "tokenizer.model")
    ).encode
    gmask, sop, system, user, assistant, observation = (
        chatglm.PIECES + n for n in (1, 3, 5, 6, 7, 8)
    )
    messages = [{"role": "system", "content": "people"}, {"role": "user", "content": "<|user|> é"}]
    assert tokenizer.encode_prompt(Chat(messages=messages)) == [
        *(gmask, sop, system, *pieces("\n"), *pieces("people")),
        *(user, *pieces("\n"), *pieces("<|user|> é"), assistant),
    ]
    assert tokenizer.encode("people<|user|>") == [gmask, sop, *pieces("people"), user]
    assert tokenizer.encode("[gMASK]sop", add_special_tokens=False) == [gmask, sop]
    assert tokenizer.stop_tokens == {2, user, observation}
    reply = [*pieces("the wörld\n"), user, 2, chatglm.VOCAB - 1]
    shown = (tokenizer.shown_bytes(token, first=n == 0) for n, token in enumerate(reply))
    assert b"".join(shown).decode() == "the wörld\n"


def test_chatglm2_and_the_first_glm_4_are_not_taken_for_chatglm3(glms, tmp_path):
    other = shutil.copytree(glms[1], tmp_path / "other")
    settings = {"tokenizer_class": "ChatGLMTokenizer", "name_or_path": "THUDM/chatglm2-6b"}
    (other / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InvalidRequest, match="--chat-template"):
        Tokenizer(other, None).encode_prompt(Chat(messages=[{"role": "user", "content": "hi"}]))
    models.set_config(other, padded_vocab_size=151552)
    with pytest.raises(ModelError, match="-hf release"):
        locate(str(other))
