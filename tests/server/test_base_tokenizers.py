"""Bases' tokenizers and configs as they are published: each is served exactly, or refused."""

import json

import pytest
import transformers
from transformers import AutoTokenizer, GenerationConfig

from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.request import Constraint
from lorafleet_server.text.structured.matcher import GrammarMatcher
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import tokenizing

TEXT = "the option, unusually,  isn't é 漢 😀\n12 values."
LETTERS = "abcdefghijklmnopqrstuvwxyz,.'0123456789"


def write(folder, model_type, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | config))
    return folder


def merges(folder):
    """GPT-2's files."""
    marks = ["<|endoftext|>"]
    tokenizing.byte_level(marks=marks).backend_tokenizer.model.save(str(folder))


def word_pieces(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *LETTERS]
    (folder / "vocab.txt").write_text("\n".join([*words, *(f"##{c}" for c in LETTERS)]))


def word_ends(folder):
    """The first GPT's files, where a token says that a space comes after it."""
    pieces = ["<unk>", *LETTERS, *(f"{c}</w>" for c in LETTERS), "th"]
    (folder / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\nt h\n")


@pytest.mark.parametrize(
    ("model_type", "files"),
    [("gpt2", merges), ("opt", merges), ("gpt_neox", merges), ("bert", word_pieces)],
)
def test_a_base_with_no_tokenizer_json_encodes_and_decodes_as_transformers(
    tmp_path, model_type, files
):
    files(write(tmp_path, model_type))
    ours, theirs = Tokenizer.for_serving(tmp_path, None), AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.encode(TEXT)
    assert ours.encode(TEXT) == ids and len(set(ids)) > 10
    assert ours.decode(ids) == theirs.decode(ids, True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    ("model_type", "files", "words"),
    [
        ("gpt2", None, "no tokenizer.json, or other vocabulary that a GPT2Tokenizer reads"),
        ("ctrl", None, "no tokenizer.json"),
        ("ctrl", word_ends, "CTRLTokenizer, which transformers runs in Python"),
        ("openai-gpt", word_ends, "OpenAIGPTTokenizer's text cannot be streamed exactly"),
    ],
)
def test_a_tokenizer_that_cannot_be_served_exactly_is_refused_by_name(
    tmp_path, model_type, files, words
):
    if files:
        files(tmp_path)
    with pytest.raises(ModelError, match=f"(?s){words}.*--tokenizer"):
        Tokenizer.for_serving(write(tmp_path, model_type), None)


def test_a_class_that_edits_texts_in_python_is_refused(tmp_path, monkeypatch):
    encode = transformers.GPT2Tokenizer._encode_plus

    def lowering(self, text, *arguments, **options):
        return encode(self, text.lower(), *arguments, **options)

    monkeypatch.setattr(transformers.GPT2Tokenizer, "_encode_plus", lowering)
    merges(write(tmp_path, "gpt2"))
    with pytest.raises(ModelError, match="GPT2Tokenizer changes a text"):
        Tokenizer.for_serving(tmp_path, None)


@pytest.mark.parametrize("nest", ["text_config", "decoder"])
def test_without_a_generation_config_the_defaults_may_be_nested(tmp_path, nest):
    inner = {"eos_token_id": [7, 9], "repetition_penalty": 1.3, "top_k": 3}
    merges(write(tmp_path, "gpt2", eos_token_id=None, top_k=5, **{nest: inner}))
    ours = Tokenizer.for_serving(tmp_path, None)
    theirs = GenerationConfig.from_model_config(json.loads((tmp_path / "config.json").read_text()))
    assert {name: ours.defaults[name] for name in inner} == {n: getattr(theirs, n) for n in inner}
    assert ours.stop_tokens == {0, 7, 9}


def test_an_end_token_of_minus_one_is_none(tmp_path):
    merges(write(tmp_path, "gpt2", eos_token_id=-1))
    assert Tokenizer.for_serving(tmp_path, None).stop_tokens == {0}


@pytest.mark.parametrize("rows", [tokenizing.SIZE - 100, tokenizing.SIZE + 100])
def test_a_grammar_allows_only_tokens_that_both_the_head_and_the_tokenizer_have(tmp_path, rows):
    merges(write(tmp_path, "gpt2", eos_token_id=50256))  # the default, whatever the vocabulary
    ours = Tokenizer.for_serving(tmp_path, None)
    mask = GrammarMatcher.compile(Constraint("regex", "(?s).*", "regex"), ours, rows).mask()
    assert int.from_bytes(mask, "little").bit_length() == min(rows, tokenizing.SIZE)
    assert ours.decode([*ours.encode("a"), tokenizing.SIZE + 50]) == "a"
