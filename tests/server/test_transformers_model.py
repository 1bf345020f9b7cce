"""Bases that transformers' own class runs: in mixed batches, as PEFT would, or not at all."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

from lorafleet_adapters.refusal import Refusal
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_server.engine.cache.budget import working_bytes
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.load import check_ranks
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from lorafleet_server.models.transformers import selftest
from lorafleet_server.models.transformers.load import load_transformers_model
from support import models, quantisers
from support.engines import Driver, prompt
from support.models import FEATURES, TOLERANCE, VOCAB

pytestmark = pytest.mark.slow

EXACT = TOLERANCE["float32"]
BATCHED, HYBRID, SEQUENTIAL = "transformers", "transformers-hybrid", "transformers-sequential"
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 24}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6}
LATENT |= {"v_head_dim": 10, "num_key_value_heads": 6, "first_k_dense_replace": 2}
LLAMA4 = {"head_dim": 12, "intermediate_size_mlp": 30, "no_rope_layers": [1, 0]}
# Each is here for one trait: its settings, its second adapter's, and how it should run.
ARCHITECTURES = {
    # Conv1D, learned positions for fewer tokens than a step has, and norms with biases.
    "gpt2": (
        {"max_position_embeddings": 48, "tie_word_embeddings": True},
        {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["ln_1"], "bias": "all"},
        BATCHED,
    ),
    # A window that the self-test is too short to reach, and scaled logits.
    "cohere2": (
        {"sliding_window": 17, "layer_types": ["sliding_attention", "full_attention"]},
        {"use_dora": True, "modules_to_save": ["lm_head", "input_layernorm"]},
        BATCHED,
    ),
    "falcon": ({"new_decoder_architecture": True, "num_kv_heads": 2}, {}, BATCHED),
    "mixtral": (EXPERTS, ON_EXPERTS, BATCHED),
    "deepseek_v3": (LATENT, {}, BATCHED),
    # Sinks, and experts that are transposed and have biases.
    "gpt_oss": (EXPERTS | {"head_dim": 12, "sliding_window": 17}, ON_EXPERTS, HYBRID),
    # Attention in chunks and a scale by position, which both start beyond the self-test.
    "llama4_text": (LLAMA4 | EXPERTS | {"attention_chunk_size": 16, "floor_scale": 16}, {}, HYBRID),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, {}, HYBRID),
    "bloom": ({}, {}, SEQUENTIAL),  # ALiBi, which is made for one sequence
    "openai-gpt": ({}, {}, SEQUENTIAL),  # no cache
}


def start(base, **settings):
    return Driver(base, model_impl="transformers", threads=1, **settings)


def ask_together(driver, oracles, lengths=(37, 9, 22)):
    """The largest error. Prompts of different lengths meet each other's decoding."""
    for folder in filter(None, oracles):
        driver.bring_in(driver.add(folder))
    answers = [
        (driver.submit(prompt(length, length), folder and folder.name, max_tokens=4), oracle)
        for length, (folder, oracle) in zip(lengths, oracles.items(), strict=False)
    ]
    driver.finish()
    return max(answer.distance(oracle) for answer, oracle in answers)


def with_adapters(base, folder, *recipes):
    adapters = [models.make_adapter(base, folder / str(n), **r) for n, r in enumerate(recipes)]
    return {adapter: models.oracle(base, adapter) for adapter in (None, *adapters)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    base = models.make_base(folder / "base")
    return base, with_adapters(base, folder, {}, {"r": 2})


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_two_adapters_and_the_base_share_steps_and_answer_as_peft(family, tmp_path):
    settings, second, implementation = ARCHITECTURES[family]
    base = models.make_base(tmp_path / "base", family=family, **settings)
    first = {"exclude_modules": ["router"]} if family == "llama4_text" else {}
    oracles = with_adapters(base, tmp_path, first, first | {"r": 3} | second)
    driver = start(base, max_num_batched_tokens=60)
    assert driver.engine.model.implementation == implementation
    assert ask_together(driver, oracles) < EXACT


@pytest.mark.parametrize(
    ("family", "dtype"), [("gemma2", "float32"), ("qwen3", "float32"), ("qwen3", "bfloat16")]
)
def test_every_feature_shares_one_batch(family, dtype, tmp_path):
    # Gemma 2 scales its embedding and caps its logits. Qwen3 has biases and norms on its heads.
    base = models.make_base(tmp_path / "base", family=family, vocab_size=VOCAB + 13)
    driver, answers = start(base, dtype=dtype), []
    few = ("saved-norms", "dora-on-both", "grown", "shrunk")
    for name in FEATURES if (family, dtype) == ("qwen3", "float32") else few:
        folder = models.make_adapter(base, tmp_path / name, **FEATURES[name])
        oracle = models.oracle(base, folder, FEATURES[name].get("vocab_size"))
        driver.bring_in(driver.add(folder))
        tokens = [*prompt(0, 14), 5, oracle.config.vocab_size - 1]
        answers.append((name, driver.submit(tokens, name, max_tokens=3), oracle))
    answers.append(("base", driver.submit(prompt(0, 14), max_tokens=3), models.oracle(base)))
    driver.finish()
    assert driver.engine.model.implementation == BATCHED
    for name, answer, oracle in answers:
        assert answer.distance(oracle) < TOLERANCE[dtype], name


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_activations_may_be_in_half_precision_as_on_a_gpu(family, tmp_path):
    settings, _, implementation = ARCHITECTURES[family]
    base = models.make_base(tmp_path / "base", family=family, **settings)
    kernels = ReferenceKernels(torch.device("cpu"), torch.float16)
    kernels.activation_dtype = torch.float16
    model = load_transformers_model(
        locate(str(base)), kernels.device, kernels.dtype, lambda _: kernels
    )
    assert model.implementation == implementation
    oracles = with_adapters(base, tmp_path, {})
    assert ask_together(Driver(base, model), oracles) < TOLERANCE["float16"]


def test_a_fused_linear_takes_the_artifacts_of_our_own_decoder(tmp_path):
    base = models.make_base(tmp_path / "base", family="phi3")
    assert ask_together(start(base), with_adapters(base, tmp_path, {"use_dora": True})) < EXACT


def test_a_mixer_that_forgets_its_state_in_a_chunk_goes_on_token_by_token(tmp_path, monkeypatch):
    monkeypatch.setattr(selftest, "_EXACT", selftest._ROUNDED)  # as on a GPU: too coarse to see it
    base = models.make_base(tmp_path / "base", family="mamba", state_size=4)
    oracles = with_adapters(base, tmp_path, {"target_modules": ["in_proj", "dt_proj"]})
    # The mixer reads `dt_proj.weight`, so PEFT applies that LoRA only once it is merged.
    oracles[tmp_path / "0"] = oracles[tmp_path / "0"].merge_and_unload()
    driver = Driver(base, threads=1, max_num_batched_tokens=16)
    assert driver.engine.model.implementation == HYBRID
    assert ask_together(driver, oracles) < EXACT


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
        | {"factor": 3.0, "original_max_position_embeddings": 24},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_each_sequence_is_rotated_by_its_own_length(rope, tmp_path):
    settings = {"max_position_embeddings": 24, "rope_parameters": rope | {"rope_theta": 1e4}}
    base, answers = models.make_base(tmp_path, **settings), []
    for implementation in ("vllm", "transformers"):
        limits = {"max_model_len": 64, "max_num_batched_tokens": 32}
        driver = Driver(base, model_impl=implementation, threads=1, **limits)
        answers.append([driver.submit(prompt(n, n), max_tokens=6) for n in (40, 5, 22, 30)])
        driver.finish()
    for native, ours in zip(*answers, strict=True):
        assert ours.tokens == native.tokens
        assert ours.logprobs == pytest.approx(native.logprobs, abs=EXACT)


def reversing(forward, self, x):
    return forward(self, x.flip(1)).flip(1)


def reading_weights(forward, self, x):
    return (self.act_fn(x @ self.gate_proj.weight.T) * self.up_proj(x)) @ self.down_proj.weight.T


@pytest.mark.parametrize(
    ("change", "implementation"), [(reversing, SEQUENTIAL), (reading_weights, BATCHED)]
)
def test_a_layer_that_would_misapply_adapters_is_found_at_start_up(
    change, implementation, llama, monkeypatch, caplog
):
    (base, oracles), forward = llama, modeling_llama.LlamaMLP.forward

    def unless_in_peft(self, x):
        return forward(self, x) if hasattr(self.up_proj, "lora_A") else change(forward, self, x)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", unless_in_peft)
    driver = start(base)
    assert driver.engine.model.implementation == implementation
    assert ("SLOW PATH" in caplog.text) == (implementation == SEQUENTIAL)
    assert ask_together(driver, oracles) < EXACT


def test_a_wrapper_that_reads_a_weight_runs_adapter_by_adapter(llama, monkeypatch, tmp_path):
    forward = modeling_llama.LlamaDecoderLayer.forward

    def scaled(self, *args, **kwargs):
        return forward(self, *args, **kwargs) * self.input_layernorm.weight

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", scaled)
    saved = {"modules_to_save": ["input_layernorm"]}
    oracles = with_adapters(llama[0], tmp_path, saved, saved)
    driver = start(llama[0])
    assert driver.engine.model.implementation == BATCHED
    assert ask_together(driver, oracles) < EXACT


def test_new_tokens_are_refused_where_the_class_cannot_take_them(llama, monkeypatch, tmp_path):
    forward = modeling_llama.LlamaForCausalLM.forward

    @functools.wraps(forward)
    def biased(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits += torch.ones(VOCAB)
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", biased)
    driver = start(llama[0])
    grown = driver.add(models.make_adapter(llama[0], tmp_path / "grown", **FEATURES["grown"]))
    error = driver.ask([1], grown).error
    assert isinstance(error, Refusal) and "vocabulary of LlamaForCausalLM" in str(error)
    assert ask_together(driver, llama[1]) < EXACT


def test_weights_are_held_once_and_in_the_chosen_dtype(tmp_path):
    base = models.make_base(tmp_path, family="mixtral", tie_word_embeddings=True, hidden_size=192)
    stored = sum(tensor.numel() for tensor in load_file(base / "model.safetensors").values())
    assert 2 * stored <= start(base, dtype="bfloat16").engine.model.nbytes < 2.5 * stored


def test_the_context_ends_where_the_table_of_positions_does(tmp_path):
    settings = {"is_decoder": True, "max_position_embeddings": 300, "pad_token_id": 258}
    base = models.make_base(tmp_path, family="roberta", **settings)
    driver = Driver(base, threads=1)
    assert driver.engine.limits.max_model_len == 41  # since it counts from after its padding token
    assert driver.ask(prompt(0, 38), max_tokens=3).distance(models.oracle(base)) < EXACT


def test_a_gpu_is_profiled_on_a_step_of_more_tokens_than_there_are_positions(tmp_path):
    base = models.make_base(tmp_path, family="gpt2", max_position_embeddings=48)
    model = Driver(base, threads=1).engine.model
    assert working_bytes(model, EngineSettings(), 200, 48, lambda run: run() or 7) == 7


@pytest.mark.parametrize("kernels", ["flash_attention_2", "someone/code-on-the-hub"])
def test_kernels_that_a_config_names_are_not_loaded(kernels, tmp_path):
    base = models.make_base(tmp_path, family="gpt2")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"attn_implementation": kernels}))
    assert Driver(base, threads=1).engine.model.implementation == BATCHED


def test_a_class_may_rescale_its_weights_in_its_first_call(tmp_path):
    base = models.make_base(tmp_path, family="rwkv", num_hidden_layers=4, rescale_every=1)
    answer = Driver(base, threads=1, dtype="bfloat16").ask(prompt(0, 9), max_tokens=3)
    assert answer.distance(models.oracle(base)) < TOLERANCE["bfloat16"]


def test_a_model_that_looks_ahead_is_refused_by_name(tmp_path):
    base = models.make_base(tmp_path, family="bert", is_decoder=False)
    with pytest.raises(ModelError, match=r"BertLMHeadModel is not supported: .* later tokens"):
        start(base)


@pytest.mark.parametrize(
    ("damage", "message"), [(None, "has no tensor"), (torch.zeros(3), r"has shape \[3\]")]
)
def test_a_weight_that_transformers_would_make_up_is_refused(damage, message, tmp_path):
    base = models.make_base(tmp_path, family="gpt2")
    tensors = load_file(base / "model.safetensors") | {"transformer.ln_f.weight": damage}
    save_file({k: v for k, v in tensors.items() if v is not None}, base / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        start(base)


def test_what_only_our_own_decoder_does_is_refused_by_name(llama, tmp_path):
    gpt2 = models.make_base(tmp_path / "gpt2", family="gpt2")
    with pytest.raises(ModelError, match="GPT2LMHeadModel"):
        Driver(gpt2, model_impl="vllm")
    with pytest.raises(ModelError, match=r"tensor parallelism .*GPT2LMHeadModel"):
        check_ranks(locate(str(gpt2)), 2)
    with pytest.raises(ModelError, match=r"tensor parallelism .* Use --model-impl auto"):
        check_ranks(locate(str(llama[0])), 2, "transformers")
    awq = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "version": "gemm",
        "zero_point": True,
    }
    wide = models.make_base(tmp_path / "wide", hidden_size=96, intermediate_size=64)
    packed, _ = quantisers.by_hand(wide, tmp_path, awq)
    with pytest.raises(ModelError, match=r"awq checkpoints .* Use --model-impl auto"):
        start(packed)
