"""Calls and reasoning on the templates of Qwen3.5, Gemma 4, GLM and gpt-oss.

A model is trained to write what its template makes of a message. So that is the reply here, and it
must be read back as the message.
"""

import json
import random

import jsonschema_rs
import pytest

from lorafleet_fleet.serving.web import ApiError
from lorafleet_server.api.protocol.chat import ChatRequest
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.parsing.reply import ReplyParser
from lorafleet_server.text.structured.matcher import GrammarMatcher
from support import models
from support.actor import acting, published, with_marks

pytestmark = pytest.mark.slow

# Each family's template, and what ends the model's turn after a call.
FAMILIES = {
    "qwen3_5_think": "",
    "gemma4_v10": "<|tool_response>",
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
}
OTHERS = ["qwen3_6", "gemma4", "glm4_7", "glm5_3", "nemotron_3_nano"]
ASK = [{"role": "user", "content": "When is high water?"}]
THOUGHT = "Look it up."
# In the schema's order, which is also Gemma's alphabetical one.
ARGUMENTS = {
    "at": {"depth": -1.5, "names": ["a, b", "é"]},
    "code": "007",
    "days": 2,
    "exact": True,
    "note": 'Two\n  "lines" {a:1}',
    "unit": "feet",
}
PLACE = {"depth": {"type": "number"}, "names": {"type": "array", "items": {"type": "string"}}}
PROPERTIES = {
    "at": {"type": "object", "properties": PLACE},
    "code": {"type": "string"},
    "days": {"type": "integer", "maximum": 7},
    "exact": {"type": "boolean"},
    "note": {"type": "string"},
    "since": {"type": "string", "format": "date"},
    "unit": {"type": "string", "enum": ["feet", "metres"]},
}
SCHEMA = {"name": "a", "schema": {"type": "object", "properties": {"at": {"type": "integer"}}}}
JSON_ANSWER = {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}


def tools(strict=False, **parameters):
    parameters = parameters or {"type": "object", "properties": PROPERTIES, "required": ["code"]}
    function = {"name": "tide", "parameters": parameters, "strict": strict}
    return [{"type": "function", "function": function}]


def calling(*arguments):
    functions = [{"name": "tide", "arguments": json.dumps(one)} for one in arguments]
    calls = [{"id": f"call_{i}", "function": function} for i, function in enumerate(functions)]
    return {"role": "assistant", "reasoning": THOUGHT, "tool_calls": calls}


class Forbidden(Exception):
    """The grammar does not allow a reply."""


class Family:
    """A request's way from its body to its parsed reply, with no server."""

    def __init__(self, actor, name, marks="special"):
        self.tokenizer = with_marks(actor.base_tokenizer, published(name), marks)
        self.vocabulary = actor.limits.vocabulary(None)

    def plan(self, messages=ASK, **body):
        body = {"model": "a", "messages": messages, "reasoning_effort": "low"} | body
        return ChatRequest.model_validate(body).plan(self.tokenizer)

    def prompt(self, messages=ASK, **body):
        return self.plan(messages, **body)[0].prompts[0].rendered

    def reply_for(self, message):
        """What the template makes of a message, without the token that ends the turn."""
        whole = self.prompt([*ASK, message], add_generation_prompt=False)
        prompt = self.prompt()
        assert whole.startswith(prompt)
        reply = whole.removeprefix(prompt).rstrip()
        for end in ("<|im_end|>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>"):
            reply = reply.removesuffix(end)
        return reply

    def read(self, reply, **body):
        """The reasoning, the text and each call's arguments."""
        request, spec = self.plan(**body)
        tokens = self.tokenizer.encode(reply, False)
        if request.constraint:
            matcher = GrammarMatcher.compile(request.constraint, self.tokenizer, self.vocabulary)
            mask = matcher.mask()
            for token in [*tokens, models.EOS]:
                if not (mask[token // 8] >> token % 8 & 1 if mask else token == models.EOS):
                    raise Forbidden
                mask = token != models.EOS and matcher.mask_after(token)
        shown = (self.tokenizer.shown_bytes(t, False, t in request.shown_tokens) for t in tokens)
        parts = ReplyParser(spec).add(b"".join(shown).decode(), True, True)
        texts = {"reasoning": "", "text": ""} | dict(parts)
        calls = [json.loads(text) for kind, text in parts if kind == "arguments"]
        return texts["reasoning"].strip(), texts["text"], calls


@pytest.fixture(scope="module")
def actor(base):
    with acting(base) as actor:
        yield actor


@pytest.mark.parametrize(
    ("name", "marks"),
    [*((name, "special") for name in [*FAMILIES, *OTHERS]), *((n, "added") for n in FAMILIES)],
)
def test_a_call_that_the_template_writes_is_read_and_allowed(actor, name, marks):
    family = Family(actor, name, marks)
    reply = family.reply_for(calling(ARGUMENTS))
    for body in ({"tools": tools()}, {"tools": tools(True)}, {"tool_choice": "required"}):
        assert family.read(reply, **{"tools": tools()} | body) == (THOUGHT, "", [ARGUMENTS])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_or_strict_call_cannot_break_its_schema(actor, name):
    family = Family(actor, name)
    for wrong in ({"days": 8}, {"unit": "yards"}, {"moon": 1}, {"at": {"names": [1]}}, None):
        reply = family.reply_for(calling({"code": "a"} | wrong if wrong else {"days": 1}))
        for body in ({"tools": tools(True)}, {"tools": tools(), "tool_choice": "required"}):
            with pytest.raises(Forbidden):
                family.read(reply, **body)
    answer = family.reply_for({"role": "assistant", "reasoning": THOUGHT, "content": "Six."})
    assert family.read(answer, tools=tools(True)) == (THOUGHT, "Six.", [])
    with pytest.raises(Forbidden):
        family.read(answer, tools=tools(), tool_choice="required")


@pytest.mark.parametrize("name", list(FAMILIES)[:3])
def test_a_string_with_a_format_is_enforced_as_json(actor, name):
    family = Family(actor, name)
    reply = family.reply_for(calling(arguments := {"code": "a", "since": "2020-02-03"}))
    quoted = reply.replace('<|"|>2020-02-03<|"|>', "2020-02-03")
    quoted = quoted.replace("2020-02-03", '"2020-02-03"')
    assert family.read(quoted, tools=tools(True))[2] == [arguments]
    with pytest.raises(Forbidden):
        family.read(quoted.replace("-02-", "-13-"), tools=tools(True))


@pytest.mark.parametrize("name", list(FAMILIES)[:3])
def test_references_are_followed_and_other_parameters_taken_if_allowed(actor, name):
    family, inner = Family(actor, name), {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    node = {"type": "object", "properties": {"inner": inner, "n": {"$ref": "#/$defs/n"}}}
    definitions = {"node": node, "n": {"type": "integer", "minimum": 1}}
    offered = tools(True, type="object", **{"$ref": "#/$defs/node", "$defs": definitions})
    arguments = {"inner": {"inner": None, "n": 2}, "n": 1, "no": "x", "z": [1]}
    assert family.read(family.reply_for(calling(arguments)), tools=offered)[2] == [arguments]
    for wrong in ({"inner": {"n": 0}}, {"n": "x"}):
        with pytest.raises(Forbidden):
            family.read(family.reply_for(calling(wrong)), tools=offered)


@pytest.mark.parametrize("name", list(FAMILIES)[:3])
def test_a_second_call_needs_parallel_tool_calls(actor, name):
    family, calls = Family(actor, name), [{"code": "a"}, {"code": "b"}]
    reply = family.reply_for(calling(*calls))
    assert family.read(reply, tools=tools(), tool_choice="required")[2] == calls
    with pytest.raises(Forbidden):
        family.read(reply, tools=tools(), parallel_tool_calls=False)


@pytest.mark.parametrize("marks", ["special", ""])
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_forced_calls_grammar_allows_is_read_as_valid_arguments(actor, name, marks):
    properties = PROPERTIES | {
        "either": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 50}]},
        "empty": {"enum": ["", "1", None]},
        "free": {},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": ["days", "free"]}
    family, draws = Family(actor, name, marks), random.Random(0)
    body = {"tools": tools(True, **schema), "tool_choice": "required", "parallel_tool_calls": False}
    request, spec = family.plan(**body)
    start = GrammarMatcher.compile(request.constraint, family.tokenizer, family.vocabulary)
    # Free text would seldom come to its closing tag by chance.
    closings = ("</think>", "<channel|>", "<|end|>", "</parameter>", "</arg_value>", '<|"|>', '"')
    closings = [family.tokenizer.encode(text, False) for text in closings]
    for _ in range(5):
        matcher, tokens, mask = start.copy(), [], start.mask()
        while mask:
            allowed = [t for t in range(family.vocabulary) if mask[t // 8] >> t % 8 & 1]
            is_free = len(allowed) > 100 and draws.random() < 0.7
            for token in draws.choice(closings) if is_free else [draws.choice(allowed)]:
                if not mask or not mask[token // 8] >> token % 8 & 1:
                    break
                tokens.append(token)
                mask = matcher.mask_after(token)
        text = family.tokenizer.decode([t for t in tokens if t != models.EOS], True)
        *_, call, (_, arguments) = ReplyParser(spec).add(text, True, True)
        assert call == ("call", "tide"), text
        assert jsonschema_rs.is_valid(schema, json.loads(arguments)), text


def test_a_strict_schema_that_tags_cannot_follow_is_refused(actor):
    offered = tools(True, oneOf=[{"required": ["a"]}, {"required": ["b"]}])
    with pytest.raises(InvalidRequest, match="must be one object"):
        Family(actor, "glm4moe").plan(tools=offered)


@pytest.mark.parametrize("name", FAMILIES)
def test_structured_output_follows_the_reasoning(actor, name):
    family = Family(actor, name)
    reply = family.reply_for({"role": "assistant", "reasoning": THOUGHT, "content": '{"at": 6}'})
    for body in (JSON_ANSWER, JSON_ANSWER | {"tools": tools()}):
        assert family.read(reply, **body) == (THOUGHT, '{"at": 6}', [])
        with pytest.raises(Forbidden):
            family.read(reply.replace("6", '"six"'), **body)


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_every_earlier_call_is_shown_with_its_reasoning_and_result(actor, name):
    message = calling({"code": "first"}, {"code": "second"}) | {"content": "One moment."}
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"at {i}"} for i in (0, 1)]
    prompt = Family(actor, name).prompt([*ASK, message, *results], tools=tools())
    turn = prompt.partition(ASK[0]["content"])[2]
    for shown in (THOUGHT, "One moment.", "first", "second", "at 0", "at 1"):
        assert turn.count(shown) == 1
    assert "at your disposal" not in prompt and "returned this" not in prompt


def test_gemma_reasons_on_after_a_result_and_can_be_told_not_to_reason(actor):
    family = Family(actor, "gemma4_v5")
    messages = [*ASK, calling({}), {"role": "tool", "tool_call_id": "call_0", "content": "6"}]
    assert family.read("So.<channel|>Six.", messages=messages) == ("So.", "Six.", [])
    assert "<|think|>" not in family.prompt(reasoning_effort="none")


def test_gpt_oss_always_reasons_and_continues_a_message_without_a_header(actor):
    family = Family(actor, "gptoss")
    with pytest.raises(ApiError, match="cannot turn reasoning off"):
        family.plan(reasoning_effort="none")
    body = {"continue_final_message": True, "add_generation_prompt": False}
    body["messages"] = [*ASK, {"role": "assistant", "content": "At"}]
    assert family.read(" six", **body, structured_outputs={"regex": " [a-z]+"}) == ("", " six", [])


@pytest.mark.parametrize(("name", "end"), FAMILIES.items())
def test_a_streamed_call_ends_the_turn_and_can_be_sent_back_on_both_routes(actor, name, end):
    reply = Family(actor, name).reply_for(calling({"code": "007"}))
    client, model = actor.says(reply + (end and f"{end}Made up.")), f"{name}+special"
    options = {"model": model, "messages": ASK, "tools": tools(), "reasoning_effort": "low"}
    chunks = [c.choices[0] for c in client.chat.completions.create(**options, stream=True)]
    assert "".join(getattr(c.delta, "reasoning", "") for c in chunks).strip() == THOUGHT
    (call,) = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert call.function.arguments == '{"code": "007"}' and not any(c.delta.content for c in chunks)
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("tool_calls", None)

    offered = [tools()[0]["function"] | {"type": "function"}]
    options = {"model": model, "tools": offered, "reasoning": {"effort": "low"}}
    named = {"type": "function", "name": "tide"}
    response = client.responses.create(input=ASK, tool_choice=named, **options)
    assert [item.type for item in response.output] == ["reasoning", "function_call"]
    assert len(THOUGHT) < response.usage.output_tokens_details.reasoning_tokens < 30
    result = {"type": "function_call_output", "call_id": response.output[1].call_id, "output": "6"}
    prompt = actor.prompt
    actor.says("").responses.create(input=[*ASK, *response.output, result], **options)
    assert actor.prompt.startswith(prompt + reply)
