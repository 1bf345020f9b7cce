"""Replies that the parsers must leave alone: with no thoughts after all, or with a parser off."""

from unittest import mock

import pytest

from lorafleet_adapters.text import chat
from lorafleet_server.text.parsing.reply import ReplyParser, ReplySpec
from lorafleet_server.text.parsing.settings import Parsers
from support.actor import acting, tool

ASK = [{"role": "user", "content": "When is high water?"}]
TOOLS = [{"type": "function", "function": tool("tide")}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def actor(base):
    with acting(base) as actor:
        yield actor


def replies(client, model, **options):
    """The reasoning, the content and the number of calls: of the whole reply, and of a stream."""
    options = {"model": model, "messages": ASK} | options
    whole = [client.chat.completions.create(**options).choices[0].message]
    deltas = [c.choices[0].delta for c in client.chat.completions.create(**options, stream=True)]
    return [
        (
            "".join(getattr(part, "reasoning", None) or "" for part in parts),
            "".join(part.content or "" for part in parts),
            sum(bool(call.id) for part in parts for call in part.tool_calls or ()),
        )
        for parts in (whole, deltas)
    ]


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("At six.", {}, ("", "At six.", 0)),
        ("At six.", {"extra_body": {"include_reasoning": False}}, ("", "At six.", 0)),
        ("At six.", {"stop": "."}, ("", "At six", 0)),
        (CALL, {"tools": TOOLS}, ("", "", 1)),
        ("At six.", {"max_tokens": 2}, ("At", "", 0)),
        ("<think>At six.", {}, ("At six.", "", 0)),
    ],
)
def test_a_reply_that_never_closes_the_templates_tag_is_content(actor, script, options, expected):
    assert replies(actor.says(script), "opener", **options) == [expected] * 2


def test_a_response_that_never_closes_the_templates_tag_is_a_message(actor):
    client, options = actor.says("At six."), {"model": "opener", "input": "When?"}
    *_, last = client.responses.create(**options, stream=True)
    for response in (client.responses.create(**options), last.response):
        assert [item.type for item in response.output] == ["message"]
        assert response.output_text == "At six."
        assert response.usage.output_tokens_details.reasoning_tokens == 0


def test_long_thoughts_are_streamed_and_a_long_answer_is_still_content():
    streamed, whole = (ReplyParser(ReplySpec(thinking="begun"), flag) for flag in (True, False))
    text = "a" * 1025
    assert streamed.add(text, False) == [("reasoning", text)] and not whole.add(text, False)
    assert streamed.add("", True, True) == whole.add("", True, True) == [("text", text)]


def test_each_parser_can_be_turned_off(actor, monkeypatch):
    def read(parsers, script=f"Hm.</think>{CALL}", **options):
        monkeypatch.setattr(actor.base_tokenizer, "parsers", parsers)
        whole, streamed = replies(actor.says(script), "opener", tools=TOOLS, **options)
        assert whole == streamed
        return whole

    no_calls, no_thoughts = Parsers(tool_call_parser="none"), Parsers(reasoning_parser="none")
    assert read(Parsers()) == ("Hm.", "", 1)
    prompt = actor.prompt
    assert read(no_calls) == ("Hm.", CALL, 0) and actor.prompt == prompt
    assert read(no_calls, tool_choice="required") == ("Hm.", "", 1)
    assert read(no_thoughts, reasoning_effort="high") == ("", "Hm.</think>", 1)


def test_a_tool_reaches_the_template_as_the_client_wrote_it(actor):
    function, written = {"strict": False, "name": "a"}, 'offer {"strict": false, "name": "a"}'
    client = actor.says("")
    client.chat.completions.create(model="hermes", messages=ASK, tools=[{"function": function}])
    assert written in actor.prompt
    client.responses.create(model="hermes", input="a", tools=[function | {"type": "function"}])
    assert written in actor.prompt


@pytest.mark.parametrize("model", ["thinker", "thinker+special", "opener"])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_known_template_is_rendered_once_for_a_request(actor, monkeypatch, model, tools):
    def ask():
        actor._extended.cache_clear()  # as a pod derives an adapter's tokenizer for each request
        client = actor.says("")
        client.chat.completions.create(
            model=model, messages=ASK, tools=tools, reasoning_effort="high"
        )

    ask()
    monkeypatch.setattr(chat._workers, "run", run := mock.Mock(wraps=chat._workers.run))
    ask()
    assert run.call_count == 1
