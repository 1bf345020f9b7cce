import dataclasses
import gzip
import io
import json
import re

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoTokenizer

from lorafleet_adapters import artifact
from lorafleet_adapters.reading import config, fields, matching
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.storage.store import digest_of
from lorafleet_adapters.validation import lineage
from lorafleet_adapters.validation.validate import validate
from support import models
from support.engines import digest
from support.models import CONFIG, WEIGHTS

INVALID, UNSUPPORTED = Reason.INVALID_ADAPTER, Reason.UNSUPPORTED_FEATURE
MISMATCH = Reason.BASE_MODEL_MISMATCH
Q = "base_model.model.model.layers.0.self_attn.q_proj"
TOKENS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def refusal(folder, described):
    with pytest.raises(Refusal) as caught:
        validate(folder, described)
    return caught.value


def adding(key, tensor):
    return {"tensors": lambda found: found | {key: tensor}}


def with_file(name, text):
    return {"files": {name: text}}


def pieces(count):
    return Tokenizer(WordLevel({str(number): number for number in range(count)}, "0")).to_str()


ESCAPE = "{{ messages }}{{ messages.__class__.__mro__ }}"
BROKEN = {
    "cut-short": ({"files": {WEIGHTS: b"\x40\0\0\0\0\0\0\0{"}}, INVALID, "cut short"),
    "lfs-weights": ({"files": {WEIGHTS: POINTER}}, INVALID, "git lfs pull"),
    "lfs-config": ({"files": {CONFIG: POINTER}}, INVALID, "git lfs pull"),
    "not-json": ({"files": {CONFIG: '{"r": 4,\n}'}}, INVALID, "line 2"),
    "deep-json": ({"files": {CONFIG: "[" * 100_000}}, INVALID, "not valid JSON"),
    "a-list": ({"files": {CONFIG: "[]"}}, INVALID, "JSON object"),
    "two-alphas": ({"files": {CONFIG: '{"lora_alpha": 1, "lora_alpha": 2}'}}, INVALID, "twice"),
    "no-tensors": ({"tensors": lambda _: {}}, INVALID, "ZeRO-3"),
    "empty-tensor": (adding(f"{Q}.lora_A.weight", torch.empty(0)), INVALID, "ZeRO-3"),
    "nan": (adding(f"{Q}.lora_B.weight", torch.full((72, 4), torch.nan)), INVALID, "NaN"),
    "bf16-inf": (adding(f"{Q}.lora_B.weight", torch.ones(72, 4).bfloat16() / 0), INVALID, "NaN"),
    "integers": (adding(f"{Q}.lora_B.weight", torch.ones(72, 4).int()), UNSUPPORTED, "I32"),
    "no-matrix": (adding(f"{Q}.lora_B.weight", torch.ones(72, 4, 1)), INVALID, "no matrix"),
    "stray": (adding(f"{Q}.lora_typo", torch.ones(1)), INVALID, "lora_typo"),
    "stray-bias": (adding(f"{Q}.base_layer.bias", torch.ones(72)), MISMATCH, "bias"),
    "stray-dora": (adding(f"{Q}.lora_magnitude_vector", torch.ones(72)), INVALID, "DoRA"),
    "stray-lora-bias": (adding(f"{Q}.lora_B.bias", torch.ones(72)), INVALID, "does not ask"),
    "stray-copy": (adding(f"{Q}.modules_to_save.weight", torch.ones(72, 72)), INVALID, "not among"),
    "stray-tokens": (adding(TOKENS, torch.ones(2, 72)), INVALID, "lists 0"),
    "second-adapter": (adding(f"{Q}.lora_A.other.weight", torch.ones(4, 72)), INVALID, "second"),
    "lora-on-a-norm": (adding("model.norm.lora_A.weight", torch.ones(4, 72)), INVALID, "no lora_B"),
    "other-linear": (adding(f"{Q}.weight", torch.ones(72, 9)), MISMATCH, "[72, 9]"),
    "other-norm": (adding("model.norm.weight", torch.ones(9)), MISMATCH, "[9]"),
    "scalar-head": (adding("lm_head.weight", torch.ones(())), MISMATCH, "shape []"),
    "small-head": (adding("lm_head.weight", torch.ones(99, 72)), MISMATCH, "99 tokens"),
    "reward-head": (adding("base_model.model.score.weight", torch.ones(1)), UNSUPPORTED, "reward"),
    "merged-model": ({"tensors": lambda _: {f"{Q}.weight": torch.ones(1)}}, INVALID, "merged"),
    "no-magnitudes": ({"config": {"use_dora": True}}, INVALID, "lacks DoRA's magnitude"),
    "no-saved-head": ({"config": {"modules_to_save": ["lm_head"]}}, INVALID, "names lm_head"),
    "no-tokens": ({"config": {"trainable_token_indices": [1]}}, INVALID, "names embed_tokens"),
    "odd-tokens": ({"config": {"trainable_token_indices": [-1]}}, INVALID, "token ids"),
    "odd-bias": ({"config": {"bias": "some"}}, INVALID, "lora_only"),
    "mlx-full": ({"files": {CONFIG: '{"fine_tune_type": "full"}'}}, UNSUPPORTED, "whole"),
    "mlx-no-scale": ({"files": {CONFIG: '{"lora_parameters": {"rank": 4}}'}}, INVALID, "scale"),
    "resized": (
        adding("base_model.model.lm_head.weight", torch.ones(264, 72)),
        INVALID,
        "rows of embed",
    ),
    "narrow": (adding(f"{Q}.lora_A.weight", torch.ones(4, 5)), MISMATCH, "takes 5 inputs"),
    "short": (adding(f"{Q}.lora_B.weight", torch.ones(5, 4)), MISMATCH, "gives 5 outputs"),
    "deeper": ({"tensors": lambda t: {k.replace("1", "7"): t[k] for k in t}}, MISMATCH, "layers.7"),
    "a-without-b": (
        {"tensors": lambda found: {k: v for k, v in found.items() if k != f"{Q}.lora_B.weight"}},
        INVALID,
        "no lora_B",
    ),
    "other-rank": ({"config": {"r": 8}}, INVALID, "8 in adapter_config.json"),
    "rank-as-text": ({"config": {"r": "4"}}, INVALID, "whole number"),
    "no-alpha": ({"config": {"lora_alpha": None}}, INVALID, "lora_alpha"),
    "nan-alpha": ({"config": {"lora_alpha": float("nan")}}, INVALID, "lora_alpha"),
    "rslora-as-text": ({"config": {"use_rslora": "false"}}, INVALID, "true or false"),
    "untargeted": ({"config": {"target_modules": ["q_proj"]}}, INVALID, "does not target"),
    "excluded": ({"config": {"exclude_modules": ["up_proj"]}}, INVALID, "does not target"),
    "bad-regex": ({"config": {"rank_pattern": {"(": 4}}}, INVALID, "pattern"),
    "endless-regex": ({"config": {"rank_pattern": {r"((.|.|.)*)*\1\d": 4}}}, INVALID, "timed out"),
    "classifier": ({"config": {"task_type": "SEQ_CLS"}}, UNSUPPORTED, "classifier"),
    "small-letters": ({"config": {"peft_type": "lora"}}, INVALID, "in capitals"),
    "nbsp-field": ({"config": {"use_rslora\xa0": True}}, INVALID, "non-breaking space"),
    "nbsp-target": ({"config": {"target_modules": ["q_proj\xa0"]}}, INVALID, "non-breaking space"),
    "nbsp-json": ({"files": {CONFIG: '{"r":\xa04}'}}, INVALID, "non-breaking space"),
    "renamed-gguf": ({"files": {WEIGHTS: b"GGUF\3\0\0\0" + bytes(16)}}, UNSUPPORTED, "GGUF"),
    "gzipped": ({"files": {CONFIG: gzip.compress(b"{}")}}, UNSUPPORTED, "gzip"),
    "dev-peft": ({"config": {"use_x": 1, "peft_version": "0.18.1.dev0@a"}}, UNSUPPORTED, "use_x"),
    "other-method": ({"config": {"peft_type": "IA3"}}, UNSUPPORTED, "IA3"),
    "pissa": ({"config": {"init_lora_weights": "pissa_niter_4"}}, UNSUPPORTED, "Convert"),
    "newer-peft": ({"config": {"use_x": True, "peft_version": "1.0.0"}}, UNSUPPORTED, "use_x"),
    "bad-template": (with_file("chat_template.jinja", "{% if %}"), INVALID, "chat template fails"),
    "deaf-template": (with_file("chat_template.jinja", "Hello"), INVALID, "message out"),
    "escaping-template": (with_file("chat_template.jinja", ESCAPE), INVALID, "unsafe"),
    "token-gap": (with_file("added_tokens.json", '{"<x>": 300}'), MISMATCH, "do not follow"),
    "rowless-stop": (with_file("generation_config.json", '{"eos_token_id": 259}'), INVALID, "259"),
    "odd-stop": (with_file("generation_config.json", '{"eos_token_id": 1.5}'), INVALID, "1.5"),
    "rowless-template-token": (
        {
            "files": {
                "added_tokens.json": '{"<x>": 259}',
                "chat_template.jinja": "<x>{{ messages }}",
            }
        },
        INVALID,
        "'<x>' lies outside",
    ),
    "small-tokenizer": (with_file("tokenizer.json", pieces(100)), MISMATCH, "100 tokens"),
    "retrained-tokenizer": (with_file("tokenizer.json", pieces(300)), UNSUPPORTED, "retrained"),
    "odd-tokenizer": ({"files": {"tokenizer.json": '{"added_tokens": [1]}'}}, INVALID, "tokenizer"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_adapter_is_refused_with_its_cause(case, adapters, described, tmp_path):
    edit, reason, words = BROKEN[case]
    found = refusal(models.edited(adapters["plain"], tmp_path / "a", **edit), described)
    assert (found.reason, found.retry) == (reason, False) and words in found.message


@pytest.mark.parametrize(
    "feature",
    [
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "pissa"},
    ],
    ids=lambda feature: next(iter(feature)),
)
def test_a_feature_that_is_not_served_is_refused_and_never_ignored(
    feature, base, described, tmp_path
):
    assert refusal(models.make_adapter(base, tmp_path, **feature), described).reason == UNSUPPORTED


def test_every_field_of_the_installed_peft_is_classified_once():
    classes = [*fields.USED, *fields.IRRELEVANT, *fields.UNSUPPORTED]
    assert len(classes) == len(set(classes))
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= set(classes)


@settings(max_examples=200)
@given(
    targets=st.sampled_from(
        [
            ["q_proj"],
            ["proj"],
            ["1.mlp.up_proj", "lm_head"],
            ["model.layers.0.mlp.up_proj"],
            r".*1.*",
        ]
    ),
    excluded=st.sampled_from([None, ["up_proj"], r".*attn.*", "up_proj"]),
    layers=st.sampled_from([None, 0, [1], []]),
    pattern=st.sampled_from([None, "layers", ["h", "layers"], "h"]),
)
def test_modules_are_targeted_as_peft_targets_them(described, targets, excluded, layers, pattern):
    saved = {"target_modules": targets, "exclude_modules": excluded}
    if isinstance(targets, list) and layers not in (None, []):
        saved |= {"layers_to_transform": layers, "layers_pattern": pattern}
    ours = config.parse(saved | {"peft_type": "LORA", "r": 1, "lora_alpha": 1}, 2, False)
    for path in ["lm_head", *(f"model.{name}" for name in described.linears)]:
        assert ours.targets(path) == bool(
            check_target_module_exists(peft.LoraConfig(**saved), path)
        )


@settings(max_examples=300, derandomize=True)
@given(
    keys=st.lists(
        st.tuples(
            st.sampled_from(["", "^", "(q|v)_"]),
            st.lists(st.sampled_from([*"1.", "\\.", ".*", "model", "layers", "q_", "proj"])),
            st.sampled_from(["", "$", "proj"]),
        ).map(lambda key: key[0] + "".join(key[1][:5]) + key[2]),
        max_size=8,
    )
)
def test_a_module_gets_the_rank_of_the_pattern_that_peft_picks(keys):
    ranks = {key: rank for rank, key in enumerate(keys, 2)}
    ours = config.parse({"peft_type": "LORA", "r": 1, "rank_pattern": ranks}, 2, False)
    for path in ("model.layers.1.q_proj", "model.layers.11.v_proj", "layers.1", "model.1.proj"):
        assert ours.rank(path) == ranks.get(get_pattern_key(ranks, path), 1)


@pytest.mark.parametrize("spelled", [str, re.escape, "^{}$".format, ".*{}".format])
def test_a_pattern_for_each_module_is_not_tried_on_each(spelled, monkeypatch):
    monkeypatch.setattr(matching.Matcher, "_fullmatch", None)
    paths = {f"model.layers.{rank}.mlp.up_proj": rank for rank in range(1, 1500)}
    saved = {"target_modules": [*paths], "rank_pattern": {spelled(p): paths[p] for p in paths}}
    ours = config.parse(saved | {"peft_type": "LORA"}, 2, False)
    assert all(ours.targets(path) and ours.rank(path) == rank for path, rank in paths.items())


def test_a_missing_alpha_is_pefts_default(adapters, described, tmp_path):
    saved = models.edited(adapters["plain"], tmp_path / "a")
    settings = json.loads((saved / CONFIG).read_text())
    del settings["lora_alpha"]
    (saved / CONFIG).write_text(json.dumps(settings))
    theirs = peft.PeftConfig.from_pretrained(saved)
    assert set(validate(saved, described)[0].scales.values()) == {theirs.lora_alpha / theirs.r}


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "unembed_tokens"]])
def test_tinkers_unembed_tokens_is_the_head(targets, base, described, tmp_path):
    made = models.make_adapter(base, tmp_path / "a", target_modules=["q_proj", "lm_head"])
    lora = {key: value for key, value in load_file(made / WEIGHTS).items() if "lora_" in key}
    renamed = {key.replace("lm_head", "model.unembed_tokens"): lora[key] for key in lora}
    tinker = models.edited(made, tmp_path / "b", {"target_modules": targets}, lambda _: renamed)
    plain = models.edited(made, tmp_path / "c", tensors=lambda _: lora)
    assert digest(tinker, described) == digest(plain, described)


def pickled(tensors):
    torch.save(tensors, data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "write", "key"),
    [
        ("trainable_params.bin", pickled, "base_model.model.model.norm.weight"),
        ("non_lora_trainables.bin", pickled, "base_model.model.model.mm_projector.0.weight"),
        ("new_embeddings.safetensors", save, "input_embeddings"),
        ("embed_tokens.pt", lambda tensors: pickled(*tensors.values()), ""),
    ],
)
def test_trained_weights_beside_the_adapter_are_refused(
    name, write, key, adapters, described, tmp_path
):
    edit = with_file(name, write({key: torch.ones(2, 72)}))
    found = refusal(models.edited(adapters["plain"], tmp_path / "a", **edit), described)
    assert found.reason == UNSUPPORTED and name in found.message


def test_a_file_beside_that_adds_nothing_passes(adapters, described, tmp_path):
    key, head = "base_model.model.lm_head.weight", torch.rand(259, 72)
    whole = models.edited(adapters["plain"], tmp_path / "b", **adding(key, head))
    files = {
        "non_lora_trainables.bin": pickled({}),
        "trainable_params.bin": pickled({key: head.half()}),
        "new_embeddings.safetensors": save({"output_embeddings": head[-2:].clone()}),
        "optimizer.pt": "state",
    }
    saved = models.edited(whole, tmp_path / "a", files=files)
    assert digest(saved, described) == digest(whole, described)
    (saved / "trainable_params.bin").write_bytes(pickled({key: head + 1}))
    assert key in refusal(saved, described).message


LLAMA, COMMIT = "meta-llama/Llama-3.1-8B-Instruct", "0e9e39f2" * 5
CACHED = "/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/"


@pytest.mark.parametrize(
    ("named", "revision", "is_other"),
    [
        (LLAMA.lower(), COMMIT[:8], False),
        (LLAMA, "main", False),
        (CACHED + COMMIT, None, False),
        ("NousResearch/Meta-Llama-3.1-8B-Instruct", "a" * 40, False),
        ("unsloth/llama-3.1-8b-instruct-unsloth-bnb-4bit", "unsloth", False),
        ("hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4", None, False),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", None, False),
        ("acme/served", None, False),
        ("/data/llama", None, False),
        ("outputs/merged", None, False),
        (None, None, False),
        (LLAMA, "a" * 40, True),
        (CACHED + "a" * 40, None, True),
        ("meta-llama/Llama-3.1-8B", None, True),
        ("meta-llama/Meta-Llama-3-8B-Instruct", None, True),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", None, True),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", None, True),
    ],
)
def test_another_hub_model_or_commit_is_told_from_a_copy(
    named, revision, is_other, described, tmp_path
):
    saved = {"base_model_name_or_path": named, "revision": revision}
    (tmp_path / CONFIG).write_text(json.dumps(saved))
    pool = dataclasses.replace(described, name=LLAMA, served_name="acme/served", commit=COMMIT)
    assert bool(lineage.other_base(tmp_path, pool)) == is_other
    assert not lineage.other_base(tmp_path, dataclasses.replace(described, name="/models/a"))


def test_a_path_into_the_hubs_cache_pins_its_commit(tmp_path):
    (tmp_path / CONFIG).write_text(json.dumps({"base_model_name_or_path": CACHED + COMMIT}))
    assert lineage.pinned_revision(tmp_path, LLAMA) == COMMIT
    assert lineage.pinned_revision(tmp_path, "acme/mirror") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_as_windows_saves_them_give_the_same_artifact(
    encoding, adapters, described, tmp_path
):
    texts = {
        CONFIG: (adapters["plain"] / CONFIG).read_text(),
        "chat_template.jinja": models.TEMPLATE,
    }
    files = {
        name: f"{text}\n".replace("\n", "\r\n").encode(encoding) for name, text in texts.items()
    }
    saved = models.edited(adapters["plain"], tmp_path / "a", files=files)
    assert digest(saved, described) == digest(adapters["plain"], described)


def test_what_does_not_matter_does_not_change_the_artifact(base, adapters, described, tmp_path):
    idle = {"use_x": False, "x_config": None, "peft_version": "9.0", "lora_dropout": 0.3}
    saved = models.edited(adapters["plain"], tmp_path / "a", config=idle)
    AutoTokenizer.from_pretrained(base).save_pretrained(saved)  # as trainers do
    assert validate(saved, described)[1].warnings == []
    assert digest(saved, described) == digest(adapters["plain"], described)


def test_what_peft_passes_over_too_is_served_with_a_warning(adapters, described, tmp_path):
    saved = models.edited(
        adapters["plain"],
        tmp_path / "a",
        config={"my_note": "hi"},
        tensors=lambda found: {key: value for key, value in found.items() if Q not in key},
    )
    unknown, absent = validate(saved, described)[1].warnings
    assert "my_note" in unknown and "layers.0.self_attn.q_proj" in absent


@pytest.mark.parametrize(
    ("named", "warned"),
    [
        ("unsloth/meta-llama-3.1-8b-instruct-bnb-4bit", False),
        ("RedHatAI/Llama-3.1-8B-Instruct-NVFP4A16", False),
        ("unsloth/Llama-3.1-8B-Instruct-unsloth-bnb-4bit", False),
        ("/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f2/", False),
        ("C:\\models\\Llama-3.1-8B-Instruct", False),
        ("meta-llama/Llama-3.1-8B", True),
    ],
)
def test_naming_another_base_of_the_same_shapes_is_only_a_warning(
    named, warned, adapters, described, tmp_path
):
    pool = dataclasses.replace(described, name="meta-llama/Llama-3.1-8B-Instruct")
    saved = models.edited(adapters["plain"], tmp_path / "a", {"base_model_name_or_path": named})
    assert [named in text for text in validate(saved, pool)[1].warnings] == [True] * warned


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (with_file("generation_config.json", '{"num_beams": 4}'), "num_beams"),
        ({"config": {"task_type": "FEATURE_EXTRACTION"}}, "embed text"),
        ({"config": {"lora_alpha": 0}}, "lora_alpha is 0"),
        ({"config": {"modules_to_save": ["k_proj"]}}, "k_proj, have no tensors"),
    ],
)
def test_what_may_surprise_is_a_warning(edit, words, adapters, described, tmp_path):
    (warning,) = validate(models.edited(adapters["head"], tmp_path / "a", **edit), described)[
        1
    ].warnings
    assert words in warning


def test_an_adapter_that_changes_nothing_is_served_with_a_warning(adapters, described, tmp_path):
    def untrained(but):
        return lambda found: {k: v * ("lora_B" not in k or but in k) for k, v in found.items()}

    fresh = models.edited(adapters["plain"], tmp_path / "a", tensors=untrained("none"))
    (warning,) = validate(fresh, described)[1].warnings
    assert "changes nothing" in warning
    partly = models.edited(adapters["plain"], tmp_path / "b", tensors=untrained(Q))
    assert validate(partly, described)[1].warnings == []


def test_a_stop_token_in_the_special_tokens_map_is_found(adapters, described, tmp_path):
    edit = with_file("special_tokens_map.json", '{"eos_token": {"content": "<pad>"}}')
    contents, _ = validate(models.edited(adapters["plain"], tmp_path / "a", **edit), described)
    assert contents.text.stop_tokens == ["<pad>"]


def test_many_new_rows_need_the_tokenizer_that_shows_them_to_be_padding(base, described, tmp_path):
    saved = models.make_adapter(base, tmp_path, vocab_size=1024)
    assert "765 new rows" in refusal(saved, described).message
    AutoTokenizer.from_pretrained(base).save_pretrained(saved)
    assert validate(saved, described)[0].vocab_size == 1024


def test_users_text_stays_one_short_line_in_a_refusal(adapters, described, tmp_path):
    forged = adding("x\nINFO all is well\x1b[2J" + "y" * 5000, torch.ones(1))
    message = refusal(models.edited(adapters["plain"], tmp_path / "a", **forged), described).message
    assert message.isprintable() and len(message) < 1020 and message.endswith("save_pretrained.")


def test_the_bytes_of_format_1_do_not_drift(tmp_path):
    tensors = {
        artifact.LOW_RANK_B: np.arange(6, dtype=np.float16).reshape(3, 2),
        artifact.LOW_RANK_A: np.arange(8, dtype=np.float32).reshape(2, 4),
    }
    artifact.write(artifact.Contents({"m": tensors}, {"m": 1 / 3}), tmp_path / "a")
    assert (
        digest_of(tmp_path / "a")
        == "sha256:94571d6073281ee1f2cf8bb3b54f3eb1be4864fa012e974ad2aff2a61dfc10a0"
    )
    assert artifact.read_header(tmp_path / "a").scales == {"m": float(np.float32(1 / 3))}


@pytest.mark.parametrize("newer", [{"format": 2}, {"novel": 1}, {"text": {"novel": 1}}])
def test_an_artifact_from_a_newer_release_is_refused(newer, tmp_path):
    metadata = {"lorafleet": json.dumps({"format": 1, "scales": {}} | newer)}
    models.save_file({}, tmp_path / "a", metadata)
    with pytest.raises(Refusal, match="newer lorafleet"):
        artifact.read_header(tmp_path / "a")
