"""Validation for a pool with vLLM: any architecture, and a refusal of what vLLM leaves out."""

import dataclasses
import shutil

import pytest
import torch
from transformers import AutoConfig

from lorafleet_adapters import artifact
from lorafleet_adapters.base import VllmLimits
from lorafleet_adapters.modules import kind
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.validation.validate import validate
from lorafleet_server.models.spec import ModelError
from lorafleet_server.sidecar import peft_folder
from lorafleet_server.sidecar.architecture import describe_any
from support import models

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def for_vllm(base):
    described = describe_any(str(base), "base")
    kinds = sorted({kind(module) for module in described.linears})
    return dataclasses.replace(described, vllm=VllmLimits(16, kinds))


def without_saved_weights(tensors):
    return {key: value for key, value in tensors.items() if "lora_" in key}


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_fc", "lm_head"]),  # whose weights are transposed
        ("bloom", "all-linear"),  # whose names are like ChatGLM's, though its heads interleave
        ("phi3", "all-linear"),  # fused in transformers and in vLLM
    ],
)
def test_the_folder_for_vllm_computes_what_the_adapter_does(tmp_path, family, targets):
    base = models.make_base(tmp_path / "base", family=family, max_position_embeddings=64)
    patterns = {"rank_pattern": {r"1\..*": 7}, "use_rslora": True}
    saved = models.make_adapter(base, tmp_path / "saved", target_modules=targets, **patterns)
    bare = models.edited(saved, tmp_path / "bare", tensors=without_saved_weights)
    described = for_vllm(base)
    contents, summary = validate(bare, described)
    artifact.write(contents, tmp_path / "artifact")
    pairs = peft_folder.pairs_in(tmp_path / "artifact", described)
    peft_folder.write(tmp_path / "written", pairs, described.paths)
    prompt = torch.arange(40, 60)[None]
    ours, theirs = (
        models.oracle(base, folder)(input_ids=prompt).logits.log_softmax(-1)
        for folder in (tmp_path / "written", saved)
    )
    assert (ours - theirs).abs().max() < models.TOLERANCE["float32"] and not summary.warnings


@pytest.mark.parametrize(
    ("feature", "words"),
    [
        ("dora", "DoRA"),
        ("lora-bias", "a bias on lora_B"),
        ("saved-norms", "a whole saved weight"),
        ("head", "save_embedding_layers=False"),
        ("embedding", "LoRA on the embedding"),
        ("tokens", "trainable tokens"),
        ("grown", "a whole saved weight"),
    ],
)
def test_a_feature_that_vllm_lacks_is_refused_with_a_remedy(base, tmp_path, feature, words):
    adapter = models.make_adapter(base, tmp_path / "a", **models.FEATURES[feature])
    with pytest.raises(Refusal, match=f"{words}.*own engine") as refused:
        validate(adapter, for_vllm(base))
    assert refused.value.reason == Reason.UNSUPPORTED_FEATURE


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"chat_template.jinja": "{{ messages[0].content }}"}, "a chat template"),
        ({"generation_config.json": '{"eos_token_id": 7}'}, "stop tokens"),
        ({"added_tokens.json": '{"<new>": 258}'}, "added tokens"),
    ],
)
def test_text_of_its_own_is_refused_since_vllm_ignores_it(base, adapters, tmp_path, files, words):
    with pytest.raises(Refusal, match=f"has {words} of its own"):
        validate(models.edited(adapters["plain"], tmp_path / "a", files=files), for_vllm(base))


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({"target_modules": ["wte"]}, "LoRA on the embedding"),
        ({"trainable_token_indices": [5]}, "embed_tokens has trainable tokens"),
    ],
)
def test_an_embedding_is_known_under_another_name(tmp_path, lora, words):
    base = models.make_base(tmp_path / "base", family="gpt2", max_position_embeddings=64)
    with pytest.raises(Refusal, match=words):
        validate(models.make_adapter(base, tmp_path / "a", **lora), for_vllm(base))


def test_a_copy_of_the_bases_tokenizer_is_no_reason_to_refuse(base, adapters, tmp_path):
    adapter = models.save_tokenizer(models.edited(adapters["plain"], tmp_path / "a"))
    assert validate(adapter, for_vllm(base))[0].text == artifact.Text()


def test_a_multimodal_base_is_described_by_its_text_part_under_its_own_paths(tmp_path):
    text = models.make_config("gemma3_text").to_dict()
    config = AutoConfig.for_model("gemma3", text_config=text)
    config.architectures = ["Gemma3ForConditionalGeneration"]
    config.save_pretrained(tmp_path)  # and no weights
    described = describe_any(str(models.save_tokenizer(tmp_path)), "base")
    assert described.paths["layers.1.mlp.up_proj"] == "model.language_model.layers.1.mlp.up_proj"
    assert len(described.linears) == 2 * 7 + 1 and described.tied_head


def test_the_fingerprint_follows_the_weights_and_not_the_path(base, tmp_path):
    moved, other = shutil.copytree(base, tmp_path / "a"), models.make_base(tmp_path / "b", seed=1)
    ours, same, retrained = (describe_any(str(f), "base").fingerprint for f in (base, moved, other))
    assert ours == same != retrained


def test_a_base_that_needs_remote_code_is_refused_by_name(base, tmp_path):
    models.set_config(shutil.copytree(base, tmp_path / "a"), model_type="home-made")
    with pytest.raises(ModelError, match=r"without remote code.*home-made"):
        describe_any(str(tmp_path / "a"), "base")
