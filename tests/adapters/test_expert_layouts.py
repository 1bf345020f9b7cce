"""Every layout of LoRA on experts and on split layers, against PEFT or a merge by hand."""

import copy
import dataclasses
import functools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorafleet_adapters import artifact, limits
from lorafleet_adapters.base import VllmLimits
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.shapes import check_artifact
from lorafleet_adapters.validation.stored import Stored
from lorafleet_adapters.validation.validate import validate
from lorafleet_server.lora.expert_pairs import pairs_of
from lorafleet_server.merging.merge import merge
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import engines, models
from support import expert_layouts as layouts
from support.engines import digest
from support.expert_layouts import ALPHA, NUMBERED, RANK, USUAL, noise, pair, save

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

EXACT, EXPERTS = models.TOLERANCE["float32"], 3
_MOE = {"num_experts_per_tok": 2, "head_dim": 12}
_LOCAL = _MOE | {"num_local_experts": EXPERTS, "intermediate_size": 36}  # so gate_up is square
BASES = {
    "qwen3_moe": _MOE | {"num_experts": EXPERTS, "moe_intermediate_size": 20},
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL,
    "gpt_oss": _LOCAL,
    "nemotron_h": _MOE
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
        "n_routed_experts": EXPERTS,
    }
    | {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 16, "n_groups": 2}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "chunk_size": 16},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "tie_word_embeddings": True}
    | {"linear_num_value_heads": 4, "linear_value_head_dim": 12},
}
PACKED = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
TODAY = PACKED | {"peft_version": "0.22.0"}
BOTH, BLOCK = ("gate_up", "down"), "model.layers.0.mlp.experts"
UNSUPPORTED, INVALID = Reason.UNSUPPORTED_FEATURE, Reason.INVALID_ADAPTER


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Gives a base's folder, its description and its model, made once."""

    @functools.cache
    def make(family):
        folder = models.make_base(tmp_path_factory.mktemp(family), family=family, **BASES[family])
        return folder, engines.description(folder), models.oracle(folder)

    return make


def by_hand(model, pieces):
    return layouts.merged_by_hand(copy.deepcopy(model), pieces)


@torch.no_grad()
def merged_distance(base, described, adapter, oracle):
    output, path = adapter.with_suffix(".merged"), adapter.with_suffix(".artifact")
    output.mkdir()
    artifact.write(validate(adapter, described)[0], path)
    merge(locate(str(base)), Tokenizer(base, None), path, "float32", output)
    ours, report = AutoModelForCausalLM.from_pretrained(
        output, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    ids = torch.tensor([engines.prompt(0, 24)])
    return (ours(input_ids=ids).logits - oracle(input_ids=ids).logits).abs().max()


@pytest.mark.parametrize(
    ("family", "way"),
    [("qwen3_moe", "native"), *(("gpt_oss", way) for way in ("native", "class", "its experts"))],
)
def test_all_layouts_share_a_batch(family, way, bases, tmp_path, monkeypatch):
    base, _, model = bases(family)
    if way == "its experts":  # as for a class whose experts follow no interface
        monkeypatch.setattr("lorafleet_server.models.transformers.layers.matrices_of", lambda _: ())
    driver = engines.Driver(base, model_impl="auto" if way == "native" else "transformers")
    asked = {
        adapter.name: (driver.submit(engines.prompt(1, 12), driver.add(adapter)), pieces)
        for adapter, pieces in layouts.every_layout(model, tmp_path)
    }
    driver.finish()
    for name, (answer, pieces) in asked.items():
        assert answer.distance(by_hand(model, pieces)) < EXACT, name


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_all_layouts_merge(family, bases, tmp_path):
    base, described, model = bases(family)
    for adapter, pieces in layouts.every_layout(model, tmp_path):
        assert merged_distance(base, described, adapter, by_hand(model, pieces)) < EXACT, adapter


def test_mixtrals_pair_for_each_expert_is_read_as_peft_reads_it(bases, tmp_path):
    base, described, model = bases("mixtral")
    tensors = layouts.by_expert(layouts.pieces(model), NUMBERED)
    tensors = {key.replace(".mlp.", ".block_sparse_moe."): t for key, t in tensors.items()}
    adapter = save(tmp_path / "a", tensors, target_modules=[*NUMBERED.values()])
    assert merged_distance(base, described, adapter, models.oracle(base, adapter)) < EXACT


def test_shared_factors_are_stored_once_however_they_were_saved(bases, tmp_path):
    _, described, model = bases("qwen3_moe")
    pieces = layouts.pieces(model, shared=True)
    tensors, mlx_config = layouts.mlx(pieces)
    adapters = [
        save(tmp_path / "raw", layouts.three_d(pieces)),
        save(tmp_path / "export", layouts.by_expert(pieces)),
        save(tmp_path / "outer", layouts.shared_outer(pieces)),
        models.edited(
            save(tmp_path / "a", tensors),
            tmp_path / "mlx",
            files={models.CONFIG: json.dumps(mlx_config)},
        ),
    ]
    assert len({digest(adapter, described) for adapter in adapters}) == 1
    down = validate(adapters[1], described)[0].modules["layers.1.mlp.experts.down_proj"]
    assert [len(down[part]) for part in artifact.PAIRS["low_rank"]] == [EXPERTS, 1, EXPERTS]


def test_nothing_is_stored_for_experts_that_are_left_alone(bases, tmp_path):
    _, described, model = bases("qwen3_moe")
    pieces = [p._replace(b=p.b * (p.expert == 2)) for p in layouts.pieces(model, ["up"])]
    contents, summary = validate(save(tmp_path / "a", layouts.by_expert(pieces)), described)
    parts = contents.modules["layers.0.mlp.experts.gate_up_proj"]
    shapes = {"up.a": (1, RANK, 72), "up.b": (1, 20, RANK), "up.experts": (1,)}
    assert {part: tensor.shape for part, tensor in parts.items()} == shapes
    assert parts["up.experts"].tolist() == [2] and summary.rank == RANK
    fresh = save(tmp_path / "b", layouts.by_expert([p._replace(b=p.b * 0) for p in pieces]))
    assert any("changes nothing" in warning for warning in validate(fresh, described)[1].warnings)


def _unsloth(library):
    return {"auto_mapping": {"unsloth_fixed": True, "parent_library": f"modeling_{library}"}}


_DOWN_ONLY = {
    "unsloth_fused_expert_lora": {
        "parameters": {
            "gate_up_proj": {"lora_B_layout": "rank_major"},
            "down_proj": {"lora_B_layout": "grouped_by_expert"},
        }
    }
}
_GROUPED = {"lora_B_layout": "grouped_by_expert"}


@pytest.mark.parametrize(
    ("family", "projections", "layout", "config", "warning"),
    [
        ("qwen3_moe", BOTH, {"grouped": BOTH}, _GROUPED, None),
        ("qwen3_moe", BOTH, {"grouped": ["down"]}, _DOWN_ONLY, None),
        ("qwen3_moe", BOTH, {"grouped": ["down"]}, {"auto_mapping": _DOWN_ONLY}, None),
        ("qwen3_moe", BOTH, {"grouped": BOTH, "exchanged": True}, _GROUPED, None),
        ("qwen3_moe", BOTH, {"grouped": BOTH}, _unsloth("qwen3_moe"), "as Unsloth reads"),
        ("granitemoe", BOTH, {}, _unsloth("granitemoe"), "as PEFT reads"),
        ("qwen3_moe", BOTH, {}, {"peft_version": None}, "as PEFT reads"),
        # Square, so that only the version can tell.
        ("mixtral", BOTH[:1], {"exchanged": True}, {"peft_version": "0.18.1"}, None),
        ("mixtral", BOTH[:1], {}, {"peft_version": "0.19.1"}, None),
        ("mixtral", BOTH[:1], {}, {"peft_version": None, "lora_B_layout": "rank_major"}, "square"),
        ("gpt_oss", BOTH[:1], {}, {"peft_version": "0.18.1"}, None),
        ("gpt_oss", BOTH[:1], {"exchanged": True}, {"peft_version": "0.19.0"}, None),
    ],
)
def test_a_packed_layout_gives_pefts_artifact(
    family, projections, layout, config, warning, bases, tmp_path
):
    _, described, model = bases(family)
    pieces = layouts.pieces(model, projections)
    today = TODAY | {"target_parameters": [f"{name}_proj" for name in projections]}
    pefts = save(tmp_path / "a", layouts.packed(pieces), **today)
    other = save(tmp_path / "b", layouts.packed(pieces, **layout), **today | config)
    assert digest(other, described) == digest(pefts, described)
    warnings = validate(other, described)[1].warnings
    assert [warning in one for one in warnings] == [True] * bool(warning)


def test_other_keys_for_whole_pairs_give_pefts_artifact(bases, tmp_path):
    _, described, model = bases("granitemoe")
    pieces = layouts.pieces(model, BOTH)
    grouped = layouts.packed(pieces, grouped=BOTH)
    apart = {k: t.unflatten(1, (EXPERTS, RANK)) if "_B" in k else t for k, t in grouped.items()}
    former = {
        key.replace("experts.base_layer", "input_linear").replace("experts", "output_linear"): t
        for key, t in layouts.packed(pieces, exchanged=True).items()
    }
    weights = ["input_linear.weight", "output_linear.weight"]
    adapters = [
        save(tmp_path / "peft", layouts.packed(pieces), **TODAY),
        save(tmp_path / "unsloth", apart, **TODAY),
        save(tmp_path / "transformers-4", former, **PACKED | {"target_parameters": weights}),
        save(tmp_path / "named", layouts.three_d(pieces, USUAL | {"gate_up": "gate_up_proj"})),
    ]
    assert len({digest(adapter, described) for adapter in adapters}) == 1


def add_to(model, path, rows, scale=ALPHA / RANK):
    """Merges a new pair into those rows of a linear layer, and returns it."""
    weight = model.get_submodule(path).weight.data[rows]
    a, b = noise(RANK, weight.shape[1]), noise(len(weight), RANK)
    weight.add_(b @ a, alpha=scale)
    return a, b


def test_tinkers_nemotron(bases, tmp_path):
    base, described, model = bases("nemotron_h")
    pieces = layouts.pieces(model, ("up", "down"), shared=True)
    oracle, mixer = by_hand(model, pieces), "model.layers.0.mixer"
    tensors = layouts.three_d(pieces, {"up": "w1", "down": "w2"})
    tensors |= pair("model.layers.1.mixer.experts.w3", torch.empty(0), torch.empty(0))
    for name, rows in (("gate_proj", slice(32)), ("x_proj", slice(32, 64))):
        tensors |= pair(f"{mixer}.{name}", *add_to(oracle, f"{mixer}.in_proj", rows))
    tensors |= pair("model.lm_head", *add_to(oracle, "lm_head", slice(None)))
    adapter = save(tmp_path / "a", tensors)
    assert merged_distance(base, described, adapter, oracle) < EXACT
    renamed = {key.replace("model.layers", "backbone.layers"): t for key, t in tensors.items()}
    assert digest(save(tmp_path / "b", renamed), described) == digest(adapter, described)


@pytest.mark.parametrize("trained", ["qkv", "k"])
def test_tinkers_q_k_and_v_apart_and_its_name_for_a_tied_head(trained, bases, tmp_path):
    base, described, model = bases("qwen3_5_text")
    oracle, mixer = copy.deepcopy(model), "layers.0.linear_attn"
    oracle.lm_head.weight = torch.nn.Parameter(oracle.lm_head.weight.clone())
    tensors = pair("model.language_model.embed_tokens", *add_to(oracle, "lm_head", slice(None)))
    for name in trained:
        rows = {"q": slice(16), "k": slice(16, 32), "v": slice(32, 80)}[name]
        scale = (9 if name == "v" else ALPHA) / RANK
        a, b = add_to(oracle, f"model.{mixer}.in_proj_qkv", rows, scale)
        tensors |= pair(f"model.language_model.{mixer}.in_proj_{name}", a, b)
    targets = ["embed_tokens", "in_proj_q", "in_proj_k", "in_proj_v"]
    adapter = save(tmp_path / "a", tensors, target_modules=targets, alpha_pattern={"in_proj_v": 9})
    assert merged_distance(base, described, adapter, oracle) < EXACT
    assert validate(adapter, described)[1].warnings == []


def test_tinkers_attn_is_gpt_osss_self_attn(bases, tmp_path):
    factors, described = (noise(RANK, 72), noise(72, RANK)), bases("gpt_oss")[1]
    one, other = (
        save(tmp_path / name, pair(f"model.layers.0.{name}.q_proj", *factors))
        for name in ("attn", "self_attn")
    )
    assert digest(one, described) == digest(other, described)


def ones(path, a=(RANK, 20), b=(72, RANK)):
    return pair(f"{BLOCK}.{path}", torch.ones(a), torch.ones(b))


DOWN, MISMATCH = ones("0.down_proj"), Reason.BASE_MODEL_MISMATCH
ONLY_A, STACK = f"{BLOCK}.1.down_proj.lora_A.weight", pair(BLOCK, noise(12, 20), noise(72, 12))
ON_DOWN = {"target_parameters": ["down_proj"]}
SHARED_A = {f"{BLOCK}.down_proj.lora_A.weight": torch.ones(1, RANK, 20)}
ONE_B = {f"{BLOCK}.0.down_proj.lora_B.weight": torch.ones(72, RANK)}


@pytest.mark.parametrize(
    ("tensors", "config", "reason", "words"),
    [
        (ones("3.down_proj"), {}, MISMATCH, "of 3 experts"),
        (ones("w2", (2, RANK, 20), (2, 72, RANK)), {}, MISMATCH, "has 2 experts"),
        (ones("0.down_proj", (RANK, 21)), {}, MISMATCH, "takes 21 inputs"),
        (ones("0.up_proj", (RANK, 72), (40, RANK)), {}, MISMATCH, "gives 40 outputs"),
        (DOWN | {ONLY_A: torch.ones(RANK, 20)}, {}, INVALID, "1.down_proj has no lora_B"),
        (SHARED_A | ONE_B, {}, INVALID, "1.down_proj has no lora_B"),
        (STACK, ON_DOWN | {"r": 2}, MISMATCH, "rank of 2 in .* has 6 experts"),
        (pair(BLOCK, noise(12, 20), noise(72, 4, 3)), ON_DOWN, INVALID, "rank 3 in lora_B"),
        (ones("0.w2", (1, RANK, 20)), {}, INVALID, "is no matrix"),
        (DOWN | ones("0.w2"), {}, INVALID, "given twice"),
        (DOWN | ones("w2"), {}, INVALID, "given twice"),
        (DOWN | STACK, ON_DOWN, INVALID, "in two layouts"),
        (DOWN, {"r": 5}, INVALID, "has rank 4 in its tensors"),
        (DOWN, {"target_modules": ["up_proj"]}, INVALID, "does not target it"),
        (DOWN, {"exclude_modules": ["0.down_proj"]}, INVALID, "does not target it"),
        (DOWN | {f"{BLOCK}.0.down_proj.m": torch.ones(72)}, {}, UNSUPPORTED, "DoRA"),
        (STACK, ON_DOWN | {"lora_B_layout": "mixed"}, UNSUPPORTED, "'mixed'"),
    ],
)
def test_what_could_be_misread_is_refused(tensors, config, reason, words, bases, tmp_path):
    with pytest.raises(Refusal, match=words) as caught:
        validate(save(tmp_path / "a", tensors, **config), bases("qwen3_moe")[1])
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("tensors", "targets", "warns"),
    [
        (DOWN, ["down_proj"], True),
        (DOWN, ["experts"], True),
        (DOWN, ["0.down_proj"], False),
        (SHARED_A | ONE_B, ["0.down_proj"], False),
    ],
)
def test_targeted_experts_with_no_tensors_get_a_warning(tensors, targets, warns, bases, tmp_path):
    adapter = save(tmp_path / "a", tensors, target_modules=targets)
    warnings = validate(adapter, bases("qwen3_moe")[1])[1].warnings
    expected = f"2 targeted layers of experts, such as {BLOCK}.1.down_proj, have no tensors"
    assert [warning.startswith(expected) for warning in warnings] == [True] * warns


def test_one_high_rank_cannot_pad_the_others_past_the_limit(bases, tmp_path, monkeypatch):
    tensors = DOWN | ones("1.down_proj", (99, 20), (72, 99))
    adapter = save(tmp_path / "a", tensors, rank_pattern={"1.down_proj": 99})
    monkeypatch.setenv(limits.VARIABLE, "weightsBytes=30000")
    with pytest.raises(Refusal, match="padding the experts"):
        validate(adapter, bases("qwen3_moe")[1])


def test_what_cannot_apply_such_an_artifact_refuses_it(bases, described, tmp_path, monkeypatch):
    _, own, model = bases("qwen3_moe")
    adapter = save(tmp_path / "a", layouts.three_d(layouts.pieces(model, ["down"], shared=True)))
    artifact.write(validate(adapter, own)[0], path := tmp_path / "artifact")
    stored = Stored(path, own.tied_head, own.vocab_size)
    assert validate(adapter, own, stored)[1].rank == RANK
    pool = dataclasses.replace(own, parameters={}, vllm=VllmLimits(16, []))
    for base, source, words in (
        (pool, None, "not served through vLLM"),
        (pool, stored, "not served through vLLM"),
        (described, None, "which is not in"),
    ):
        with pytest.raises(Refusal, match=words):
            validate(adapter, base, source)
    earlier = {artifact.LOW_RANK_A, artifact.LOW_RANK_B}
    monkeypatch.setattr("lorafleet_adapters.shapes.PARTS", earlier)
    with pytest.raises(Refusal, match="Upgrade the pods"):
        check_artifact(artifact.read_header(path), own.shapes(), "the base")


@pytest.mark.parametrize("ids", [[1, 0], [0, 0], [-1, 0], [0, 3], [0.0, 1.0]])
def test_a_pod_refuses_ids_that_are_not_ascending_experts(ids):
    factor = torch.ones(2, 1, 1)
    parts = {"up.a": factor, "up.b": factor, "up.experts": torch.tensor(ids)}
    with pytest.raises(Refusal, match="not ascending ids"):
        pairs_of("layers.0.mlp.experts.gate_up_proj", parts, EXPERTS)
