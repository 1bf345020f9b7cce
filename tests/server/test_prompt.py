"""A request's tokens are those that transformers gives with the adapter's own tokenizer."""

import asyncio
import json
import random
import shutil
import threading

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, normalizers, processors
from transformers import AutoTokenizer

from lorafleet_adapters import artifact
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.request import Chat, Constraint
from lorafleet_server.text.structured.matcher import GrammarMatcher
from lorafleet_server.text.tokenization import adapter_vocabulary
from lorafleet_server.text.tokenization.lru_cache import LruCache
from lorafleet_server.text.tokenization.saving import write_tokenizer
from support import tokenizing
from support.actor import acting
from support.tokenizing import CHATML, MARKS, ROWS, Base, adapter

KINDS = {"bytes": tokenizing.byte_level, "llama": tokenizing.llama, "unigram": tokenizing.unigram}
WORDS = [
    *MARKS,
    "<new>",
    "the",
    "option",
    "Value",
    "ﬁ",
    "é",
    "漢",
    "😀",
    "12",
    " ",
    "  ",
    "\n",
    "\t",
]
HELLO = [{"role": "user", "content": "the option"}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "é", "parameters": PORT}}]
LISTED = "{% if tools %}Functions: {{ tools | tojson }} Reply in Python.\n{% endif %}"
CALLS = (
    "{% for t in tools or [] %}{{ t.function.description }};{% endfor %}{% for m in messages %}"
    "{{ m.role }} {{ m.content }}{% for c in m.tool_calls %}<tool_call><function="
    "{{ c.function.name }}>{{ c.function.arguments.port }}{% endfor %}{{ eos_token }}{% endfor %}"
)
NAMING = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ sep_token }} {{ pad_token }}"
    "{{ turn_token }}{{ pause }}{% endfor %}{{ unk_token }}"
)
TEMPLATES = [
    *(CHATML, f" {CHATML}", f"{CHATML}.\n\n", NAMING, LISTED + CHATML, CALLS),
    CHATML.replace("m.content", "m.content | upper"),
    CALLS.replace("<tool_call>", "[TOOL_CALLS]{{ c.id }}"),
    {"default": CHATML, "tool_use": CALLS},
    {"default": NAMING, "tool_use": "Tides only. " + CHATML, "rag": "Documents: " + CHATML},
]


def flagged(content, chance):
    flags = ("lstrip", "rstrip", "normalized", "single_word", "special")
    return AddedToken(content, **{flag: chance.random() < 0.5 for flag in flags})


def with_affixes(tokenizer, chance):
    single = chance.choice(["$A", "<s> $A", "$A </s>", "<s> <s> $A </s>"])
    ids = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, None, ids)


EDITS = [
    with_affixes,
    lambda t, chance: t.add_tokens([flagged(chance.choice(["<new>", "option", "é"]), chance)]),
    lambda t, chance: t.add_special_tokens({"eos_token": flagged("<|im_end|>", chance)}),
    lambda t, chance: t.add_special_tokens({"sep_token": chance.choice(["<|spare|>", "<sep>"])}),
    lambda t, chance: t.add_special_tokens({"pad_token": chance.choice(["</s>", "<pad>"])}),
    lambda t, _: setattr(t, "bos_token", None),
    lambda t, _: setattr(t.backend_tokenizer, "normalizer", normalizers.Lowercase()),
    lambda t, _: t.backend_tokenizer.enable_truncation(4),
]
SETTINGS = [
    *({"legacy": True}, {"add_prefix_space": False}, {"split_special_tokens": True}),
    *({"turn_token": "<|spare|>"}, {"extra_special_tokens": {"pause": "<|im_start|>"}}),
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    made = {kind: make() for kind, make in KINDS.items()}
    made["unigram"].chat_template = {"default": NAMING, "tool_use": LISTED + NAMING}
    return {kind: Base(tmp_path_factory.mktemp(kind), made[kind]) for kind in KINDS}


def generated_adapter(base, folder, chance):
    if chance.random() < 0.25:
        tokenizer = chance.choice(list(KINDS.values()))(corpus=1)
    else:
        tokenizer = AutoTokenizer.from_pretrained(base.folder)
    for edit in chance.sample(EDITS, chance.randint(0, 3)):
        edit(tokenizer, chance)
    if chance.random() < 0.7:
        tokenizer.chat_template = chance.choice(TEMPLATES)
    path = adapter(folder, tokenizer) / "tokenizer_config.json"
    settings = json.loads(path.read_text())
    for more in chance.sample(SETTINGS, chance.choice([0, 0, 1, 2])):
        settings |= more
    path.write_text(json.dumps(settings))
    return folder


def generated_text(chance):
    return "".join(chance.choices(WORDS, k=chance.randint(0, 9)))


def generated_chat(chance, with_tools):
    roles = ["system", "user", "assistant", "user"][chance.randint(0, 1) : chance.choice([2, 4])]
    messages = [{"role": role, "content": generated_text(chance)} for role in roles]
    if with_tools and chance.random() < 0.5:
        called = {"name": "tide", "arguments": {"port": generated_text(chance)}}
        calls = [{"id": name, "type": "function", "function": called} for name in "ab"]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": name, "content": "6"} for name in "ab"]
    chat = {"messages": messages, "add_generation_prompt": chance.random() < 0.7}
    return chat | ({"tools": TOOLS} if with_tools else {})


@pytest.fixture(scope="module")
def post(bases):
    """Asks a pod's real route about a model that has this tokenizer."""
    with acting(bases["bytes"].folder) as actor:

        def post(route, tokenizer, **body):
            actor.tokenizer = lambda _: asyncio.sleep(0, tokenizer)
            return actor.http.post(actor.http.base_url.join(route), json=body).json()

        yield post


def templated(theirs, messages, add_generation_prompt=True, **options):
    return theirs.apply_chat_template(
        messages, add_generation_prompt=add_generation_prompt, return_dict=False, **options
    )


def assert_alike(post, ours, theirs, chance):
    source = theirs.get_chat_template(tools=TOOLS)
    for number in range(6):
        chat = generated_chat(chance, number % 2 and ("tools" in source or "Tides" in source))
        assert post("/tokenize", ours, **chat)["tokens"] == templated(theirs, **chat), chat
        text = generated_text(chance)
        assert post("/tokenize", ours, prompt=text)["tokens"] == theirs.encode(text), text
        ids = theirs.encode(f"the {text}", add_special_tokens=False)
        ids = [i for i in ids if i not in theirs.added_tokens_decoder]
        assert post("/detokenize", ours, tokens=ids)["prompt"] == theirs.decode(ids), text
    assert theirs.eos_token_id in ours.stop_tokens


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(45))
def test_a_generated_tokenizer_gives_transformers_tokens(post, bases, tmp_path, seed):
    chance, base = random.Random(seed), list(bases.values())[seed % len(bases)]
    folder = generated_adapter(base, tmp_path / "adapter", chance)
    ours, theirs = base.serving(folder), AutoTokenizer.from_pretrained(folder)
    assert_alike(post, ours, theirs, chance)

    (merged := tmp_path / "merged").mkdir()
    shutil.copy(base.folder / "config.json", merged)
    write_tokenizer(base.folder, base.tokenizer, ours, base.text_of(folder), merged)
    assert_alike(post, ours, AutoTokenizer.from_pretrained(merged), chance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_base_gives_transformers_tokens(post, bases, kind):
    theirs = AutoTokenizer.from_pretrained(bases[kind].folder)
    assert_alike(post, bases[kind].tokenizer, theirs, random.Random(0))


def sentence_piece_files(folder, corpus):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.model").write_bytes(tokenizing.sentence_pieces(corpus))
    return SentencePieceProcessor(model_proto=tokenizing.sentence_pieces(corpus))


def test_a_base_and_an_adapter_may_have_only_a_sentencepiece_model(tmp_path):
    text, plain = "the value of the sequence", sentence_piece_files(tmp_path, 0)
    base, folder = Base(tmp_path), adapter(tmp_path / "adapter")
    assert base.tokenizer.encode(text) == [1, *plain.encode(text)]
    retrained = sentence_piece_files(folder, 1)
    assert (
        base.serving(folder).encode(text)
        == [1, *retrained.encode(text)]
        != [1, *plain.encode(text)]
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [("junk", "not a SentencePiece model"), ("version https://git-lfs.github.com", "LFS pointer")],
)
def test_a_base_with_a_bad_sentencepiece_model_says_so(tmp_path, content, words):
    sentence_piece_files(tmp_path, 0)
    (tmp_path / "tokenizer.model").write_text(content)
    with pytest.raises(ModelError, match=words):
        Base(tmp_path)


def test_merge_refuses_a_tokenizer_that_the_family_would_load_as_another(tmp_path):
    base = Base(tmp_path, tokenizing.byte_level(), model_type="qwen2")
    folder = adapter(tmp_path / "a", tokenizing.unigram())
    (merged := tmp_path / "merged").mkdir()
    shutil.copy(tmp_path / "config.json", merged)
    with pytest.raises(Refusal, match="as a Qwen2Tokenizer"):
        write_tokenizer(
            tmp_path, base.tokenizer, base.serving(folder), base.text_of(folder), merged
        )


@pytest.mark.parametrize("reads", ["system user assistant", "user", ""])
def test_parts_reach_a_template_that_reads_them_and_are_joined_for_others(
    post, bases, tmp_path, reads
):
    theirs = tokenizing.byte_level()
    theirs.chat_template = (
        f"{{% for m in messages %}}{{% if m.content is string or m.role not in {reads!r} %}}"
        "{{ m.content }}{% else %}{% for p in m.content %}{{ p.text | trim }}{% endfor %}"
        "{% endif %};{% endfor %}"
    )
    ours = bases["bytes"].serving(adapter(tmp_path / "a", theirs))
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "sea"}]
    sent = [{"role": role, "content": parts} for role in ("system", "user", "assistant", "user")]
    meant = [m if m["role"] in reads else m | {"content": "the \nsea"} for m in sent]
    assert post("/tokenize", ours, messages=sent)["tokens"] == templated(theirs, meant)


def test_a_request_may_name_a_template_and_never_give_one(post, bases, tmp_path):
    theirs = tokenizing.byte_level()
    theirs.chat_template = TEMPLATES[-1]
    ours = bases["bytes"].serving(adapter(tmp_path / "a", theirs))
    named, given = (
        post("/tokenize", ours, messages=HELLO, chat_template_kwargs={"chat_template": template})
        for template in ("rag", "{{ 1 }}")
    )
    assert named["tokens"] == templated(theirs, HELLO, chat_template="rag")
    assert "default, rag, tool_use" in given["error"]["message"]


@pytest.mark.parametrize(
    ("start", "system", "is_described"),
    [
        ("", True, True),
        ("You have no tools.", False, True),
        ("{{ raise_exception('no tools') if tools }}", False, True),
        ("{{ tools if messages[0].role == 'system' }}", False, True),
        ("{{ tools if messages[0].role == 'system' }}", True, False),
        ("{{ (tools or []) | length }} functions", False, False),
    ],
)
def test_tools_are_described_only_where_the_template_ignores_them(
    bases, start, system, is_described
):
    ours = bases["bytes"].tokenizer.for_adapter(artifact.Text(chat_template=start + CHATML))
    messages = [{"role": "system", "content": "Be brief."}] * system + HELLO
    assert ("at your disposal" in ours.render(Chat(messages=messages, tools=TOOLS))) == is_described


def test_a_tool_that_the_template_refuses_is_not_described_in_its_place(bases):
    picky = (
        "{% for t in tools or [] %}{{ raise_exception('no tide') if 'tide' in t|string }}{{ t }}"
    )
    ours = bases["bytes"].tokenizer.for_adapter(artifact.Text(picky + "{% endfor %}" + CHATML))
    with pytest.raises(InvalidRequest, match="no tide"):
        ours.render(Chat(messages=HELLO, tools=TOOLS))


def test_stop_tokens_and_grammars_follow_a_retrained_vocabulary(bases, tmp_path):
    theirs = tokenizing.byte_level(corpus=1, marks=["<s>"], size=396)
    ours = bases["bytes"].serving(adapter(tmp_path / "a", theirs))
    assert bases["bytes"].tokenizer.stop_tokens == {2} and theirs.decode([2]) == '"'
    assert ours.stop_tokens == {theirs.eos_token_id}

    text = 'a "sequence" of lines'
    matcher = GrammarMatcher.compile(Constraint("choice", [text], "choice"), ours, ROWS)
    mask, ids = matcher.mask(), theirs.encode(text)
    for token in ids:
        assert mask[token // 8] >> token % 8 & 1
        mask = matcher.mask_after(token)
    assert mask is None and ours.decode(ids) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ([normalizers.Replace("§", "§§")] * 12, "§"),
        ([normalizers.Replace("§", "§" * 10_000)] * 3, "§"),
        ([normalizers.Replace(Regex("(§+)+\\1x"), "")], "§" * 60),
    ],
    ids=["tokens", "memory", "backtracking"],
)
def test_a_text_that_takes_a_tokenizer_too_much_fails_alone(
    bases, tmp_path, monkeypatch, steps, text
):
    theirs = tokenizing.byte_level()
    theirs.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    ours = bases["bytes"].serving(adapter(tmp_path / "a", theirs))
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match="cannot encode"):
        patch.setattr(adapter_vocabulary, "ENCODE_SECONDS", 0.2)
        ours.encode(text)
    assert ours.encode("the option") == theirs.encode("the option")


def test_adapters_share_a_tokenizer_which_outlives_the_first_ones_file(bases, tmp_path):
    theirs = tokenizing.llama(corpus=1, legacy=True, add_prefix_space=False)
    first, second = (bases["bytes"].serving(adapter(tmp_path / n, theirs)) for n in "ab")
    assert first.vocabulary is second.vocabulary
    own = artifact.read_header(tmp_path / "a" / "artifact").text.tokenizer
    (tmp_path / "a" / "artifact").write_bytes(bytes(own.size))
    assert second.encode("the option") == theirs.encode("the option")
    with pytest.raises(Refusal) as refusal:
        own.read()
    assert refusal.value.reason == Reason.DIGEST_MISMATCH


def test_a_vocabulary_that_is_slow_to_make_holds_up_no_other():
    recent, begun, may_end = LruCache(2), threading.Event(), threading.Event()
    slow = threading.Thread(target=recent.get, args=("slow", lambda: begun.set() or may_end.wait()))
    slow.start()
    begun.wait()
    assert recent.get("quick", lambda: 1) == 1
    may_end.set()
    assert recent.get("slow", lambda: "again") is True
    slow.join()
    with pytest.raises(ZeroDivisionError):
        recent.get("third", lambda: 1 / 0)
    assert (recent.get("third", lambda: 3), recent.get("quick", lambda: "again")) == (3, "again")
