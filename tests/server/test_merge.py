"""A merged model, loaded by transformers alone, against PEFT on the base."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from lorafleet import cli
from lorafleet_adapters import artifact
from lorafleet_adapters.validation.validate import validate
from lorafleet_server.merging import merge
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.request import Chat
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import chatglm, expert_layouts, models, modern_models, quantisers, tokenizing
from support.engines import Driver, description, prompt

pytestmark = pytest.mark.slow

EXACT = models.TOLERANCE["float32"]


def merged(base, adapter):
    output, path = adapter.with_suffix(".merged"), adapter.with_suffix(".artifact")
    output.mkdir()
    artifact.write(validate(adapter, description(base))[0], path)
    merge.merge(locate(str(base)), Tokenizer(base, None), path, "float32", output)
    return output


@torch.no_grad()
def distance(folder, oracle):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    ids = torch.tensor([[*prompt(0, 30), 5, 200, model.config.vocab_size - 1]])
    return (model(input_ids=ids).logits - oracle(input_ids=ids).logits).abs().max()


@pytest.mark.parametrize("tied", [False, True])
def test_every_feature_merges(tied, tmp_path):
    base = models.make_base(tmp_path / "base", family="qwen3", tie_word_embeddings=tied)
    for name, lora in models.FEATURES.items():
        adapter = models.make_adapter(base, tmp_path / name, **lora)
        oracle = models.oracle(base, adapter, lora.get("vocab_size"))
        assert distance(merged(base, adapter), oracle) < EXACT, name


@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family_merges_into_shards_of_its_own_layout(family, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "SHARD_BYTES", 100_000)
    base = models.make_base(tmp_path / "base", family=family)
    adapter = models.make_adapter(base, tmp_path / "a", use_dora=True, modules_to_save=["norm"])
    output = merged(base, adapter)
    assert distance(output, models.oracle(base, adapter)) < EXACT
    assert len(list(output.glob("*.safetensors"))) > 2
    assert locate(str(output)).config.tied_head == family.startswith("gemma")


@pytest.mark.parametrize("name", ["gemma4-edge", "glm4-moe", "qwen3-vl-moe", "qwen3.5-moe"])
def test_a_family_that_its_class_describes_merges_every_tensor(name, tmp_path):
    base = modern_models.make_base(tmp_path, name)
    for adapter, oracle in (base.lora_on_every_matrix(), base.copy_of_everything()):
        assert distance(merged(base.folder, adapter), oracle) < EXACT, adapter.name


def test_a_4_bit_base_is_dequantised(tmp_path):
    base = models.make_base(tmp_path / "base", **quantisers.SHAPES)
    packed, dense = quantisers.by_hand(base, tmp_path, {"quant_method": "awq", "group_size": 32})
    adapter = models.make_adapter(dense, tmp_path / "a")
    assert distance(merged(packed, adapter), models.oracle(dense, adapter)) < EXACT


@pytest.mark.parametrize(
    ("family", "quantise"),
    [
        ("gpt_oss", quantisers.as_gpt_oss),
        ("mixtral", functools.partial(quantisers.with_transformers_fp8, block=(16, 32))),
    ],
)
def test_quantised_experts_are_dequantised_and_saved_under_their_keys(family, quantise, tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "num_local_experts": 4, "intermediate_size": 32}
    base = models.make_base(tmp_path / "base", family=family, num_experts_per_tok=2, **sizes)
    packed, dense = quantise(base, tmp_path)
    pieces = expert_layouts.pieces(oracle := models.oracle(dense), shared=True)
    output = merged(packed, expert_layouts.save(tmp_path / "a", expert_layouts.three_d(pieces)))
    assert distance(output, expert_layouts.merged_by_hand(oracle, pieces)) < EXACT
    (shard,) = output.glob("*.safetensors")
    assert models.load_file(shard).keys() == models.load_file(base / quantisers.FILE).keys()


def test_chatglm3_becomes_a_glm_model_that_keeps_its_tokenizer(tmp_path):
    glm, own = chatglm.make_base(tmp_path)
    plain, fused = chatglm.make_adapter(glm, tmp_path)
    output, oracle = merged(own, fused), models.oracle(glm, plain)
    assert distance(output, oracle) < EXACT
    assert Driver(output).ask(prompt(0, 9)).distance(oracle) < EXACT
    hello = [{"role": "user", "content": "hello"}]
    assert Tokenizer(output, None).encode_prompt(Chat(messages=hello)) == Tokenizer(
        own, None
    ).encode_prompt(Chat(messages=hello))


def test_a_renamed_token_stays_renamed_and_all_files_are_as_readable(base, adapters, tmp_path):
    renaming = {"added_tokens.json": '{"<|im_end|>": 257}'}
    output = merged(base, models.edited(adapters["plain"], tmp_path / "a", files=renaming))
    tokenizer = AutoTokenizer.from_pretrained(output)
    assert (len(tokenizer), tokenizer.encode("<|im_end|>")) == (models.VOCAB, [257])
    assert len({path.stat().st_mode for path in output.iterdir()}) == 1


def test_a_smaller_retrained_vocabulary_merges_with_its_tokenizer_and_defaults(tmp_path):
    base = models.make_base(tmp_path / "base", vocab_size=400, pad_token_id=399)
    tokenizing.byte_level().save_pretrained(base)
    theirs, both = tokenizing.byte_level(corpus=1, size=300), ["embed_tokens", "lm_head"]
    model = AutoModelForCausalLM.from_pretrained(base, pad_token_id=None)
    model.resize_token_embeddings(300)
    adapter = models.make_adapter(model, tmp_path / "a", modules_to_save=both)
    theirs.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"suppress_tokens": [7]}')
    output, text = merged(base, adapter), "a sequence of lines"
    models.set_config(base, pad_token_id=None)
    assert distance(output, models.oracle(base, adapter, 300)) < EXACT
    assert AutoTokenizer.from_pretrained(output).encode(text) == theirs.encode(text)
    defaults = GenerationConfig.from_pretrained(output)
    assert defaults.suppress_tokens == [7] and theirs.eos_token_id in defaults.eos_token_id


def run(adapter, output, *options):
    return CliRunner().invoke(cli.app, ["merge", str(adapter), "--output", str(output), *options])


def test_the_command_writes_the_adapters_tokens_template_and_stop_token(base, tmp_path):
    adapter, theirs = models.make_chatty_adapter(base, tmp_path / "a")
    assert run(adapter, tmp_path / "new" / "out").exit_code == 0
    (output,) = (tmp_path / "new").iterdir()
    assert distance(output, models.oracle(base, adapter, len(theirs))) < EXACT
    ours, messages = AutoTokenizer.from_pretrained(output), [{"role": "user", "content": "pirate"}]
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(messages)
    assert GenerationConfig.from_pretrained(output).eos_token_id == [
        models.EOS,
        theirs.eos_token_id,
    ]


def test_a_refusal_leaves_nothing_behind_and_nothing_is_overwritten(base, adapters, tmp_path):
    biased = models.make_adapter(base, tmp_path / "a", lora_bias=True)
    huge = models.edited(adapters["plain"], tmp_path / "b", config={"lora_alpha": 1e9})
    for adapter, output, words in (
        (biased, tmp_path / "out", "no bias to take it"),
        (huge, tmp_path / "out", "wider --dtype"),
        (adapters["plain"], biased, "is there already"),
    ):
        result = run(adapter, output, "--dtype", "float16")
        assert result.exit_code == 1 and words in result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
