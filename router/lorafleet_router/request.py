"""What routing needs to know of a client's request. The body goes on as it came, but for a salt."""

import hashlib
import json
import random
from dataclasses import dataclass
from typing import Any

from lorafleet_fleet.serving import web

_CHUNK, _CHUNKS = (
    256,
    128,
)  # characters in a step of a prefix, and the most steps that are told apart

_PROMPT_FIELDS = ("cache_salt", "instructions", "input", "messages", "prompt")


@dataclass(frozen=True)
class ClientRequest:
    path: str
    body: bytes
    model: str
    ticket: float  # from 0 to 100: a canary gets the requests that are below its percent
    prefixes: tuple[int, ...]  # a hash of each whole step of the prompt, with all before it
    namespaces: frozenset[str] | None = None  # whose adapters its key sees; None for all
    outgrows: int = 0  # the largest context that has been too small for it


def parse_request(
    path: str, body: bytes, first_base: str, namespaces: frozenset[str] | None = None
) -> ClientRequest:
    generates = path.startswith("/v1/")
    try:
        fields = json.loads(body)
        model, user = fields.get("model"), fields.get("user")
        if generates and namespaces is not None:
            body = _salted(fields, namespaces)
        parts = [fields[name] for name in _PROMPT_FIELDS if name in fields]
        prompt = json.dumps(parts, ensure_ascii=False)
    except (ValueError, AttributeError, RecursionError):
        raise web.not_json() from None
    if model is None and not generates:  # as in vLLM
        model = first_base
    if not isinstance(model, str):
        raise web.ApiError(400, "invalid_request", "model: a model's name is required", "model")
    if not generates:
        return ClientRequest(path, body, model, 100, (), namespaces)
    prefixes = [0]
    for end in range(_CHUNK, min(len(prompt), _CHUNK * _CHUNKS) + 1, _CHUNK):
        prefixes.append(hash((prefixes[-1], prompt[end - _CHUNK : end])))
    return ClientRequest(path, body, model, _ticket(model, user), tuple(prefixes[1:]), namespaces)


def _salted(fields: dict[str, Any], namespaces: frozenset[str]) -> bytes:
    """A cached prefix shows in `usage` and in time, so tenants must not share one."""
    own = fields.get("cache_salt")
    if not (own is None or (own and isinstance(own, str))):
        raise web.ApiError(400, "invalid_request", "cache_salt: must be some text", "cache_salt")
    fields["cache_salt"] = hashlib.sha256(
        json.dumps([sorted(namespaces), own]).encode()
    ).hexdigest()
    # A lone surrogate goes back to the escape that it came as.
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(
        errors="backslashreplace"
    )


def _ticket(model: str, user: object) -> float:
    """The same for a user on every router, so that a larger percent only adds users."""
    if not user or not isinstance(user, str):
        return random.random() * 100
    digest = hashlib.sha256(json.dumps([model, user]).encode()).digest()
    return int.from_bytes(digest[:4]) / 2**32 * 100
