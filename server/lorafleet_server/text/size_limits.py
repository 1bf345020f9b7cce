"""The limits on a request and on its reply. Each holds before the work that it bounds."""

from collections import Counter
from collections.abc import Callable, Sequence

from lorafleet_fleet.serving.request_limits import current, excess, json_parts, json_values
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.request import Constraint


def check_choices(n: int, prompts: int) -> None:
    if n < 1:
        raise InvalidRequest("n", "n must be 1 or more.")
    _check("n", "n", n, "n may be at most {}")
    _check("prompt", "choices", n * prompts, "A request may ask for {} choices in all")


def check_prompt(characters: int, parameter: str) -> None:
    _check(parameter, "prompt_characters", characters, "A prompt may have {} characters")


def check_prompt_tokens(tokens: int) -> None:
    """The engine holds a copy of the prompt for each choice."""
    _check("prompt", "prompt_tokens", tokens, "The prompts may have {} tokens in all, times n")


def check_arguments(texts: Sequence[str]) -> None:
    """Calls bring JSON as text, which the limits on a body's own JSON do not see."""
    check_prompt(sum(map(len, texts)), "messages")
    what = "The calls' arguments may have {} objects, arrays and fields in all"
    _check("messages", "json_parts", sum(map(json_parts, texts)), what)
    what = "The calls' arguments may have {} values in all"
    _check("messages", "json_values", sum(map(json_values, texts)), what)


def check_schema(size: int, parameter: str) -> None:
    _check(parameter, "schema_bytes", size, f"{parameter} may have {{}} bytes")


def check_constraint(constraint: Constraint | None) -> None:
    """Before it is parsed or made into a grammar. A schema as an object is parsed already."""
    if constraint and isinstance(constraint.value, str):
        check_schema(len(constraint.value), constraint.parameter)
    elif constraint and constraint.kind == "choice":
        check_schema(sum(len(text) + 2 for text in constraint.value), constraint.parameter)


def check_echo(characters: int, parameter: str = "echo") -> None:
    _check(
        parameter, "echo_characters", characters, "A reply may repeat {} characters of its request"
    )


def decoded_length(tokens: Sequence[int], spell: Callable[[int], bytes]) -> int:
    """In bytes, which are no fewer than its characters."""
    return sum(len(spell(token)) * count for token, count in Counter(tokens).items())


def check_scores(scores: int) -> None:
    """Of prompts."""
    _check("prompt_logprobs", "logprobs", scores, "A reply may hold {} log-probabilities")


def check_reply(tokens: int, logprobs: int | None, scores: int, length: str) -> None:
    """`tokens` is the most that all choices may generate, and `scores` are those of prompts."""
    remedy = f"Lower {length} or n, or send fewer prompts: a reply may hold {{}}"
    _check(length, "reply_tokens", tokens, f"{remedy} tokens")
    if logprobs is not None:
        every = scores + tokens * (logprobs + 1)
        _check(length, "logprobs", every, f"{remedy} log-probabilities, alternatives included")


def room_in_reply(logprobs: int | None, scores: int) -> int:
    """The most tokens that `check_reply` lets through."""
    limits = current()
    if logprobs is None:
        return limits.reply_tokens
    return min(limits.reply_tokens, (limits.logprobs - scores) // (logprobs + 1))


def _check(parameter: str, limit: str, count: int, what: str) -> None:
    if problem := excess(limit, count, what):
        raise InvalidRequest(parameter, problem)
