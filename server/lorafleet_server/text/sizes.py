"""The limits on a request that need no tokenizer, so that they hold before one is used."""

from lorafleet_fleet.request_limits import excess
from lorafleet_server.engine.request import InvalidRequest


def check_choices(n: int, prompts: int) -> None:
    if n < 1:
        raise InvalidRequest("n", "n must be 1 or more.")
    _check("n", "n", n, "n may be at most {}")
    _check("prompt", "choices", n * prompts, "A request may ask for {} choices in all")


def check_prompt(characters: int, parameter: str) -> None:
    _check(parameter, "prompt_characters", characters, "A prompt may have {} characters")


def check_schema(size: int, parameter: str) -> None:
    _check(parameter, "schema_bytes", size, f"{parameter} may have {{}} bytes")


def _check(parameter: str, limit: str, count: int, what: str) -> None:
    if problem := excess(limit, count, what):
        raise InvalidRequest(parameter, problem)
