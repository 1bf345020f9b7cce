"""What routing needs to know of a client's request. The body goes on as it came."""

import hashlib
import json
import random
from dataclasses import dataclass

from lorafleet_fleet import web

_CHUNK, _CHUNKS = (
    256,
    128,
)  # characters in a step of a prefix, and the most steps that are told apart


@dataclass(frozen=True)
class Ask:
    path: str
    body: bytes
    model: str
    ticket: float  # from 0 to 100: a canary gets the requests that are below its percent
    prefixes: tuple[int, ...]  # a hash of each whole step of the prompt, with all before it


def read(path: str, body: bytes) -> Ask:
    try:
        fields = json.loads(body)
        model, user = fields.get("model"), fields.get("user")
        prompt = json.dumps(fields.get("messages") or fields.get("prompt"), ensure_ascii=False)
    except (ValueError, AttributeError, RecursionError):
        raise web.not_json() from None
    if not isinstance(model, str):
        raise web.ApiError(400, "invalid_request", "model: a model's name is required", "model")
    prefixes = [0]
    for end in range(_CHUNK, min(len(prompt), _CHUNK * _CHUNKS) + 1, _CHUNK):
        prefixes.append(hash((prefixes[-1], prompt[end - _CHUNK : end])))
    return Ask(path, body, model, _ticket(model, user), tuple(prefixes[1:]))


def _ticket(model: str, user: object) -> float:
    """The same for a user on every router, so that a larger percent only adds users."""
    if not user or not isinstance(user, str):
        return random.random() * 100
    digest = hashlib.sha256(json.dumps([model, user]).encode()).digest()
    return int.from_bytes(digest[:4]) / 2**32 * 100
