"""What a checkpoint may hold beside a model's tensors, and under which other names."""

import re
import shutil

import pytest
import torch

from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from support import models, modern_models

FILE = "model.safetensors"
SHAPES = {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
SHAPES |= {"intermediate_size": 20}
EXPERTS = "layers.0.mlp.experts"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return models.make_base(tmp_path_factory.mktemp("mixtral"), family="mixtral", **SHAPES)


def rewritten(base, folder, change):
    shutil.copytree(base, folder / "copy")
    models.save_file(change(models.load_file(base / FILE)), folder / "copy" / FILE)
    return folder / "copy"


def read(folder):
    """Every tensor but linears' biases, by its name in the spec."""
    files = locate(str(folder))
    checkpoint, found = Checkpoint(folder, files.config), {}
    for name, shape in files.spec.shapes().items():
        if name == "lm_head" and files.spec.tied_head:
            continue
        if name in files.spec.linears:
            found[name] = checkpoint.linear(name).weight.dense()
        elif len(shape) == 3:
            found[name] = torch.stack([weight.dense() for weight in checkpoint.experts(name)])
        else:
            found[name] = checkpoint.plain(name)
    checkpoint.finish()
    return found


@pytest.mark.parametrize("turned", [False, True])
def test_experts_are_the_same_one_by_one_and_stacked_either_way_round(turned, mixtral, tmp_path):
    held = models.oracle(mixtral).state_dict()
    stacked = {k: v.mT.contiguous() if turned and v.dim() == 3 else v for k, v in held.items()}
    ours = read(mixtral)
    torch.testing.assert_close(read(rewritten(mixtral, tmp_path, lambda _: stacked)), ours)
    assert torch.equal(ours[f"{EXPERTS}.gate_up_proj"], held[f"model.{EXPERTS}.gate_up_proj"])


def test_gpt_oss_is_read_from_a_linear_for_each_expert_as_unsloth_saves_it(tmp_path):
    def one_by_one(tensors):
        found = {}
        for key, value in tensors.items():
            if not (stack := re.fullmatch(r"(.*experts\.\w+_proj)(_bias)?", key)):
                found[key.replace("router.", "router.linear.")] = value
                continue
            for expert, own in enumerate(value if stack[2] else value.mT):
                name = f"{stack[1]}s.{expert}.{'bias' if stack[2] else 'weight'}"
                found[name] = own.contiguous().clone()
        return found

    base = models.make_base(tmp_path / "base", family="gpt_oss", **SHAPES)
    torch.testing.assert_close(read(rewritten(base, tmp_path, one_by_one)), read(base))


def test_towers_and_multi_token_prediction_are_passed_over(mixtral, tmp_path):
    keys = ["mtp.fc", "model.visual.merger", "model.layers.1.eh_proj", "model.layers.1.enorm"]
    spare = {f"{key}.weight": torch.ones(2) for key in keys}
    assert read(rewritten(mixtral, tmp_path, lambda tensors: tensors | spare))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("layers.1.enorm.weight", "does not use: layers.1.enorm"),
        ("layers.0.self_attn.k_norm.weight", "does not use: layers.0.self_attn.k_norm"),
        ("layers.0.self_attn.k_scale", "does not use: layers.0.self_attn.k_scale"),
        ("layers.0.block_sparse_moe.experts.3.w1.weight", "does not use: .*experts.3.gate_proj"),
        ("layers.0.block_sparse_moe.experts.2.w3.weight", "no tensor .*experts.2.up_proj"),
        ("layers.0.mlp.experts.down_proj", "does not use: .*experts.down_proj"),
        ("layers.0.mlp.gate.weight", "a tensor twice"),
    ],
)
def test_any_other_leftover_or_missing_tensor_is_an_error(key, message, mixtral, tmp_path):
    def added_or_removed(tensors):
        if tensors.pop(f"model.{key}", None) is None:
            tensors[f"model.{key}"] = torch.ones(2)
        return tensors

    with pytest.raises(ModelError, match=message):
        read(rewritten(mixtral, tmp_path, added_or_removed))


def test_keys_and_values_of_a_layer_that_shares_a_cache_are_passed_over(tmp_path):
    base = modern_models.make_base(tmp_path, "gemma4-edge").folder
    prefix = next(
        key for key in models.load_file(base / FILE) if "layers.3.self_attn.q_proj" in key
    )
    spare = {
        prefix.replace("q_proj", name): torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")
    }
    found = read(rewritten(base, tmp_path, lambda tensors: tensors | spare))
    assert "layers.3.self_attn.k_proj" not in found


def test_gemma_4s_experts_are_also_read_under_vllms_name(tmp_path):
    def renamed(tensors):
        return {key.replace(".experts.", ".moe.experts."): t for key, t in tensors.items()}

    base = modern_models.make_base(tmp_path, "gemma4-moe").folder
    torch.testing.assert_close(read(rewritten(base, tmp_path, renamed)), read(base))
