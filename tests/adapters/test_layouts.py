"""However an adapter was saved, it gives the artifact of the same adapter as PEFT saves it."""

import json
import re

import pytest
import torch

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.validation.validate import validate
from support import models
from support.engines import description, digest
from support.models import CONFIG, WEIGHTS

PREFIX = r"^base_model\.model\."
SPELLINGS = {
    "bare": [(PREFIX, "")],
    "from-the-inner-model": [(PREFIX + r"(model\.)?", "base_model.model.")],
    "wrapped-twice": [("^", "base_model.model.")],
    "compiled": [("^", "_orig_mod.")],
    "compiled-inside": [(PREFIX, r"\g<0>_orig_mod.")],
    "ddp": [("^", "module.")],
    "fsdp": [(r"layers\.\d\.", r"\g<0>_fsdp_wrapped_module._checkpoint_wrapped_module.")],
    "named": [
        (r"lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector", r"\g<0>.sql"),
        (r"(lm_head|norm)\.weight", r"\1.modules_to_save.sql.weight"),
    ],
    "a-magnitude-with-weight": [("lora_magnitude_vector", r"\g<0>.default.weight")],
    "multimodal": [(r"model\.(layers|embed|norm)", r"model.language_model.\1")],
    "older-multimodal": [(PREFIX, r"\g<0>language_model.")],
}
OLD_CONFIG = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(scope="module")
def rich(base, tmp_path_factory):
    lora = {
        "use_dora": True,
        "modules_to_save": ["lm_head", "norm"],
        "alpha_pattern": {"q_proj": 3},
    }
    targets = r"model\.(embed_tokens|layers\.\d\.\w+\.(q|down)_proj)"
    return models.make_adapter(
        base, tmp_path_factory.mktemp("rich"), target_modules=targets, **lora
    )


def renamed(*changes):
    def rename(tensors):
        for pattern, replacement in changes:
            tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
        return tensors

    return rename


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_the_keys_gives_the_same_artifact(name, rich, described, tmp_path):
    saved = models.edited(rich, tmp_path / "a", tensors=renamed(*SPELLINGS[name]))
    assert models.load_file(saved / WEIGHTS).keys() != models.load_file(rich / WEIGHTS).keys()
    assert digest(saved, described) == digest(rich, described)


def test_two_spellings_and_a_vision_tower_in_one_file_give_it_too(rich, described, tmp_path):
    def doubled(tensors):
        copies = {k: v.clone() for k, v in renamed(*SPELLINGS["multimodal"])(tensors).items()}
        return tensors | copies | {"model.vision_tower.fc1.lora_A.weight": torch.ones(4, 9)}

    saved = models.edited(rich, tmp_path / "a", tensors=doubled)
    assert digest(saved, described) == digest(rich, described)
    assert "vision_tower" in validate(saved, described)[1].warnings[0]


def pickled(adapter, folder, contents, **options):
    saved = models.edited(adapter, folder, files={WEIGHTS: None})
    torch.save(contents, saved / "adapter_model.bin", **options)
    return saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_gives_the_same_artifact(dtype, zipped, rich, described, tmp_path):
    tensors = {key: value.to(dtype) for key, value in models.load_file(rich / WEIGHTS).items()}
    plain = models.edited(rich, tmp_path / "plain", tensors=lambda _: tensors)
    views = {key: torch.nn.Parameter(value.t().contiguous().t()) for key, value in tensors.items()}
    saved = pickled(rich, tmp_path / "a", views, _use_new_zipfile_serialization=zipped)
    assert digest(saved, described) == digest(plain, described)


def test_a_pickle_is_never_run(rich, described, tmp_path):
    class Program:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(Refusal, match=r"InvalidAdapter.*never run"):
        validate(pickled(rich, tmp_path / "a", {"key": Program()}), described)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({}, "ZeRO-3"),
        ({"key": torch.empty(2, 2, device="meta")}, "ZeRO-3"),
        ([torch.ones(1)], "holds a list"),
        ({"state_dict": {}}, "not a dense tensor"),
        ({"key": torch.ones(2).byte()}, "uint8"),
    ],
)
def test_a_pickle_of_something_else_is_refused(contents, words, rich, described, tmp_path):
    with pytest.raises(Refusal, match=words):
        validate(pickled(rich, tmp_path / "a", contents), described)


def as_mlx(adapter, folder, parameters, **fields):
    tensors = {}
    for key, value in models.load_file(adapter / WEIGHTS).items():
        key = re.sub(PREFIX, "", key).removesuffix(".weight").replace("lora_magnitude_vector", "m")
        if "base_layer" not in key and "lm_head" not in key:
            tensors[key.replace("embedding_", "").lower()] = value.t().contiguous()
    config = {"lora_parameters": {"rank": 4, "scale": 2.0, "dropout": 0.0} | parameters, "iters": 9}
    saved = models.edited(
        adapter, folder, files={WEIGHTS: None, CONFIG: json.dumps(config | fields)}
    )
    models.save_file(tensors, saved / "adapters.safetensors")
    return saved


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlxs_format_gives_the_same_artifact(kind, base, described, tmp_path):
    lora = {"target_modules": ["1.self_attn.q_proj", "1.mlp.down_proj"], "use_dora": kind == "dora"}
    plain = models.make_adapter(base, tmp_path / "plain", **lora)
    keys = {"keys": ["self_attn.q_proj", "mlp.down_proj"]}
    saved = as_mlx(plain, tmp_path / "a", keys, fine_tune_type=kind, num_layers=1)
    assert digest(saved, described) == digest(plain, described)
    assert validate(saved, described)[1].warnings == []


def test_mlx_adapts_a_tied_head_along_with_the_embedding(tmp_path):
    base = models.make_base(tmp_path / "base", tie_word_embeddings=True)
    lora = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    trained = models.make_adapter(base, tmp_path / "trained", **lora)
    plain = models.edited(
        trained, tmp_path / "plain", tensors=lambda t: {k: t[k] for k in t if "lora" in k}
    )
    saved = as_mlx(plain, tmp_path / "a", {"keys": ["model.embed_tokens"]}, num_layers=-1)
    assert digest(saved, description(base)) == digest(plain, description(base))


def test_mlx_layers_that_are_not_the_bases_last_are_refused(adapters, described, tmp_path):
    with pytest.raises(Refusal, match=r"layers.0.*does not target"):
        validate(as_mlx(adapters["plain"], tmp_path / "a", {}, num_layers=1), described)


def test_a_fused_adapter_and_its_unfused_twin_are_one_artifact_on_either_kind_of_base(tmp_path):
    phi = models.make_base(tmp_path / "phi", family="phi3")
    fused = models.make_adapter(phi, tmp_path / "fused", use_dora=True)
    rows = {"qkv_proj": {"q_proj": 72, "k_proj": 24, "v_proj": 24}}
    rows["gate_up_proj"] = {"gate_proj": 150, "up_proj": 150}

    def split(tensors):
        for key in list(tensors):
            for name, widths in rows.items():
                if name in key:
                    whole = tensors.pop(key)
                    parts = [whole] * 3 if "lora_A" in key else whole.split(list(widths.values()))
                    for member, part in zip(widths, parts, strict=False):
                        tensors[key.replace(name, member)] = part.clone()
        return tensors

    twin = models.edited(fused, tmp_path / "twin", {"target_modules": "all-linear"}, split)
    bases = [description(phi), description(models.make_base(tmp_path / "llama"))]
    assert len({digest(adapter, base) for adapter in (fused, twin) for base in bases}) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"peft_type": "LORA", "enable_lora": None, "merge_weights": False, "bias": "none"},
        {"peft_type": "LORA", "fan_in_fan_out": None, "modules_to_save": [], "revision": "unsloth"},
        {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "target_modules": None},
        {"peft_type": "LORA", "init_lora_weights": "mica", "qalora_group_size": 16},
    ],
    ids=["torchtune", "peft-0.2", "axolotl-and-unsloth", "default-targets", "peft-0.22"],
)
def test_configs_of_every_age_give_the_same_artifact(fields, base, described, tmp_path):
    plain = models.make_adapter(base, tmp_path / "plain", **OLD_CONFIG)
    saved = models.edited(plain, tmp_path / "a", files={CONFIG: json.dumps(OLD_CONFIG | fields)})
    assert digest(saved, described) == digest(plain, described)
    assert validate(saved, described)[1].warnings == []
