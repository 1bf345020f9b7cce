"""Reads what routing needs from a client's request. The body is forwarded, at most salted."""

import hashlib
import json
import random
from dataclasses import dataclass
from typing import Any

from lorafleet_fleet.serving import web

_BLOCK_CHARACTERS = 256  # a prompt is hashed in blocks of this size
_MOST_BLOCKS = 128
_PROMPT_FIELDS = ("cache_salt", "instructions", "input", "messages", "prompt")


@dataclass(frozen=True)
class ClientRequest:
    """A request to forward, and the facts that decide which pod gets it."""

    path: str
    body: bytes
    model: str
    canary_bucket: float  # from 0 to 100: a canary gets those below its percent
    prefixes: tuple[int, ...]  # a hash for each whole block of the prompt, with all before it
    namespaces: frozenset[str] | None = None  # whose adapters its key sees; None for all
    too_long_for: int = 0  # the largest context that a pod has refused it for


def parse_request(
    path: str, body: bytes, first_base: str, namespaces: frozenset[str] | None = None
) -> ClientRequest:
    """Reads a request's body, or raises a 400. `first_base` stands in for /tokenize's model."""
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
    for end in range(
        _BLOCK_CHARACTERS, min(len(prompt), _BLOCK_CHARACTERS * _MOST_BLOCKS) + 1, _BLOCK_CHARACTERS
    ):
        prefixes.append(hash((prefixes[-1], prompt[end - _BLOCK_CHARACTERS : end])))
    return ClientRequest(
        path, body, model, _canary_bucket(model, user), tuple(prefixes[1:]), namespaces
    )


def _salted(fields: dict[str, Any], namespaces: frozenset[str]) -> bytes:
    """Sets `cache_salt` by tenant, since a shared prefix would show in `usage` and in timing."""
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


def _canary_bucket(model: str, user: object) -> float:
    """A number that is the same for a user on every router, so a larger percent only adds users."""
    if not user or not isinstance(user, str):
        return random.random() * 100
    digest = hashlib.sha256(json.dumps([model, user]).encode()).digest()
    return int.from_bytes(digest[:4]) / 2**32 * 100
