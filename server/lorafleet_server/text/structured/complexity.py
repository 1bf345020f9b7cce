"""Finds out, before any answer begins, whether a grammar would become too costly in mid-answer.

llguidance builds its automata as it goes, and fails when one token needs too much work. So answers
get wide limits, and a grammar must first pass a random walk under far narrower ones. A walk may
never reach a pattern that lies deep in a schema, so each pattern gets a walk of its own.
"""

import contextlib
import json
import random
import re
import string
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

MOST_OPTIONAL = 2000  # properties of one object; a token's cost grows as their square
_STEPS, _FEWEST_STEPS, _STEPS_IN_ALL = 64, 4, 2048
_END, _SPECIAL = 256, b"\xff"
_PAST_A_LIMIT = re.compile("too many|max is", re.IGNORECASE)
_ALLOWED = 200  # in llguidance's bias


def limits(grammar: str, is_trial: bool = False) -> LLParserLimits:
    """llguidance's limits for a grammar. They grow with it, so none fails for its width alone."""
    items = 2000 + len(grammar)
    return LLParserLimits(
        max_items_in_row=items,
        step_max_items=items * (25 if is_trial else 250),
        step_lexer_fuel=(500_000 + 2 * len(grammar)) * (1 if is_trial else 20),
        max_lexer_states=10_000 + len(grammar) // 8 if is_trial else 1_000_000,
        verbose_errors=False,
    )


class _Words:
    """Bytes and made-up words, which branch as a model's vocabulary does."""

    bos_token_id, eos_token_id = None, _END

    def __init__(self) -> None:
        draws, letters = random.Random(0), 4 * string.ascii_lowercase + string.printable[:95]
        words = {"".join(draws.choices(letters, k=draws.randint(2, 8))) for _ in range(8000)}
        self.tokens = [*(bytes([byte]) for byte in range(_END)), _SPECIAL + b"<end>"]
        self.tokens += [word.encode() for word in sorted(words)]

    def __call__(self, data: bytes) -> list[int]:
        return list(data)


def trial_tokens() -> LLTokenizer:
    """A synthetic vocabulary for the random walks."""
    return LLTokenizer(TokenizerWrapper(_Words()))


def problem_with(grammar: str, tokens: LLTokenizer) -> str | None:
    """Why a grammar is invalid or too costly, if it is. Call it only in a worker."""
    parts = [part for schema in _schemas(grammar) for part in _objects(schema)]
    if (widest := max(map(_optional, parts), default=0)) > MOST_OPTIONAL:
        return f"an object has {widest:,} optional properties, and may have {MOST_OPTIONAL:,}."
    if error := LLMatcher.validate_grammar(grammar, limits=limits(grammar)):
        return error
    patterns = dict.fromkeys(pattern for part in parts for pattern in _patterns(part))
    steps = max(_FEWEST_STEPS, min(_STEPS, _STEPS_IN_ALL // (len(patterns) or 1)))
    for pattern in patterns:
        alone = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        if error := _walk(alone, tokens, steps):
            return f"the pattern {pattern[:100]!r} is too complex ({error}). Simplify it."
    if error := _walk(grammar, tokens, _STEPS):
        return f"it is too complex ({error}). Simplify it."
    return None


def _walk(grammar: str, tokens: LLTokenizer, steps: int) -> str:
    """Walks a grammar at random, and returns the limit that it hits, if any.

    Other errors are ignored, since the grammar may name tokens that only the real model has.
    """
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits(grammar, is_trial=True))
    draws = random.Random(0)
    for _ in range(steps):
        if forced := matcher.compute_ff_bytes().partition(_SPECIAL)[0]:
            matcher.consume_tokens(list(forced))
        bias = bytearray(matcher.compute_logit_bias())
        bias[_END] = 0
        if matcher.is_stopped() or _ALLOWED not in bias:
            break
        matcher.consume_token(bias.find(_ALLOWED, draws.randint(0, bias.rfind(_ALLOWED))))
    error = matcher.get_error().removesuffix("<non-verbose/>").strip()
    return error if _PAST_A_LIMIT.search(error) else ""


def _schemas(grammar: str) -> Iterator[Any]:
    """The JSON schemas that a grammar is, or holds."""
    end = 0
    for mark in re.finditer(r"(^|%json)\s*(?={)", grammar):
        if mark.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):  # llguidance will say why
                schema, end = json.JSONDecoder().raw_decode(grammar, mark.end())
                yield schema


def _objects(schema: Any) -> Iterator[dict[str, Any]]:
    pending = [schema]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _optional(part: dict[str, Any]) -> int:
    properties, required = part.get("properties"), part.get("required")
    if not isinstance(properties, dict):
        return 0
    return len(properties) - (len(required) if isinstance(required, list) else 0)


def _patterns(part: dict[str, Any]) -> Iterator[str]:
    if isinstance(pattern := part.get("pattern"), str):
        yield pattern
    if isinstance(by_pattern := part.get("patternProperties"), dict):
        yield from by_pattern
