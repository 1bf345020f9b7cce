"""What of an adapter's tokenizer, templates and generation config goes into its artifact."""

import dataclasses
import itertools
import json
import shutil

import pytest
from pydantic import TypeAdapter
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from lorafleet_adapters import artifact
from lorafleet_adapters.artifact import Text
from lorafleet_adapters.base import BaseDescription, VllmLimits
from lorafleet_adapters.modules import kind
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.storage.store import digest_of
from lorafleet_adapters.text import loader
from lorafleet_adapters.validation.validate import validate
from support import tokenizing
from support.tokenizing import CHATML, Base, adapter

# Made by version 0.1.0 from the same files.
PLAIN = "sha256:84e005a0954f024f008ad626f37457a637c0ed73074678aea885e75ed0faa531"
EXTENDED = "sha256:0086afbd9d5db54ab10ba800ba6dfd73dc97ab5184ee25ac635a31a066727651"
NEWER_FIELDS = ("commit", "identity", "generation_config", "tokenizer")
DEFAULTS = {"do_sample": True, "temperature": 0.6, "eos_token_id": 2}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS))
    return Base(folder, tokenizing.byte_level())


def digest(folder, base):
    artifact.write(validate(folder, base)[0], folder / "artifact")
    return digest_of(folder / "artifact")


def refusal(folder, base):
    with pytest.raises(Refusal) as caught:
        validate(folder, base)
    return caught.value


def copied(base, folder):
    return shutil.copytree(base.folder, adapter(folder), dirs_exist_ok=True)


def as_a_trainer_saves(base, folder):
    tokenizer = AutoTokenizer.from_pretrained(base.folder, padding_side="left", model_max_length=9)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "b c"], padding=True, truncation=True)  # which stays in tokenizer.json
    idle = {"transformers_version": "9", "pad_token_id": 2, "top_p": 1.0, "max_length": 20}
    return adapter(folder, tokenizer, {"generation_config.json": DEFAULTS | idle})


def as_an_older_release_saves(base, folder):
    saved = json.loads((base.folder / "tokenizer.json").read_text())
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    saved["post_processor"] = saved["decoder"] | {"trim_offsets": False}
    saved["decoder"]["use_regex"] = False
    saved["normalizer"] = {"type": "Sequence", "normalizers": []}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    names = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    files = {"tokenizer_config.json": settings, "special_tokens_map.json": names}
    return adapter(folder, None, files | {"tokenizer.json": saved})


def without_settings(base, folder):
    saved = json.loads((base.folder / "tokenizer.json").read_text())
    return adapter(folder, None, {"tokenizer.json": saved})


def extended(base, folder):
    tokenizer = AutoTokenizer.from_pretrained(base.folder)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.add_tokens(["pirate"])
    tokenizer.chat_template = "{{ messages[0].content }}{{ eos_token }}"
    return adapter(folder, tokenizer)


RELEASED = [
    (lambda _, folder: adapter(folder), PLAIN),
    *((save, PLAIN) for save in (copied, as_a_trainer_saves, as_an_older_release_saves)),
    (without_settings, PLAIN),
    (extended, EXTENDED),
]


@pytest.mark.parametrize(("save", "released"), RELEASED)
def test_the_bases_tokenizer_keeps_its_released_digest(plain, tmp_path, save, released):
    folder = save(plain, tmp_path / "a")
    assert digest(folder, plain.description) == released
    assert validate(folder, plain.description)[1].warnings == []


@pytest.mark.parametrize(("save", "released"), RELEASED)
def test_a_released_description_gives_the_released_digest(plain, tmp_path, save, released):
    saved = {k: v for k, v in vars(plain.description).items() if k not in NEWER_FIELDS}
    older = TypeAdapter(BaseDescription).validate_json(json.dumps(saved))
    assert digest(save(plain, tmp_path / "a"), older) == released


def test_a_copy_counts_as_the_bases_where_config_json_chose_another_class(tmp_path):
    base = Base(tmp_path, tokenizing.byte_level(), model_type="qwen2")
    assert base.description.tokenizer["classes"] == ["TokenizersBackend", "Qwen2Tokenizer"]
    files = {"tokenizer.json": json.loads((tmp_path / "tokenizer.json").read_text())}
    assert base.text_of(adapter(tmp_path / "a", tokenizing.byte_level(), files)) == Text()
    theirs = tokenizing.byte_level(corpus=1)
    assert base.serving(adapter(tmp_path / "b", theirs)).encode("a 12") == theirs.encode("a 12")


def test_one_sentencepiece_model_is_one_tokenizer_however_it_was_converted(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenizer.model").write_bytes(tokenizing.sentence_pieces())
    base = Base(tmp_path)
    saved = json.loads(base.tokenizer.vocabulary.fast.to_str())
    ours = saved["model"]["merges"]
    theirs = [p for _, ways in itertools.groupby(ours, "".join) for p in reversed(list(ways))]
    assert theirs != ours
    saved["model"]["merges"], saved["pre_tokenizer"] = theirs, None  # which the class builds anew
    for name, files in (("a", {"tokenizer_config.json": settings}), ("b", {})):
        folder = adapter(tmp_path / name, None, files | {"tokenizer.json": saved})
        assert base.text_of(folder) == Text()


def test_a_setting_counts_though_the_bases_class_would_ignore_it(tmp_path):
    base = Base(tmp_path, tokenizing.llama(), model_type="mistral")
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"legacy": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    base, files = Base(tmp_path, model_type="mistral"), {"tokenizer_config.json": settings}
    settings["legacy"] = True
    folder, text = adapter(tmp_path / "a", tokenizing.llama(), files), "</s>the"
    want = AutoTokenizer.from_pretrained(folder).encode(text)
    assert base.serving(folder).encode(text) == want != base.tokenizer.encode(text)


def test_transformers_loads_no_copy_of_the_bases_files_and_others_once(
    plain, tmp_path, monkeypatch
):
    plain.text_of(as_a_trainer_saves(plain, tmp_path / "first"))
    monkeypatch.setattr(loader, "_workers", None)
    for folder in (copied(plain, tmp_path / "copy"), as_a_trainer_saves(plain, tmp_path / "again")):
        (folder / "chat_template.jinja").write_text("{{ messages }}")
        assert plain.text_of(folder) == Text(chat_template="{{ messages }}")


FLAG = "{{ messages }}{{ pad_token }}{{ sep_token }}"


@pytest.mark.parametrize("template", [CHATML, FLAG, ""], ids=["the base's", "the flag's", "none"])
def test_the_chat_template_flag_changes_no_artifact(plain, tmp_path, template):
    flagged, named = Base(plain.folder, flag=FLAG), {"pad_token": "</s>", "sep_token": "<|spare|>"}
    files = {"chat_template.jinja": template, "special_tokens_map.json": named}
    folder = adapter(tmp_path / "a", None, files)
    assert flagged.text_of(folder) == plain.text_of(folder)
    assert flagged.serving(folder).template.render([]).endswith("<|spare|>")


def test_pods_that_make_other_prompts_have_another_identity(plain, tmp_path):
    def differing(name, tokenizer, flag=None, **defaults):
        (folder := tmp_path / name).mkdir()
        (folder / "generation_config.json").write_text(json.dumps(DEFAULTS | defaults))
        identity = Base(folder, tokenizer, flag).description.identity
        return [part for part in identity if identity[part] != plain.description.identity[part]]

    same, with_tools = tokenizing.byte_level(), tokenizing.byte_level()
    with_tools.chat_template = {"default": CHATML, "tool_use": "{{ tools }}"}
    assert differing("same", same, CHATML + "\n", transformers_version="9") == []
    assert differing("retrained", tokenizing.byte_level(corpus=1)) == ["tokenizer"]
    assert differing("flag", same, " " + CHATML) == differing("t", with_tools) == ["chat template"]
    assert differing("hot", same, temperature=2) == ["generation config"]


def test_an_adapters_generation_config_lies_on_top_of_the_bases(plain, tmp_path):
    own = {"do_sample": True, "temperature": 1.0, "suppress_tokens": [7], "use_cache": False}
    folder = adapter(tmp_path / "a", None, {"generation_config.json": own})
    assert plain.text_of(folder).generation_config == {"temperature": 1.0, "suppress_tokens": [7]}
    assert plain.serving(folder).defaults == DEFAULTS | {"temperature": 1.0, "suppress_tokens": [7]}
    assert plain.tokenizer.defaults == DEFAULTS


def test_settings_without_a_vocabulary_change_the_bases_tokenizer(plain, tmp_path):
    stripping = {"content": "<|im_end|>", "special": True, "rstrip": True}
    settings = {"add_bos_token": True, "added_tokens_decoder": {"4": stripping}}
    ours = plain.serving(adapter(tmp_path / "a", None, {"tokenizer_config.json": settings}))
    assert ours.encode("<|im_end|>  ") == [1, 4]


def test_a_smaller_tokenizer_is_served_only_with_an_embedding_of_its_own(plain, tmp_path):
    small = tokenizing.byte_level(size=300)
    found = refusal(adapter(tmp_path / "a", small), plain.description)
    assert found.reason == Reason.BASE_MODEL_MISMATCH
    ours = plain.serving(adapter(tmp_path / "b", small, modules_to_save=["embed_tokens"]))
    assert ours.encode("the option") == small.encode("the option")


def test_settings_lead_transformers_to_no_other_file(plain, tmp_path):
    tokenizing.llama(corpus=1).save_pretrained(tmp_path / "private")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    private = "../" * 9 + str(tmp_path / "private" / "tokenizer.json")
    texts = []
    for name, more in (("a", {}), ("b", {"tokenizer_file": private})):
        files = {"tokenizer_config.json": settings, "special_tokens_map.json": more}
        texts.append(plain.text_of(adapter(tmp_path / name, tokenizing.llama(), files)))
    assert texts[0] == texts[1]


REMOTE = {"tokenizer_class": "MyTokenizer", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}


@pytest.mark.parametrize(
    ("retrained", "files", "words"),
    [
        (False, {"tokenizer_config.json": {"split_special_tokens": True}}, "no vocabulary"),
        (False, {"tokenizer_config.json": {"sanitize_control_tokens": True}}, "sanitize"),
        (False, {"tokenizer_config.json": {"chat_template": [1]}}, "not as transformers writes"),
        (False, {"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}}, "no tokenizer.json"),
        (False, {"tokenizer.model": "junk"}, "not a SentencePiece model"),
        (False, {"added_tokens.json": {"é" * 513: 400}}, "1,024 bytes"),
        (False, {"generation_config.json": {"suppress_tokens": [7] * 99_999}}, "262,144 bytes"),
        (True, {"tokenizer_config.json": REMOTE}, "Python code"),
        (True, {"tokenizer_config.json": {"tokenizer_class": "ByT5Tokenizer"}}, "Python code"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused(plain, tmp_path, retrained, files, words):
    folder = adapter(tmp_path / "a", retrained and tokenizing.byte_level(corpus=1), files)
    assert words in refusal(folder, plain.description).message


@pytest.mark.slow
def test_a_tokenizer_that_takes_too_much_on_a_simple_text_is_refused(plain, tmp_path, monkeypatch):
    bomb = tokenizing.byte_level()
    bomb.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("q", "qq")] * 40)
    monkeypatch.setattr(loader, "SECONDS", 0.3)
    assert refusal(adapter(tmp_path / "a", bomb), plain.description).reason == Reason.TOO_LARGE


def test_a_vllm_pool_refuses_whatever_differs(plain, tmp_path):
    limits = VllmLimits(8, [kind("layers.0.self_attn.q_proj")])
    pool = dataclasses.replace(plain.description, vllm=limits)
    stripping, with_tools = tokenizing.byte_level(), tokenizing.byte_level()
    stripping.add_tokens([AddedToken("<|im_end|>", rstrip=True, special=True)])
    with_tools.chat_template = {"default": CHATML, "tool_use": "{{ tools }}" + CHATML}
    for words, tokenizer, files in [
        ("a tokenizer", tokenizing.byte_level(corpus=1), {}),
        ("added tokens", stripping, {}),
        ("chat template", with_tools, {}),
        ("BOS", None, {"tokenizer_config.json": {"add_bos_token": True}}),
        ("top_k", None, {"generation_config.json": {"top_k": 3}}),
    ]:
        assert words in refusal(adapter(tmp_path / words, tokenizer, files), pool).message
    assert validate(as_a_trainer_saves(plain, tmp_path / "a"), pool)[0].text == Text()
