import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from lorafleet_adapters.artifact import Text
from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.text import chat
from lorafleet_adapters.validation.validate import validate
from lorafleet_server.engine.request import InvalidRequest, Limits, Output, Token
from lorafleet_server.text.choices import generate
from lorafleet_server.text.preparation import prepare
from lorafleet_server.text.request import Chat, GenerationRequest
from lorafleet_server.text.tokenization.detokenizer import Detokenizer
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import models
from support.engines import description

ALPHABET = "ab \né€😀"


@pytest.fixture(scope="module")
def byte_level(base):
    return Tokenizer(base, None)


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """Llama 2's kind: a mark for spaces, a stripped first space, and a fallback to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    folder = tmp_path_factory.mktemp("sentence-piece")
    vocab = {piece: number for number, piece in enumerate(pieces)}
    LlamaTokenizer(vocab=vocab, merges=[("▁", "a")]).save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return Tokenizer(folder, None)


def stream(tokenizer, tokens, stops=(), first=False):
    reader, text = Detokenizer(stops), ""
    for number, token in enumerate(tokens):
        data = tokenizer.shown_bytes(token, first and number == 0)
        text += reader.add(data, last=number == len(tokens) - 1)
        if reader.stopped:
            break
    return text


@pytest.mark.parametrize("kind", ["byte_level", "sentence_piece"])
@settings(max_examples=100)
@given(st.text(ALPHABET, min_size=1))
def test_a_stream_adds_up_to_the_text_after_a_prompt_and_on_its_own(request, kind, text):
    tokenizer = request.getfixturevalue(kind)
    assert stream(tokenizer, tokenizer.encode(f"b{text}")[len(tokenizer.encode("b")) :]) == text
    alone = [
        *tokenizer.encode(f"a{text}", add_special_tokens=False),
        *tokenizer.stop_tokens,
    ]
    assert stream(tokenizer, alone, first=True) == f"a{text}"


@settings(max_examples=150)
@given(st.text(ALPHABET, min_size=1), st.lists(st.text(ALPHABET, min_size=1, max_size=3)))
def test_a_stream_ends_before_the_first_stop_string_and_leaks_none_of_it(byte_level, text, stops):
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(found)[1]] if found else text
    assert stream(byte_level, byte_level.encode(text), stops) == expected


@settings(max_examples=150)
@given(st.text("ab"), st.lists(st.text("ab", min_size=1, max_size=3)), st.integers(0, 5))
def test_a_stop_string_that_ends_too_early_does_not_count(text, stops, fewest):
    ends = [n for n in range(fewest + 1, len(text) + 1) if text[:n].endswith(tuple(stops))]
    reader, shown = Detokenizer(stops, show_stop=True), ""
    for number, letter in enumerate(text):
        if not reader.stopped:
            shown += reader.add(letter.encode(), number == len(text) - 1, number >= fewest)
    assert (shown, bool(reader.stopped)) == (text[: min(ends, default=None)], bool(ends))


def test_bytes_that_make_no_character_do_not_hold_up_or_split_those_that_do(byte_level):
    for junk in range(1, 30):
        tokens = [0xFF] * junk + list("😀a".encode())
        assert stream(byte_level, tokens) == "\ufffd" * junk + "😀a"


def test_a_base_with_no_chat_template_names_the_flag(tmp_path):
    base, messages = models.make_base(tmp_path, template=None), [{"role": "user", "content": "hi"}]
    with pytest.raises(InvalidRequest, match="--chat-template"):
        Tokenizer(base, None).encode_prompt(Chat(messages=messages))
    assert Tokenizer(base, "{{ messages[0].content }}!").encode_prompt(
        Chat(messages=messages)
    ) == list(b"hi!")


def test_a_template_that_reads_only_parts_is_given_parts(base):
    template = "{% for p in messages[0].content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    assert Tokenizer(base, template).encode_prompt(
        Chat(messages=[{"role": "user", "content": "hi"}])
    ) == list(b"hi")


@pytest.fixture(scope="module")
def chatty(base, byte_level, tmp_path_factory):
    folder, theirs = models.make_chatty_adapter(base, tmp_path_factory.mktemp("chatty"))
    return byte_level.for_adapter(validate(folder, description(base))[0].text), theirs


@given(st.lists(st.sampled_from([*ALPHABET, "pirate", "<end>", "<turn>", "</s>"])).map("".join))
def test_an_adapters_tokens_and_template_encode_as_its_own_tokenizer_does(chatty, byte_level, text):
    ours, theirs = chatty
    messages = [{"role": "user", "content": text}]
    assert (
        ours.encode_prompt(Chat(messages=messages))
        == theirs.apply_chat_template(messages)["input_ids"]
    )
    assert stream(ours, ours.encode(text)) == theirs.decode(ours.encode(text), True)
    assert ours.stop_tokens == {models.EOS, theirs.eos_token_id}
    assert (
        max(byte_level.encode_prompt(Chat(messages=messages))) < models.VOCAB
    )  # the base is as it was


def added(number, content, **flags):
    plain = dict.fromkeys(["special", "normalized", "lstrip", "rstrip", "single_word"], False)
    return Text(added_tokens=[plain | {"id": number, "content": content} | flags])


def test_an_added_token_does_not_give_the_text_after_it_a_space(sentence_piece):
    size, plain = sentence_piece.vocabulary.size, sentence_piece.encode("a</s>b")
    tokens = sentence_piece.for_adapter(added(size, "<x>")).encode("a<x>b")
    assert tokens == [size if token == 2 else token for token in plain]


def test_an_adapter_may_rename_a_reserved_token(sentence_piece):
    renamed = sentence_piece.for_adapter(added(2, "<|im_end|>", special=True))
    assert renamed.encode("a<|im_end|>") == sentence_piece.encode("a</s>")
    assert renamed.vocabulary.token_bytes(2) == b"<|im_end|>"


@pytest.mark.parametrize("text", [added(259, "a"), Text(stop_tokens=["<never>"])])
def test_tokens_that_the_bases_tokenizer_cannot_take_are_refused(byte_level, text):
    with pytest.raises(Refusal, match="InvalidAdapter"):
        byte_level.for_adapter(text)


def test_a_padding_token_with_no_embedding_is_only_a_warning(base, adapters, tmp_path):
    saved = models.edited(
        adapters["plain"], tmp_path / "a", files={"added_tokens.json": '{"[PAD]": 259}'}
    )
    assert "[PAD]" in validate(saved, description(base))[1].warnings[0]


def test_a_text_far_beyond_the_context_is_refused_before_it_is_all_encoded(byte_level):
    with pytest.raises(InvalidRequest, match="far more"):
        byte_level.encode("x" * 10_000_000, context=4096)
    assert len(byte_level.encode("x" * 200_000, context=200_001)) == 200_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran"),
        ("{{ 9 ** (9 ** 9) }}", "ran for more than"),
        ("{{ 'a' * 10**10 }}", "MiB of memory"),
        ("{{ 'a'.center(10**10) }}", "MiB of memory"),
        ("{% set a = 'a' %}" + "{% set a = a ~ a %}" * 40 + "{{ a }}", "MiB of memory"),
        ("{% for a in range(20) %}{{ 'a' * 10**6 }}{% endfor %}", "wrote more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_that_takes_too_much_fails_alone(base, monkeypatch, source, cause):
    def render(template):
        return Tokenizer(base, template).render(Chat(messages=[{"role": "user", "content": "hi"}]))

    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match=cause):
        patch.setattr(chat, "RENDER_SECONDS", 0.1 if cause.startswith("ran") else 60)
        patch.setattr(chat.ChatTemplate, "_takes_parts", False)  # which would try it twice more
        render(source)
    assert render("{{ messages[0].content }}") == "hi"


def test_a_processors_template_is_the_bases_if_it_has_no_other(tmp_path):
    base = models.make_base(tmp_path, template=None)
    (base / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    assert Tokenizer(base, None).encode_prompt(
        Chat(messages=[{"role": "user", "content": "hi"}])
    ) == list(b"hi!")


@pytest.mark.parametrize(("goes_on", "text"), [(False, "a"), (True, " a")])
def test_only_a_new_turn_loses_the_space_of_its_first_token(sentence_piece, goes_on, text):
    async def answer():
        async def outputs(*_):
            yield Output(0, Token(tokenizer.encode("a", False)[0]), "length")

        choices = await prepare(
            GenerationRequest(prompts=[chat]), tokenizer, None, Limits(10**5, 99)
        )
        return [piece.text async for piece in generate(SimpleNamespace(generate=outputs), choices)]

    tokenizer = sentence_piece.for_adapter(Text(chat_template="{{ messages[0].content }}"))
    messages = [{"role": "assistant", "content": "It is"}]
    chat = Chat(messages=messages, continue_final_message=goes_on, add_generation_prompt=False)
    assert asyncio.run(answer()) == [text]
