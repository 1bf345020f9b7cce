"""Tools and reasoning in a chat, through the `openai` client."""

import json
import re

import openai
import pytest

from lorafleet_adapters.artifact import Text
from lorafleet_server.text.parsing.settings import Parsers
from support.actor import TEMPLATES, acting, tool

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "When is high water?"}]
TOOLS = [{"type": "function", "function": f} for f in (tool("tide", port="string"), tool("tides"))]
STRICT = [{"type": "function", "function": tool("tide", True, port="string")}]
NAMED = {"type": "function", "function": {"name": "tide"}}
ARGUMENTS = '{"port": "Sète"}'
TIDE = ("tide", ARGUMENTS)
BODY = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
ONE = {
    "hermes": f"<tool_call>\n{BODY}\n</tool_call>",
    "llama": BODY.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{BODY}]",
    "later-mistral": f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}",
}
TWO = {
    "hermes": f"{ONE['hermes']}\n{ONE['hermes']}",
    "mistral": f"[TOOL_CALLS][{BODY}, {BODY}]",
    "later-mistral": ONE["later-mistral"] * 2,
}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": tool("", at="integer")["parameters"]},
}
MODELS = [form + tokens for form in ONE for tokens in ("", "+special", "+added")]


@pytest.fixture(scope="module")
def actor(base):
    with acting(base) as actor:
        yield actor


def chat(client, model, **options):
    """The reasoning, text, calls and finish reason, on which a stream must agree."""
    options = {"model": model, "messages": ASK} | options
    (whole,) = client.chat.completions.create(**options).choices
    message = whole.message
    calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    chunks = [c.choices[0] for c in client.chat.completions.create(**options, stream=True)]
    streamed = {}
    for call in (call for chunk in chunks for call in chunk.delta.tool_calls or ()):
        assert bool(call.id) == bool(call.function.name) == (call.index not in streamed)
        name, arguments = streamed.get(call.index, (call.function.name, ""))
        streamed[call.index] = name, arguments + call.function.arguments
    assert streamed == dict(enumerate(calls))
    for field in ("reasoning", "content"):
        joined = "".join(getattr(chunk.delta, field, None) or "" for chunk in chunks)
        assert joined == (getattr(message, field, None) or "")
    assert [c.finish_reason for c in chunks if c.finish_reason] == [whole.finish_reason]
    return getattr(message, "reasoning", None), message.content, calls, whole.finish_reason


def is_forbidden(actor, script, model, **options):
    with pytest.raises(openai.InternalServerError) as error:
        actor.says(script).chat.completions.create(model=model, messages=ASK, **options)
    return "grammar forbids" in error.value.message


@pytest.mark.parametrize("model", MODELS)
def test_each_format_is_read_and_enforced_whether_or_not_its_marks_are_tokens(actor, model):
    form = model.partition("+")[0]
    one, called = ONE[form], (None, None, [TIDE], "tool_calls")
    assert chat(actor.says(one), model, tools=TOOLS) == called
    assert not actor.was_guided and actor.prompt.startswith('offer {"name": "tide"')
    assert chat(actor.client, model, tools=TOOLS, tool_choice="required") == called
    assert chat(actor.client, model, tools=TOOLS, tool_choice=NAMED)[2:] == ([TIDE], "stop")
    assert is_forbidden(actor, "At six.", model, tools=TOOLS, tool_choice="required")
    assert is_forbidden(actor, one.replace("tide", "tides"), model, tools=TOOLS, tool_choice=NAMED)


@pytest.mark.parametrize("model", MODELS)
def test_a_strict_tool_leaves_the_model_free_to_talk_but_not_to_break_its_schema(actor, model):
    form = model.partition("+")[0]
    said, lead = ("", "") if form == "llama" else ("Wait.", "Wait.\n")
    assert chat(actor.says(lead + ONE[form]), model, tools=STRICT)[1:3] == (said or None, [TIDE])
    assert chat(actor.says("Six <or> [so]"), model, tools=STRICT)[1:3] == ("Six <or> [so]", [])
    assert is_forbidden(actor, lead + ONE[form].replace('"Sète"', "4"), model, tools=STRICT)


@pytest.mark.parametrize("form", TWO)
def test_a_second_call_is_possible_only_with_parallel_tool_calls(actor, form):
    model = f"{form}+special"
    for choice in ("auto", "required"):
        options = {"tools": TOOLS, "tool_choice": choice}
        assert chat(actor.says(TWO[form]), model, **options)[2] == [TIDE, TIDE]
        options["parallel_tool_calls"] = False
        assert chat(actor.says(ONE[form]), model, **options)[2] == [TIDE]
        if form == "mistral":  # the list must close
            assert is_forbidden(actor, TWO[form], model, **options)
        else:
            assert chat(actor.says(TWO[form]), model, **options)[2] == [TIDE]


@pytest.mark.parametrize("form", ONE)
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits_the_schema(actor, form):
    options = {"model": f"{form}+special", "tools": TOOLS, "response_format": SCHEMA}
    assert chat(actor.says(ONE[form]), **options)[1:3] == (None, [TIDE])
    assert chat(actor.says('{"at":6}'), **options)[1:3] == ('{"at":6}', [])
    assert is_forbidden(actor, '{"at": "six"}', **options)


def test_allowed_tools_narrows_the_calls_and_not_the_prompt(actor):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    options = {"model": "hermes", "tools": TOOLS, "tool_choice": choice}
    assert chat(actor.says(ONE["hermes"]), **options)[2] == [TIDE]
    assert '"tides"' in actor.prompt
    assert is_forbidden(actor, ONE["hermes"].replace("tide", "tides"), **options)


def test_a_call_that_is_not_wanted_or_not_whole_comes_back_as_text(actor):
    client = actor.says(script := ONE["hermes"])
    assert chat(client, "hermes", tools=TOOLS, tool_choice="none") == (None, script, [], "stop")
    assert chat(client, "hermes", tools=TOOLS, max_tokens=48) == (None, script[:48], [], "length")
    forced = chat(client, "hermes", tools=TOOLS, tool_choice="required", max_tokens=48)
    assert forced == (None, None, [("tide", '{"port')], "length")
    stopped = chat(client, "hermes", tools=TOOLS, tool_choice="required", stop="ète")
    assert stopped[2:] == ([("tide", '{"port": "S')], "stop")


def sent_back(actor, model):
    """The prompt after two calls, which the client's own stream helper has put together."""
    client = actor.says(TWO["hermes"])
    with client.chat.completions.stream(model="hermes", messages=ASK, tools=STRICT) as stream:
        message = stream.get_final_completion().choices[0].message
    ids = [call.id for call in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": i, "content": f"at {n}"} for n, i in enumerate(ids)]
    actor.says("").chat.completions.create(
        model=model, messages=[*ASK, message.model_dump(), *results], tools=TOOLS
    )
    return actor.prompt, ids


def test_calls_and_results_reach_each_template_as_it_expects_them(actor):
    prompt, (first, second) = sent_back(actor, "hermes")
    assert first != second
    assert f"<tool_call>{second} tide {ARGUMENTS}</tool_call></s>\n<s>tool {first}: at 0" in prompt

    prompt, _ = sent_back(actor, "mistral")
    ids = re.findall(r"\[TOOL_CALLS\](\w+)", prompt)
    assert ids == re.findall(r"<s>tool ([a-zA-Z0-9]{9}):", prompt) and len(set(ids)) == 2
    reply = actor.says(ONE["mistral"]).chat.completions.create(
        model="mistral", messages=ASK, tools=TOOLS
    )
    assert re.fullmatch("[a-zA-Z0-9]{9}", reply.choices[0].message.tool_calls[0].id)

    prompt, _ = sent_back(actor, "llama")
    assert re.findall(r"<s>(\w+)", prompt) == ["user", *["assistant", "tool"] * 2, "assistant"]


@pytest.mark.parametrize("model", ["plain", "strict-roles"])
def test_what_a_template_would_drop_is_told_to_the_model_in_words(actor, model):
    prompt, _ = sent_back(actor, model)
    results = "tide returned this: at 0\ntide returned this: at 1"
    for shown in (json.dumps(TOOLS[0]["function"]), TWO["hermes"], results, "high water"):
        assert prompt.count(shown) == 1
    assert chat(actor.says(ONE["hermes"]), model, tools=TOOLS)[2] == [TIDE]


def test_a_template_with_another_tool_format_writes_its_own_prompt(actor):
    prompt, (first, _) = sent_back(actor, "unknown")
    assert prompt.startswith("offer ") and f"<invoke={first} tide {ARGUMENTS}>" in prompt
    call = "<invoke=tide>"
    assert chat(actor.says(call), "unknown", tools=TOOLS) == (None, call, [], "stop")
    forced = chat(actor.says(ONE["hermes"]), "unknown", tools=TOOLS, tool_choice="required")
    assert forced[2] == [TIDE]


def test_calls_are_read_in_the_format_of_the_template_for_tools(actor, monkeypatch):
    text = Text(TEMPLATES["plain"], named_templates={"tool_use": TEMPLATES["mistral"]})
    monkeypatch.setattr(actor, "_extended", lambda *_: actor.base_tokenizer.for_adapter(text))
    assert chat(actor.says(ONE["mistral"]), "any", tools=TOOLS)[2] == [TIDE]
    assert actor.prompt.startswith("offer ")


def test_the_settings_force_a_format_and_reasoning_on_any_template(actor, monkeypatch):
    client = actor.says(script := f"<think>Hm.</think>{ONE['llama']}")
    assert chat(client, "plain", tools=TOOLS) == (None, script, [], "stop")
    forced = Parsers(tool_call_parser="llama3_json", reasoning_parser="qwen3")
    monkeypatch.setattr(actor.base_tokenizer, "parsers", forced)
    assert chat(client, "plain", tools=TOOLS) == ("Hm.", None, [TIDE], "tool_calls")
    assert '"tool_name", "parameters"' in actor.prompt


@pytest.mark.parametrize("tokens", ["", "+special", "+added"])
@pytest.mark.parametrize(("template", "opening"), [("thinker", "<think>"), ("opener", "")])
def test_reasoning_comes_apart_and_is_free_of_the_answers_constraint(
    actor, template, opening, tokens
):
    thought = "{é} <\n" if tokens == "+special" else "{é} <tool_call>?\n"
    model, thoughts = template + tokens, f"{opening}{thought}</think>\n\n"
    for answer, options in [
        ("At six.", {}),
        ('{"at": 6}', {"response_format": SCHEMA}),
        ("6/7", {"extra_body": {"structured_outputs": {"regex": r"\d/\d"}}}),
        ("sixty", {"extra_body": {"structured_outputs": {"choice": ["six", "sixty"]}}}),
        ("aa", {"extra_body": {"structured_outputs": {"grammar": 'root ::= "a"+'}}}),
    ]:
        assert chat(actor.says(thoughts + answer), model, **options)[:2] == (thought, answer)
        assert not options or is_forbidden(actor, f"{thoughts}No.", model, **options)
    for choice in ("auto", "required"):
        reply = chat(actor.says(thoughts + ONE["hermes"]), model, tools=STRICT, tool_choice=choice)
        assert reply == (thought, None, [TIDE], "tool_calls")


def test_reasoning_is_counted_and_can_be_hidden_skipped_or_turned_off(actor):
    client = actor.says("<think>Hm.</think>Six")
    usage = client.chat.completions.create(model="thinker+special", messages=ASK, n=2).usage
    assert (usage.completion_tokens_details.reasoning_tokens, usage.completion_tokens) == (10, 18)
    assert chat(client, "thinker", extra_body={"include_reasoning": False})[:2] == (None, "Six")
    assert chat(client, "thinker", max_tokens=9) == ("Hm", None, [], "length")
    assert is_forbidden(actor, actor.script, "thinker", response_format=SCHEMA)
    off = {"response_format": SCHEMA, "reasoning_effort": "none"}
    assert is_forbidden(actor, '<think></think>{"at": 6}', "thinker", **off)
    assert chat(actor.says('{"at": 6}'), "thinker", response_format=SCHEMA)[1] == '{"at": 6}'


@pytest.mark.parametrize(
    ("parameter", "options"),
    [
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS[1:], "tool_choice": NAMED}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": "any"}),
        ("tools", {"tools": TOOLS * 2}),
        ("tools", {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}),
        ("tools", {"tools": [{"function": tool('a"b')}]}),
        ("tools", {"tools": [{"function": tool("a", True, b="no such type")}]}),
        ("messages", {"messages": [{"role": "tool", "content": "6"}]}),
        ("messages", {"messages": [{"role": "user"}]}),
        ("reasoning_effort", {"reasoning_effort": "high"}),
        ("reasoning_effort", {"model": "opener", "reasoning_effort": "none"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(actor, parameter, options):
    with pytest.raises(openai.BadRequestError) as error:
        actor.says("").chat.completions.create(**{"model": "hermes", "messages": ASK} | options)
    assert error.value.param == parameter
