"""Constraints, walked at random with no model."""

import asyncio
import json
import random
import re
import threading

import pytest
from transformers import LlamaTokenizer

from lorafleet_adapters.artifact import Text
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.request import Constraint
from lorafleet_server.text.structured import matcher as matchers
from lorafleet_server.text.structured import validation
from lorafleet_server.text.structured.matcher import GrammarMatcher
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import chatglm, models


@pytest.fixture(scope="module", params=["byte-level", "sentence-piece", "chatglm"])
def tokenizer(request, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "sentence-piece":
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁ab", "▁a"]
        vocab = {piece: number for number, piece in enumerate(pieces)}
        LlamaTokenizer(vocab=vocab, merges=[("▁", "a")]).save_pretrained(folder)
        (folder / "config.json").write_text('{"model_type": "llama"}')
        return Tokenizer(folder, None)
    return Tokenizer(base if request.param == "byte-level" else chatglm.make_base(folder)[1], None)


def matcher_for(tokenizer, kind, value, vocab_size=None):
    size = vocab_size or tokenizer.vocabulary.size
    return GrammarMatcher.compile(Constraint(kind, value, "the_field"), tokenizer, size)


def allowed(mask):
    return [token for token in range(len(mask) * 8) if mask[token // 8] >> token % 8 & 1]


def walk(tokenizer, matcher, seed):
    draws, matcher, data = random.Random(seed), matcher.copy(), b""
    mask = matcher.mask()
    while mask and (token := draws.choice(allowed(mask))) not in tokenizer.stop_tokens:
        data += tokenizer.vocabulary.token_bytes(token)
        mask = matcher.mask_after(token)
    return data.decode()


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"a b[0-9]{1,3}/é?", None),
        ("regex", r" a<s></s>[^a]{0,4}", None),
        ("choice", ["a", "ab a", ' "😀\\\n', ""], r'a|ab a| "😀\\\n|'),
        ("lark", 'start: "a" ("b" | " a")~2', r"a(b| a){2}"),
        ("lark", 'root ::= "a" [0-9]', r"a[0-9]"),
    ],
)
def test_any_walk_through_the_masks_gives_a_text_that_matches(tokenizer, kind, value, pattern):
    matcher = matcher_for(tokenizer, kind, value)
    texts = {walk(tokenizer, matcher, seed) for seed in range(20)}
    assert len(texts) > 2 and all(re.fullmatch(pattern or value, text) for text in texts)


def test_any_walk_through_a_schema_ends_in_json_that_follows_it(tokenizer):
    fields = {"a": {"enum": ["a b", "é"]}, "n": {"type": "integer", "minimum": 3, "maximum": 40}}
    schema = {"properties": fields, "required": ["a", "n"], "additionalProperties": False}
    matcher = matcher_for(tokenizer, "json_schema", schema | {"type": "object"})
    for seed in range(10):
        found = json.loads(walk(tokenizer, matcher, seed))
        assert list(found) == ["a", "n"] and found["a"] in ("a b", "é") and 3 <= found["n"] <= 40


def test_an_adapters_tokens_are_text_or_ends_as_it_says_and_padding_is_never_allowed(base):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": models.VOCAB + place, "content": text, "special": text != "pirate", **flags}
        for place, text in enumerate(["pirate", "<end>", "<turn>"])
    ]
    tokenizer = Tokenizer(base, None).for_adapter(Text(added_tokens=added, stop_tokens=["<end>"]))
    pirate, end = models.VOCAB, models.VOCAB + 1
    anything = allowed(matcher_for(tokenizer, "regex", ".*", 300).mask())
    assert [token for token in anything if token > 255] == [models.EOS, pirate, end]
    assert allowed(matcher_for(tokenizer, "choice", ["pirates"]).mask()) == [pirate]
    no_row_for_it = matcher_for(tokenizer, "choice", ["pirates"], models.VOCAB)
    assert allowed(no_row_for_it.mask()) == [ord("p")]


def holding(inner):
    """No walk from the start is likely to get as far as `inner`."""
    fields = {"text": {"type": "string", "minLength": 2000}, "inner": inner}
    return {"type": "object", "properties": fields, "required": list(fields)}


def flags(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "boolean"} for n in range(count)}}


@pytest.mark.parametrize(
    ("inner", "value"),
    [
        (flags(600), {"p3": True, "p599": False}),
        ({"anyOf": [{"type": "array", "items": {"const": n}} for n in range(2100)]}, [2000]),
        ({"type": "string", "pattern": r"^(\w+\s?){1,500}$"}, "some words " * 20),
    ],
    ids=["properties", "branches", "pattern"],
)
def test_a_schema_that_widens_in_mid_answer_is_enforced_to_the_end(base, inner, value):
    tokenizer = Tokenizer(base, None)
    matcher = matcher_for(tokenizer, "json_schema", holding(inner))
    mask = matcher.mask()
    for token in tokenizer.encode(json.dumps({"text": "a" * 2000, "inner": value}), False):
        assert mask[token // 8] >> token % 8 & 1
        mask = matcher.mask_after(token)
    assert mask is None


def test_costly_masks_leave_the_threads_of_cheap_ones(base, monkeypatch):
    threads = []
    monkeypatch.setattr(
        GrammarMatcher, "mask_after", lambda *_: threads.append(threading.current_thread())
    )
    cheap, costly = (matcher_for(Tokenizer(base, None), "regex", "a+") for _ in range(2))
    costly.copy()._budget.spend(1)
    for matcher in (cheap, costly.copy()):
        asyncio.run(matcher.next_masks([ord("a")], ()))
    assert ["costly" in thread.name for thread in threads] == [False, True]


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json_schema", {"type": "strnig"}, "strnig"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "string", "minLength": 2, "maxLength": 1}, "Unsatisfiable"),
        ("json_schema", "{", "EOF"),
        ("json_schema", chain_of_references(20_000), "too deeply"),
        ("json_schema", holding(flags(2001)), "2,001 optional properties"),
        ("json_schema", holding({"type": "string", "pattern": "^.*[a-m].{30}$"}), "the pattern"),
        ("regex", "b" * 200 + "a?" * 2000, "too complex"),
        ("regex", "(", "unclosed group"),
        ("regex", "\ud800", "surrogates"),
        ("regex", "a?" * 50_000, "too long"),
        ("regex", "a" * (1 << 20), "bytes"),
        ("choice", [], "nothing to choose"),
        ("lark", "start: missing", "missing"),
        ("lark", "\n" * 100_000 + 'root ::= "a"', "too long to compile"),
        ("lark", "root ::= (", "Expected"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_constraint_that_cannot_be_enforced_is_refused_with_its_cause(
    base, monkeypatch, kind, value, cause
):
    monkeypatch.setattr(validation, "SECONDS", 0.5)
    caches = (matchers._small, matchers._large, validation.check)
    for cache in caches:
        cache.cache_clear()
    with pytest.raises(InvalidRequest, match=f"(?s)the_field cannot be enforced.*{cause}"):
        matcher_for(Tokenizer(base, None), kind, value).mask()
    assert not any(cache.cache_info().currsize for cache in caches)


@pytest.mark.parametrize(
    ("draft", "expected"),
    [(b"", "c"), (b"cd", "cde"), (b"cxe", "cd"), (b"cdefg", "cdef"), ([9999], "c")],
)
def test_a_drafts_masks_end_where_it_is_forbidden_or_the_grammar_is_complete(base, draft, expected):
    matcher = matcher_for(Tokenizer(base, None), "regex", "abcdef")
    masks = matcher.masks_after(b"ab", draft)
    assert [allowed(mask) for mask in masks] == [[token] for token in expected.encode()]
    assert allowed(matcher.mask()) == [ord("c")]  # the draft has not been read
