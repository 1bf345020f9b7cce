"""Adapters for bases with no native family: read, merged, and compared with PEFT."""

import dataclasses
import functools
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorafleet.adapter_tools.bases import description_of
from lorafleet_adapters import artifact
from lorafleet_adapters.base import BaseDescription, VllmLimits
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.validation.validate import validate
from lorafleet_fleet.admin.messages import Base
from lorafleet_server.merging.merge import merge
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from lorafleet_server.sidecar.architecture import describe_any
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import engines, models
from support.engines import digest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

EXPERTS, RANK = 3, 4
_MOE = {"num_experts_per_tok": 2, "head_dim": 12, "max_position_embeddings": 64}
BASES = {
    "gpt2": {"tie_word_embeddings": True, "max_position_embeddings": 72},  # so wpe is square
    "gpt_neox": {},
    "bloom": {"tie_word_embeddings": True},
    "phi": {},  # whose head has a bias
    "qwen3_moe": _MOE | {"num_experts": EXPERTS, "moe_intermediate_size": 20},
    "mixtral": _MOE | {"num_local_experts": EXPERTS, "intermediate_size": 36},  # square gate_up
    "gpt_oss": _MOE | {"num_local_experts": EXPERTS, "intermediate_size": 72},  # transposed
    "llama": {"hidden_act": "relu"},  # which our decoder lacks
}
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"target_modules": ["o_proj"], "target_parameters": STACKED}
CASES = {
    "transposed layers": ("gpt2", {"use_dora": True, "bias": "all"}),
    "tables": ("gpt2", {"target_modules": ["wte", "wpe"], "ensure_weight_tying": True}),
    "saved modules": ("gpt2", {"modules_to_save": ["attn.c_proj", "ln_1", "wpe", "wte"]}),
    "tied tokens": ("gpt2", {"trainable_token_indices": [7, 5]}),
    "grown": ("gpt2", {"vocab_size": 280, "modules_to_save": ["wte", "lm_head"]}),
    "weights as parameters": (
        "gpt2",
        {"target_modules": [], "target_parameters": ["attn.c_proj.weight", "wpe.weight"]},
    ),
    "names like ChatGLM's": ("bloom", {"rank_pattern": {"dense_h_to_4h": 2}, "lora_bias": True}),
    "a head's bias": ("phi", {"vocab_size": 280, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "all-linear takes experts and router": ("qwen3_moe", {"use_rslora": True}),
    "square experts": ("mixtral", {}),
    "the inner parameter alone": ("qwen3_moe", ON_EXPERTS | {"target_parameters": STACKED[:1]}),
    "patterns": (
        "qwen3_moe",
        ON_EXPERTS | {"rank_pattern": {STACKED[1]: 2}, "alpha_pattern": {r"1\..*up_proj": 3}},
    ),
    "transposed experts": ("gpt_oss", ON_EXPERTS | {"bias": "all"}),
    "saved experts": ("gpt_oss", {"modules_to_save": ["experts", "router"]}),
    "a native family's near miss": ("llama", {"target_parameters": ["embed_tokens.weight"]}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Gives a base's folder and its description, made once."""

    @functools.cache
    def make(family):
        folder = models.make_base(tmp_path_factory.mktemp(family), family=family, **BASES[family])
        return folder, engines.description(folder)

    return make


@pytest.fixture(scope="module")
def stacked(bases, tmp_path_factory):
    return models.make_adapter(bases("qwen3_moe")[0], tmp_path_factory.mktemp("a"), **ON_EXPERTS)


def refusal(adapter, described):
    with pytest.raises(Refusal) as caught:
        validate(adapter, described)
    return caught.value


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_merged_artifact_answers_as_peft(case, bases, tmp_path):
    family, lora = CASES[case]
    base, described = bases(family)
    adapter = models.make_adapter(base, tmp_path / "a", **lora)
    contents, summary = validate(adapter, described)
    artifact.write(contents, tmp_path / "artifact")
    (output := tmp_path / "merged").mkdir()
    merge(locate(str(base)), Tokenizer(base, None), tmp_path / "artifact", "float32", output)
    ours, report = AutoModelForCausalLM.from_pretrained(
        output, attn_implementation="eager", output_loading_info=True
    )
    oracle = models.oracle(base, adapter, lora.get("vocab_size"))
    ids = torch.tensor([[*range(40, 60), 5, 7, oracle.config.vocab_size - 1]])
    distance = (ours(input_ids=ids).logits - oracle(input_ids=ids).logits).abs().max()
    assert distance < models.TOLERANCE["float32"] and not any(report.values())
    assert [warning for warning in summary.warnings if "new rows" not in warning] == []


def test_a_native_family_takes_target_parameters_on_a_weight(base, described, tmp_path):
    lora = {"target_parameters": ["q_proj.weight"], "rank_pattern": {"q_proj.weight": 2}}
    adapter = models.make_adapter(base, tmp_path / "a", target_modules=["v_proj"], **lora)
    driver = engines.Driver(base)
    answer = driver.ask(engines.prompt(0, 9), driver.add(adapter))
    assert answer.distance(models.oracle(base, adapter)) < models.TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("family", "lora", "now", "before", "config"),
    [
        (
            "gpt_neox",
            {"target_modules": ["dense", "lm_head"]},
            "lm_head",
            "embed_out",
            {"target_modules": ["dense", "embed_out"]},
        ),
        (
            "mixtral",
            {"target_modules": ["q_proj"], "target_parameters": ["gate.weight"]},
            ".mlp.",
            ".block_sparse_moe.",
            {"target_modules": ["q_proj", "gate"], "target_parameters": None},
        ),
    ],
)
def test_the_names_of_transformers_4_give_the_same_artifact(
    family, lora, now, before, config, bases, tmp_path
):
    base, described = bases(family)
    adapter = models.make_adapter(base, tmp_path / "a", **lora)
    renamed = models.edited(
        adapter, tmp_path / "b", config, lambda t: {k.replace(now, before): t[k] for k in t}
    )
    assert digest(renamed, described) == digest(adapter, described)


def fewer_experts(tensors):
    rows = slice(2 * RANK)
    cut = {k: t[rows] if "lora_A" in k else t[:, rows] for k, t in tensors.items()}
    return {key: tensor.contiguous() for key, tensor in cut.items()}


UNSUPPORTED, INVALID = Reason.UNSUPPORTED_FEATURE, Reason.INVALID_ADAPTER


@pytest.mark.parametrize(
    ("edit", "reason", "words"),
    [
        ({"config": {"target_parameters": None}}, INVALID, "does not name"),
        ({"config": {"target_parameters": STACKED[1:]}}, INVALID, "does not name"),
        ({"config": {"rank_pattern": {"down_proj": 5}}}, INVALID, "no multiple"),
        ({"tensors": fewer_experts}, Reason.BASE_MODEL_MISMATCH, "has 2 experts"),
    ],
)
def test_experts_that_could_be_misread_are_refused(edit, reason, words, stacked, bases, tmp_path):
    found = refusal(models.edited(stacked, tmp_path / "a", **edit), bases("qwen3_moe")[1])
    assert found.reason == reason and words in found.message


def test_unsloths_mark_for_pefts_layout_changes_nothing(stacked, bases, tmp_path):
    marks = {"lora_B_layout": "rank_major", "unsloth_fused_expert_lora": {"version": 1}}
    marked, described = models.edited(stacked, tmp_path / "a", marks), bases("qwen3_moe")[1]
    assert digest(marked, described) == digest(stacked, described)


def test_experts_are_refused_by_a_dense_base_and_by_vllm(stacked, bases, described):
    assert refusal(stacked, described).reason == Reason.BASE_MODEL_MISMATCH
    pool = describe_any(str(bases("qwen3_moe")[0]), "base")
    found = refusal(stacked, dataclasses.replace(pool, vllm=VllmLimits(16, [])))
    assert found.reason == UNSUPPORTED and "not served through vLLM" in found.message


def test_the_new_fields_move_no_hash_of_a_base_that_does_not_use_them(bases):
    plain = BaseDescription("a", "b", "c", {}, {}, [], True, 1, False, {}, {}, {}, [])
    assert Base.of(plain, [], None).whole_hash == "6901f760afd0b232"  # as before they were added
    pool = describe_any(str(bases("gpt2")[0]), "base")
    assert pool.paths.keys() == {*pool.linears, *pool.other_weights}
    assert not (pool.parameters or pool.transposed or pool.aliases)


def test_a_tied_head_that_peft_drops_on_loading_is_served_as_trained(bases, tmp_path):
    base, described = bases("gpt2")
    lora = {"target_modules": ["lm_head"], "ensure_weight_tying": True}
    contents, _ = validate(models.make_adapter(base, tmp_path / "a", **lora), described)
    head, embedding = contents.modules["lm_head"], contents.modules["embed_tokens"]
    assert (head[artifact.LOW_RANK_A] == embedding[artifact.LOW_RANK_B].T).all()
    assert contents.scales == {"lm_head": 2.0, "embed_tokens": 2.0}


def test_dora_on_a_position_embedding_is_refused(bases, tmp_path):
    base, described = bases("gpt2")
    adapter = models.make_adapter(base, tmp_path / "a", target_modules=["wpe"], use_dora=True)
    assert "wpe is not a linear layer" in refusal(adapter, described).message


def test_the_config_alone_gives_the_same_artifact(stacked, bases, tmp_path):
    base, described = bases("qwen3_moe")
    bare = shutil.copytree(base, tmp_path / "b", ignore=shutil.ignore_patterns("*.safetensors"))
    assert digest(stacked, description_of(str(bare), None)) == digest(stacked, described)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "not a causal"),
        ({"model_type": "home-made", "auto_map": {"AutoConfig": "a.B"}}, "without remote code"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with fp8"),
    ],
)
def test_a_base_that_no_class_can_run_is_refused_by_name(change, words, bases, tmp_path):
    models.set_config(shutil.copytree(bases("gpt2")[0], tmp_path / "b"), **change)
    with pytest.raises(ModelError, match=words):
        locate(str(tmp_path / "b"))
