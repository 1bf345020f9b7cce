"""A pod's real routes, templates and grammars before an engine that says what it is told to."""

import asyncio
import contextlib
import functools
import threading
from importlib import metadata
from types import SimpleNamespace

import httpx
import openai
import uvicorn

from lorafleet_adapters.artifact import Text
from lorafleet_fleet.serving import lifecycle, web
from lorafleet_server.api.generation import GenerationService
from lorafleet_server.api.routes.openai import openai_routes
from lorafleet_server.api.routes.tokenize import token_routes
from lorafleet_server.engine.request import EngineError, Limits, Output, Token
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import models

MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"]
MARKS += ["[TOOL_CALLS]", "[ARGS]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
MARKS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|channel|>"]
MARKS += ["<|start|>", "<|end|>", "<|message|>", "<|constrain|>"]
MARKS += ["<|observation|>", "<|tool_response>", "<|call|>", "<|return|>"]
FAULT = "\0"  # in a script: the engine fails here


def _template(call, check="", ending=""):
    return (
        "{% for t in tools or [] %}offer {{ t.function | tojson }}\n{% endfor %}"
        "{% for m in messages %}" + check + "<s>{{ m.role }}"
        "{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %}: "
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}</s>\n{% endfor %}"
        "<s>assistant: " + ending
    )


_CALL = "{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}"
_HERMES = f"<tool_call>{_CALL}</tool_call>"
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one for ipython') }}{% endif %}"
_NINE = "{{ raise_exception('nine') if m.tool_call_id and m.tool_call_id | length != 9 }}"
TEMPLATES = {
    "plain": models.TEMPLATE,
    "strict-roles": "{% for m in messages %}{% if (m.role == 'user') == loop.index is even %}"
    "{{ raise_exception('take turns') }}{% endif %}<s>{{ m.content }}{% endfor %}",
    "unknown": _template(f"<invoke={_CALL}>"),
    "hermes": _template(_HERMES),
    "llama": _template(f'"parameters" {_CALL}', _ONE_CALL),
    "mistral": _template(f"[TOOL_CALLS]{_CALL}", _NINE),
    "later-mistral": _template(f"[TOOL_CALLS][ARGS]{_CALL}"),
    "thinker": _template(_HERMES, ending="{{ '<think></think>' if enable_thinking is false }}"),
    "opener": _template(_HERMES, ending="<think>\n"),
}


def published(name):
    """A family's own template, as TRL ships it."""
    path = metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text("utf-8")


def with_marks(tokenizer, template, kind):
    """An adapter's tokenizer, in which the marks are `special` tokens, `added` ones, or none."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": i, "content": mark, "special": kind == "special", **flags}
        for i, mark in enumerate(MARKS if kind else [], models.VOCAB)
    ]
    return tokenizer.for_adapter(Text(chat_template=template, added_tokens=added))


def tool(name, strict=None, **types):
    properties = {field: {"type": kind} for field, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "parameters": parameters} | ({"strict": strict} if strict else {})


class Actor:
    """The engine, loader, holdings and metrics. A model's name is a template's, and then
    `+special` or `+added` if the marks are to be tokens. A token that a mask forbids is a 500."""

    limits, has_stopped = Limits(models.VOCAB + len(MARKS), 4096), False
    base = SimpleNamespace(served_name="plain")

    def __init__(self, base):
        self.script, self.prompt, self.was_guided = "", "", False
        self.base_tokenizer = Tokenizer(base, None)
        self._extended = functools.cache(self._extend)

    def says(self, script):
        self.script = script
        return self.client

    async def resolve(self, model, *_):
        return model

    def in_use(self, _):
        return contextlib.nullcontext()

    def request(self, *_):
        return contextlib.nullcontext(lambda output: None)

    async def tokenizer(self, name):
        return self._extended(name, self.base_tokenizer.parsers)

    def set_mask(self, request, mask):
        request.put_nowait(mask)

    async def generate(self, prompt, sampling, adapter, group):
        tokenizer, masks = await self.tokenizer(adapter), asyncio.Queue()
        self.prompt, self.was_guided = tokenizer.decode(prompt, True), bool(sampling.first_mask)
        masks.put_nowait(sampling.first_mask)
        for count, token in enumerate([*tokenizer.encode(self.script, False), models.EOS], 1):
            if token == ord(FAULT):
                raise EngineError("the script says so")
            if sampling.first_mask and not (await masks.get())[token // 8] >> token % 8 & 1:
                raise EngineError(f"the grammar forbids token {count}")
            cut = "length" if count == sampling.max_tokens else None
            yield Output(masks, Token(token), "stop" if token in sampling.stop_tokens else cut, 16)

    def _extend(self, name, _parsers):
        template, _, kind = name.partition("+")
        return with_marks(self.base_tokenizer, TEMPLATES.get(template) or published(template), kind)


@contextlib.contextmanager
def acting(base):
    actor, app = Actor(base), web.create_app("actor")
    service = GenerationService(actor, actor, actor, actor)
    app.include_router(openai_routes(service, "pod", {}))
    app.include_router(token_routes(service))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with lifecycle.bind("127.0.0.1", 0) as listener:
        listener.listen()
        url = f"{lifecycle.url_of(*listener.getsockname())}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        try:
            with (
                openai.OpenAI(base_url=url, api_key="unused", **options) as actor.client,
                httpx.Client(base_url=url, timeout=60) as actor.http,
            ):
                yield actor
        finally:
            server.should_exit = True
            thread.join()
