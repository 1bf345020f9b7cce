"""Reasoning and tool calls are found in a reply's text, however it is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_server.text.parsing.reasoning import thinking_after
from lorafleet_server.text.parsing.reply import ReplyParser, ReplySpec
from lorafleet_server.text.tools.formats import HERMES, LATER_MISTRAL, LLAMA, MISTRAL, format_of

FORMS = [HERMES, LLAMA, MISTRAL, LATER_MISTRAL]
NAMES = frozenset({"tide", "chart.plot"})
TIDE = '{"name": "tide", "arguments": {"port": "Brest"}}'
CALL = [("call", "tide"), ("arguments", '{"port": "Brest"}')]


def read(pieces, **shape):
    reader, parts = ReplyParser(ReplySpec(**{"tool_names": NAMES} | shape)), []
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


def test_text_and_forced_arguments_are_not_held_back():
    free = ReplyParser(ReplySpec(tool_names=NAMES, thinking="maybe"))
    assert free.add("High at <", False) == [("text", "High at")]
    assert free.add("6", False) == [("text", " <6")]
    forced = ReplyParser(ReplySpec(tool_names=NAMES, must_call=True))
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
        ("<tool_call><function={{ call.name }}>", None, None),
        ('ipython {"name": "{{ call.name }}", "parameters": ', None, LLAMA),
        ("[TOOL_CALLS]{{ calls | tojson }}", None, MISTRAL),
        ("[TOOL_CALLS]{{ call.name }}[ARGS]", None, LATER_MISTRAL),
        ("{{ messages }}", None, None),
        ("<tool_call>", "llama3_json", LLAMA),
    ],
)
def test_the_format_follows_the_template_unless_it_is_forced(template, forced, expected):
    assert format_of(template, forced) is expected
