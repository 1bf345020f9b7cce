import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.detokenizer import Detokenizer
from lorafleet_server.text.tokenizer import Tokenizer
from support import models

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
        *tokenizer.stop_tokens.values(),
    ]
    assert stream(tokenizer, alone, first=True) == f"a{text}"


@settings(max_examples=150)
@given(st.text(ALPHABET, min_size=1), st.lists(st.text(ALPHABET, min_size=1, max_size=3)))
def test_a_stream_ends_before_the_first_stop_string_and_leaks_none_of_it(byte_level, text, stops):
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(found)[1]] if found else text
    assert stream(byte_level, byte_level.encode(text), stops) == expected


def test_bytes_that_make_no_character_do_not_hold_up_or_split_those_that_do(byte_level):
    for junk in range(1, 30):
        tokens = [0xFF] * junk + list("😀a".encode())
        assert stream(byte_level, tokens) == "\ufffd" * junk + "😀a"


def test_a_base_with_no_chat_template_names_the_flag(tmp_path):
    base, messages = models.make_base(tmp_path, template=None), [{"role": "user", "content": "hi"}]
    with pytest.raises(InvalidRequest, match="--chat-template"):
        Tokenizer(base, None).encode_chat(messages)
    assert Tokenizer(base, "{{ messages[0].content }}!").encode_chat(messages) == list(b"hi!")
