"""A reply's size is bounded before work starts, and a refusal costs little more than its body."""

import asyncio
import gc
import json
import tracemalloc

import pytest
from pydantic import ValidationError

from lorafleet_fleet.serving.request_limits import VARIABLE
from lorafleet_fleet.serving.web import ApiError
from lorafleet_server.api.protocol.chat import ChatRequest
from lorafleet_server.api.protocol.completions import CompletionRequest
from lorafleet_server.api.replies.chat import ChatReply
from lorafleet_server.api.replies.completions import encoded
from lorafleet_server.engine.request import Limits, Token
from lorafleet_server.sidecar import cost_limits
from lorafleet_server.text.preparation import prepare
from lorafleet_server.text.request import ChoiceOutput
from support import models
from support.actor import acting

pytestmark = pytest.mark.slow

TEXT, CHAT, RESPONSE = "/completions", "/chat/completions", "/responses"
HELLO = [{"role": "user", "content": "Hello"}]
VALID = {TEXT: {"prompt": "hi"}, CHAT: {"messages": HELLO}, RESPONSE: {"input": "hi"}}
MANY = 40_000
WRONG = {f"x{number}": [] for number in range(MANY)}
NESTED = "[" + "[]," * 300_000 + "[]]"


@pytest.fixture(scope="module")
def actor(base):
    with acting(base) as actor:
        yield actor


def body_of(path, fields):
    return json.dumps({"model": "hermes"} | VALID[path] | fields).encode()


def post(actor, path, body):
    return actor.http.post(path, content=body, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        (TEXT, {"n": 128, "prompt": [[5]] * 16, "max_tokens": 513}, "replyTokens"),
        (TEXT, {"n": 128, "prompt": [[5]] * 16, "max_tokens": 513, "stream": True}, "replyTokens"),
        (TEXT, {"n": 128, "max_tokens": 781, "logprobs": 20}, "logprobs"),
        (CHAT, {"n": 128, "max_tokens": 781, "logprobs": True, "top_logprobs": 20}, "logprobs"),
        (TEXT, {"n": 128, "prompt": [5] * 781, "prompt_logprobs": 20}, "logprobs"),
        (TEXT, {"n": 128, "prompt": [5] * 781, "echo": True, "logprobs": 20}, "logprobs"),
        (TEXT, {"n": 128, "prompt": [[5] * 2049] * 16}, "promptTokens"),
        (TEXT, {"n": 2, "prompt": "a" * 501, "echo": True}, "echoCharacters"),
        (TEXT, {"n": 2, "prompt": [models.EOS] * 126, "echo": True}, "echoCharacters"),
    ],
)
def test_a_reply_that_could_be_too_large_never_starts(actor, monkeypatch, path, fields, limit):
    if limit == "echoCharacters":
        monkeypatch.setenv(VARIABLE, "echoCharacters=1000")
    actor.prompt = None
    reply = post(actor, path, body_of(path, fields))
    assert (reply.status_code, actor.prompt) == (400, None)
    assert f"(the limit {limit})" in reply.text


def test_a_length_that_nobody_asked_for_gives_way_to_the_limits(actor):
    def lengths(request):
        choices = prepare(request, actor.base_tokenizer, None, Limits(models.VOCAB, 1 << 17))
        return {choice.max_tokens for choice in asyncio.run(choices)}

    def chat(**fields):
        return ChatRequest(model="a", messages=HELLO, **fields).plan(actor.base_tokenizer)[0]

    assert lengths(chat(n=128)) == {8192}
    assert lengths(chat(logprobs=True, top_logprobs=20)) == {(2 << 20) // 21}
    assert lengths(
        CompletionRequest(model="a", prompt="a", n=128, max_tokens=8192).generation_request()
    ) == {8192}


def test_a_reply_of_log_probabilities_is_held_in_less_memory_than_its_json(actor):
    reply = ChatReply(ChatRequest(model="a", messages=HELLO, logprobs=True, top_logprobs=20))
    reply.generation_request(actor.base_tokenizer)
    token = Token(97, -1 / 3, [(i, -i / 7) for i in range(98, 118)])
    fields = {"index": 0, "prompt_index": 0, "text": "a", "token": token, "prompt": [5]}
    fields |= {
        "finish_reason": None,
        "stop_reason": None,
        "prompt_logprobs": (),
        "cached_tokens": 0,
    }
    outputs = [
        ChoiceOutput(**fields, token_bytes=actor.base_tokenizer.vocabulary.token_bytes)
    ] * 500
    tracemalloc.start()
    try:
        whole = reply.whole(outputs)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    data = encoded(whole)
    assert held < len(data)
    entries = json.loads(data)["choices"][0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [20] * 500


def test_values_are_counted_outside_texts_and_within_arguments(actor, monkeypatch):
    monkeypatch.setenv(VARIABLE, "jsonValues=20")
    for fields, is_refused in (
        ({"stop": ['a,",' * 9] * 17}, False),
        ({"stop": ["a"] * 18}, True),
        (turn(call(str([1] * 20))), False),
        (turn(*[call(str([1] * 11))] * 2), True),
    ):
        body = json.dumps({"model": "hermes", "messages": HELLO} | fields)
        assert ("limit jsonValues" in post(actor, CHAT, body).text) == is_refused, fields


def call(arguments):
    return {"id": "a", "function": {"name": "a", "arguments": arguments}}


def turn(*calls):
    return {"messages": [{"role": "assistant", "tool_calls": list(calls)}]}


ITEM = {"type": "function_call", "call_id": "a", "name": "a", "arguments": NESTED}
REFUSED = {
    "logit_bias": (TEXT, {"logit_bias": WRONG}, "logit_bias.x0"),
    "a response's logit_bias": (RESPONSE, {"logit_bias": WRONG}, "logit_bias.x0"),
    "metadata": (RESPONSE, {"metadata": WRONG}, "metadata.x0"),
    "unknown fields": (TEXT, WRONG, "x0: no such field"),
    "unknown fields within": (CHAT, {"messages": [HELLO[0] | WRONG]}, "x0: no such field"),
    "unknown fields in a union": (CHAT, {"tool_choice": WRONG}, "x0: no such field"),
    "arguments": (CHAT, turn(call(NESTED)), "jsonParts"),
    "arguments in all": (CHAT, turn(*[call(NESTED[:9000] + "0]")] * 100), "jsonParts"),
    "a response's arguments": (RESPONSE, {"input": [ITEM]}, "jsonParts"),
    "a schema as text": (CHAT, {"model": "opener", "guided_json": NESTED * 2}, "schemaBytes"),
    "choices": (CHAT, {"model": "opener", "guided_choice": ["a"] * 400_000}, "schemaBytes"),
    "parts": (CHAT, {"messages": [{"role": "user", "content": [1] * 100_000}]}, "only text"),
    "a response's stop": (RESPONSE, {"stop": [1] * 100_000}, "stop.0"),
    "stops": (TEXT, {"stop": ["a"] * 100_000}, "at most 64"),
    "a prompt": (TEXT, {"prompt": [1] * 100_000}, "context length"),
    "an unsupported field": (TEXT, {"suffix": "a" * 900_000}, "not supported"),
    "messages": (CHAT, {"messages": [{"role": "assistant"}] * MANY}, "chatItems"),
    "calls": (CHAT, turn(*[call("")] * 20_000), "chatItems"),
    "items": (RESPONSE, {"input": HELLO * MANY}, "chatItems"),
    "tools": (CHAT, {"tools": [{"function": {"name": "a"}}] * MANY}, "chatItems"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_costs_little_more_than_its_body_and_keeps_nothing(actor, case):
    path, fields, words = REFUSED[case]
    body = body_of(path, fields)
    post(actor, path, body_of(path, {"model": "opener"}))  # which fills the caches
    gc.disable()  # a full collection may be hours away
    tracemalloc.start()
    try:
        json.loads(body)
        parsing = tracemalloc.get_traced_memory()[1]
        reply = post(actor, path, body)
        actor.http.get("/absent")  # by now its handler has returned
        kept, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert reply.status_code == 400 and words in reply.text
    assert most < 2 * parsing + 6 * len(body)
    assert kept < len(body) / 2


def sidecars(path, fields, context=4096):
    return cost_limits.enforce(
        VALID[path] | fields, path == CHAT, fields.get("n", 1), context, 1 << 17
    )


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (TEXT, {"n": 128, "prompt": ["a"] * 16, "max_tokens": 513}, "replyTokens"),
        (CHAT, {"n": 128, "max_tokens": 1, "max_completion_tokens": 8193}, "replyTokens"),
        (TEXT, {"n": 128, "max_tokens": "781", "logprobs": 20}, "limit logprobs"),
        (CHAT, {"max_tokens": 16, "logprobs": True, "top_logprobs": -1}, "limit logprobs"),
        (TEXT, {"n": 16, "logprobs": -1}, "limit logprobs"),
        (TEXT, {"n": 128, "prompt": [[5] * 2049] * 16}, "promptTokens"),
        (TEXT, {"n": 128, "prompt": "a" * 32769, "return_token_ids": True}, "promptTokens"),
        (TEXT, {"request_id": "a" * 1025}, "request_id"),
        (TEXT, {"logit_bias": WRONG}, "logit_bias.x0"),
        (TEXT, {"prompt": [0.5] * MANY}, "prompt: must be"),
        (TEXT, {"structured_outputs": {"choice": [1] * MANY}}, "choice.0"),
        *((TEXT, {name: [None] * MANY}, f"{name}.0") for name in ("stop", "allowed_token_ids")),
        (CHAT, REFUSED["parts"][1], "chatItems"),
        *(REFUSED[case] for case in ("arguments", "messages", "calls", "tools")),
    ],
)
def test_the_sidecar_spares_vllm_what_would_cost_too_much(path, fields, words):
    with pytest.raises(ApiError, match=words) as refused:
        sidecars(path, fields)
    cause = refused.value.__cause__
    assert not isinstance(cause, ValidationError) or cause.error_count() <= 2


def test_the_sidecar_sets_a_length_only_where_vllms_own_could_pass_a_limit():
    parts = [{"role": "user", "content": ["a", {"type": "text", "text": "b"}], "tool_calls": None}]
    assert sidecars(CHAT, {"n": 128, "messages": parts, "stop": "a", "logit_bias": {"5": 1}}) == {}
    assert sidecars(TEXT, {"n": 128}, 1 << 17) == sidecars(CHAT, {"max_tokens": 9}, None) == {}
    for path, fields in ((CHAT, {"prompt": "a"}), (TEXT, {"max_tokens": None})):
        assert sidecars(path, fields | {"n": 128}, 1 << 17) == {"max_tokens": 8192}
