"""Reasoning and tool calls are found in a reply's text, however it is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_server.text.parsing.reasoning import GEMMA_THOUGHT, thinking_after
from lorafleet_server.text.parsing.reply import ReplyParser, ReplySpec
from lorafleet_server.text.tools.formats import (
    GEMMA,
    GLM,
    HARMONY,
    HERMES,
    LATER_MISTRAL,
    LLAMA,
    MISTRAL,
    QWEN_XML,
    format_of,
)
from lorafleet_server.text.tools.schema import Tool

FORMS = [HERMES, LLAMA, MISTRAL, LATER_MISTRAL]
LATER_FORMS = [QWEN_XML, GLM, GEMMA, HARMONY]
TOOLS = {
    "tide": Tool("tide", {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}),
    "chart.plot": Tool("chart.plot"),
}
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>"
KEYED = "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value></tool_call>"
BRACED = '<|tool_call>call:tide{port:<|"|>Brest<|"|>}'
SENT = '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}'
NEXT = "<|end|><|start|>assistant"
TIDE = '{"name": "tide", "arguments": {"port": "Brest"}}'
CALL = [("call", "tide"), ("arguments", '{"port": "Brest"}')]


def read(pieces, **shape):
    reader, parts = ReplyParser(ReplySpec(**{"tools": TOOLS} | shape)), []
    for place, piece in enumerate(pieces, 1):
        for kind, text in reader.add(piece, place == len(pieces)):
            if parts and parts[-1][0] == kind != "call":
                text = parts.pop()[1] + text
            parts.append((kind, text))
    return parts


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, f"Wait.\n<tool_call>\n{TIDE}\n</tool_call>\n", [("text", "Wait."), *CALL]),
        (HERMES, f"<tool_call>{TIDE}</tool_call>\n<tool_call>{TIDE}", CALL * 2),
        (HERMES, f"<tool_call>{TIDE}</tool_call> Done.", [*CALL, ("text", " Done.")]),
        (HERMES, '<tool_call>{"name": "tide"}', [("call", "tide"), ("arguments", "{}")]),
        (HERMES, r'<tool_call>{"arguments": "{\"port\":\"Brest\"}", "name": "tide"}', CALL),
        (HERMES, f"<tool_call>{{ <tool_call>{TIDE}", [("text", "<tool_call>{ "), *CALL]),
        (LLAMA, TIDE.replace("arguments", "parameters"), CALL),
        (LLAMA, f"<|python_tag|>{TIDE}; {TIDE}", CALL * 2),
        (MISTRAL, f'[TOOL_CALLS][{TIDE[:-1]}, "id": "a12345678"}}, {TIDE}]', CALL * 2),
        (MISTRAL, 'So[TOOL_CALLS]tide[ARGS]{"port":"Brest"}', [("text", "So"), *CALL]),
        (MISTRAL, '[TOOL_CALLS]tide[CALL_ID]a12345678[ARGS]{"port": "Brest"}', CALL),
        (QWEN_XML, f"Wait.\n\n{XML}\n</tool_call>\n{XML}", [("text", "Wait."), *CALL * 2]),
        (QWEN_XML, XML.replace("\n", "").replace("</function>", "</tool_call>"), CALL),
        (QWEN_XML, f"<tool_call> {XML}", [("text", "<tool_call> "), *CALL]),
        (GLM, KEYED + KEYED.replace("<arg", "\n<arg"), CALL * 2),
        (GLM, "<tool_call>tide</tool_call>", [("call", "tide"), ("arguments", "{}")]),
        (GEMMA, f"{BRACED}<tool_call|>{BRACED}", CALL * 2),
        (GEMMA, '<|tool_call>call:tide{ "port" : "Brest" }<tool_call|>', CALL),
        (GEMMA, BRACED.replace("port", '<|"|>port<|"|>'), CALL),
        (GEMMA, '<|tool_call>call:tide{days:<|"|>2<|"|>}', [CALL[0], ("arguments", '{"days": 2}')]),
        (GEMMA, BRACED.replace("port", "a:b"), [CALL[0], ("arguments", '{"a:b": "Brest"}')]),
        (GEMMA, "<|tool_call>call:tide{a : True}", [CALL[0], ("arguments", '{"a": true}')]),
        (HARMONY, SENT, CALL),
        (
            HARMONY,
            SENT.replace("Brest", "<|end|>"),
            [CALL[0], ("arguments", '{"port": "<|end|>"}')],
        ),
        (HARMONY, "<|channel|>final<|message|><|end|> ends.<|end|>", [("text", "<|end|> ends.")]),
        (HARMONY, ' to=tide<|channel|>analysis<|message|>{"port": "Brest"}<|call|>', CALL),
        (HARMONY, f"<|channel|>commentary<|message|>Wait.{NEXT}{SENT}", [("text", "Wait."), *CALL]),
        (HARMONY, SENT[:-1], [("text", 'to=functions.tide {"port":"Brest"')]),
        (HARMONY, "<|channel|>analysis to=python<|message|>1+1", [("text", "to=python 1+1")]),
        (HARMONY, "<|channel|>fin", []),
    ],
)
def test_calls_are_read_as_each_family_writes_them(form, text, expected):
    assert read([text], tool_format=form) == read(text, tool_format=form) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "a < b, and <tool_cal"),
        (HERMES, "Write <tool_call> and then </tool_call>.\n"),
        (HERMES, f"<tool_call>{TIDE[:-1]}"),
        (HERMES, f"<tool_call>\n{TIDE.replace('tide', 'moon')}\n</tool_call>"),
        (HERMES, '<tool_call>{"name": "tide", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "tide", "port": "Brest"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "tide", "arguments": {"a": 1e999}}'),
        (HERMES, r'<tool_call>{"name": "tide", "arguments": {"a": "\ud800"}}'),
        pytest.param(HERMES, "<tool_call>" + "[" * 3000 + "]" * 3000, id="deep"),
        (HERMES, TIDE),
        (LLAMA, '{"name": "tide"}'),
        (LLAMA, f"You could send {TIDE}"),
        (LLAMA, '<|python_tag|>search.call(query="tides")'),
        (MISTRAL, f"[TOOL_CALLS] [{TIDE}, 4]"),
        (MISTRAL, "[TOOL_CALLS] []"),
        (MISTRAL, "[TOOL_CALLS]tide is high"),
        (QWEN_XML, XML[:-1]),
        (QWEN_XML, XML.replace("tide", "moon")),
        (QWEN_XML, XML.replace("port>", "port\n")),
        (QWEN_XML, XML.replace("port", "days").replace("Brest", "1e999")),
        (GLM, KEYED[:-1]),
        (GLM, "<tool_call>tide is high</tool_call>"),
        (GEMMA, BRACED[:-1]),
        (GEMMA, "<|tool_call>call:tide{at:12:30}<tool_call|>"),
        (GEMMA, "<|tool_call>call:tide{port:Brest}<tool_call|>"),
        pytest.param(GEMMA, BRACED[:27] + "[" * 3000 + "]" * 3000 + "}", id="deep-gemma"),
        (HARMONY, "An adapter answers at once."),
    ],
)
def test_what_only_looks_like_a_call_comes_back_as_text(form, text):
    assert read([text], tool_format=form) == read(text, tool_format=form) == [("text", text)]


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("bot:", "\n<think>Hm.</think>\n\nYes", [("reasoning", "Hm."), ("text", "Yes")]),
        ("<think>\n", "Hm.</think>Yes", [("reasoning", "Hm."), ("text", "Yes")]),
        ("<think>\n", "<think>Hm. </thi", [("reasoning", "Hm. </thi")]),
        ("bot:", " <thin air> <think>", [("text", " <thin air> <think>")]),
        ("</think>\n\n", "<think>No", [("text", "<think>No")]),
        (
            "<think>",
            f"<tool_call>{TIDE}</think><tool_call>{TIDE}",
            [("reasoning", f"<tool_call>{TIDE}"), *CALL],
        ),
    ],
)
def test_reasoning_is_set_apart_whoever_opens_it(prompt, text, expected):
    assert read(text, thinking=thinking_after(prompt)) == expected


def test_gemmas_thoughts_and_harmonys_analysis_are_reasoning():
    expected = [("reasoning", "Hm."), ("text", "Yes")]
    gemma = {"thinking": "maybe", "reasoning_tags": GEMMA_THOUGHT}
    assert read("<|channel>thought\nHm.\n<channel|>Yes", **gemma) == expected
    assert read("<|channel>thought\n<channel|>Yes", **gemma) == expected[1:]
    harmony = f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|>Yes"
    assert read(harmony, thinking="maybe", tool_format=HARMONY) == expected
    assert read(harmony, thinking="no", tool_format=HARMONY) == [("text", "Hm.\nYes")]


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '\n  "a" \\\n', '\n  "a" \\\n'),
        ({"type": "string"}, "a</parameter></tool_cal>b", "a</parameter></tool_cal>b"),
        ({"type": "string"}, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/name"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
        ({"type": [{}], "anyOf": 4, "$ref": 4}, "4", 4),
    ],
)
def test_a_value_between_tags_is_typed_by_the_schema(schema, text, expected, must_call):
    definitions = {"name": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}}
    tools = {"tide": Tool("tide", {"properties": {"port": schema}, "$defs": definitions})}
    reply = XML.replace("Brest", text)
    _, (_, arguments) = read(reply, tool_format=QWEN_XML, tools=tools, must_call=must_call)
    assert arguments == json.dumps({"port": expected})


@pytest.mark.parametrize(
    ("form", "text"), [(QWEN_XML, XML), (GLM, KEYED), (GEMMA, BRACED), (HARMONY, SENT)]
)
def test_a_forced_string_is_streamed_in_every_notation(form, text):
    parser = ReplyParser(ReplySpec(tools=TOOLS, tool_format=form, must_call=True))
    call, (_, arguments) = parser.add(text.rpartition("st")[0], False)
    assert call == CALL[0] and arguments.replace(" ", "") == '{"port":"Bre'


@pytest.mark.parametrize("schema", [{"type": "STRING"}, {"type": "str"}, {"pattern": "^[0-9]+$"}])
@pytest.mark.parametrize(("form", "text"), [(GLM, KEYED), (GEMMA, BRACED)])
def test_a_free_call_keeps_a_string_that_its_schema_states_loosely(form, text, schema):
    tools = {"tide": Tool("tide", {"properties": {"port": schema}})}
    parts = read(text.replace("Brest", "12"), tool_format=form, tools=tools)
    assert parts == [CALL[0], ("arguments", '{"port": "12"}')]


def test_text_and_forced_arguments_are_not_held_back():
    free = ReplyParser(ReplySpec(tools=TOOLS, thinking="maybe"))
    assert free.add("High at <", False) == [("text", "High at")]
    assert free.add("6", False) == [("text", " <6")]
    forced = ReplyParser(ReplySpec(tools=TOOLS, must_call=True))
    assert forced.add(f"<tool_call>\n{TIDE[:-5]}", False) == [
        CALL[0],
        ("arguments", '{"port": "Bre'),
    ]


FRAGMENTS = [
    *{mark for form in FORMS for mark in form.marks},
    *("<think>", "</think>", "</thi", "<tool", TIDE, TIDE[:20], "tide", "é"),
    *' \n;,{}[]"\\<',
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(sorted(FRAGMENTS)), max_size=12).map("".join),
    st.lists(st.integers(0, 120), max_size=20).map(sorted),
    st.sampled_from(FORMS),
    st.sampled_from(["no", "maybe", "begun"]),
    st.booleans(),
)
def test_a_stream_equals_the_whole_reply_however_it_is_cut(text, cuts, form, thinking, must_call):
    shape = {"tool_format": form, "thinking": thinking, "must_call": must_call}
    whole = read([text], **shape)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(pieces, **shape) == read([*text, ""], **shape) == whole
    if all(kind == "text" for kind, _ in whole) and thinking == "no" and not must_call:
        assert "".join(part for _, part in whole) == text


@pytest.mark.parametrize("form", LATER_FORMS, ids=lambda form: form.parser)
@settings(max_examples=60)
@given(data=st.data(), thinking=st.sampled_from(["no", "maybe", "begun"]), must_call=st.booleans())
def test_a_damaged_reply_is_read_alike_however_it_is_cut(form, data, thinking, must_call):
    text = form.written([("tide", '{"port": "Brest", "days": 2, "more": [{"a": "é"}]}')] * 2)
    shape = {"tool_format": form, "thinking": thinking, "must_call": must_call}
    if form is GEMMA:
        text, shape["reasoning_tags"] = f"<|channel>thought\nHm\n<channel|>{text}", GEMMA_THOUGHT
    elif form is HARMONY:
        text = f"<|channel|>analysis<|message|>Hm{NEXT}{text}"
    else:
        text = f"<think>Hm</think>{text}"
    places = st.integers(0, len(text))
    damage = st.tuples(places, st.integers(0, 30), st.sampled_from([*form.marks, *' \n"<{', ""]))
    for start, length, put in data.draw(st.lists(damage, max_size=2)):
        text = text[:start] + put + text[start + length :]
    text = text[: len(text) - data.draw(places)]
    cuts = sorted(data.draw(st.lists(places, max_size=20)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(pieces, **shape) == read([*text, ""], **shape) == read([text], **shape)


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("form", LATER_FORMS, ids=lambda form: form.parser)
def test_calls_in_other_notations_are_read_back_as_they_were_written(form, must_call):
    arguments = json.dumps({"a": [{"b": '{c:"\\'}, None], "é": -1.5e-9, "d": " e\n"})
    text = form.written([("chart.plot", arguments), ("tide", "{}")])
    if form is HARMONY and must_call:  # its grammar allows one call
        text = text.partition(NEXT)[0]
    parts = read(text, tool_format=form, must_call=must_call)
    assert parts[0] == ("call", "chart.plot") and json.loads(parts[1][1]) == json.loads(arguments)
    assert parts[2:] == [("call", "tide"), ("arguments", "{}")] * ("tide" in text)


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_back_as_they_were_written(form, must_call):
    awkward = json.dumps({"a": [{"b": form.written([("tide", "{}")]) + "\\"}], "é": -1.5e-9})
    calls = [("chart.plot", awkward), ("tide", "{}")]
    parts = read(form.written(calls), tool_format=form, must_call=must_call)
    assert [text for _, text in parts[::2]] == ["chart.plot", "tide"]
    assert [json.loads(text) for _, text in parts[1::2]] == [json.loads(awkward), {}]


@pytest.mark.parametrize(
    ("template", "forced", "expected"),
    [
        ("<tool_call>{{ call | tojson }}", None, HERMES),
        ("<tool_call><function={{ call.name }}>", None, QWEN_XML),
        ('ipython {"name": "{{ call.name }}", "parameters": ', None, LLAMA),
        ("[TOOL_CALLS]{{ calls | tojson }}", None, MISTRAL),
        ("[TOOL_CALLS]{{ call.name }}[ARGS]", None, LATER_MISTRAL),
        ("{{ messages }}", None, None),
        ("<tool_call>", "llama3_json", LLAMA),
        ("<tool_call>", "qwen3_xml", QWEN_XML),
        ("<tool_call>", "glm47", GLM),
        ("<tool_call>", "openai", HARMONY),
    ],
)
def test_the_format_follows_the_template_unless_it_is_forced(template, forced, expected):
    assert format_of(template, forced) is expected
