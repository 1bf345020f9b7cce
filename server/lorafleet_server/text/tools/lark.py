"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from lorafleet_fleet.serving.request_limits import excess
from lorafleet_server.text.tools.schema import Schema

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """A grammar that is being written. `tokens` has the ids of the marks that are special."""

    def __init__(self, marks: Sequence[str], tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self._marks = "|".join(map(re.escape, marks))
        self._lines = ["ANY: /(?s:.*)/"]
        self._names = self._size = 0
        self._until: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        """The whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """A name for a rule that is defined later, so that it can refer to itself."""
        self._names += 1
        return f"rule_{self._names}"

    def define(self, name: str, body: str, options: str = "") -> str:
        """Adds a rule. Raises a `ValueError` once the grammar is over the limit `schemaBytes`."""
        self._lines.append(f"{name}{options}: {body}")
        self._size += len(body)  # parameters may each repeat a large definition
        if problem := excess("schema_bytes", self._size, "it has more than {} bytes"):
            raise ValueError(problem)
        return name

    def rule(self, body: str, options: str = "") -> str:
        """Adds a rule, and returns its name."""
        return self.define(self.new_name(), body, options)

    def terminal(self, body: str) -> str:
        """Adds a lexeme, and returns its name."""
        return self.define(self.new_name().upper(), body)

    def literal(self, text: str) -> str:
        """Exactly this text, with each mark as a lexeme of its own."""
        pieces = filter(None, re.split(f"({self._marks})", text))
        return " ".join(map(self._lexeme, pieces))

    def json_lexemes(self, text: str) -> list[str]:
        """Splits a literal as JSON is split, since the lexer cannot back out of a JSON answer."""
        pieces = re.findall(f'{self._marks}|"[^"]*"|[:,] |.', text, re.DOTALL)
        # Only some of Mistral's models put a space after their mark.
        return ['" "?' if piece == " " else self._lexeme(piece) for piece in pieces]

    def until(self, mark: str) -> str:
        """Any text, and the mark: as its token, or spelt out, which reads the same."""
        if mark not in self._until:
            spelt = self.rule(f"ANY {json.dumps(mark)}", "[lazy]")
            is_token = mark in self.tokens
            self._until[mark] = f"({spelt} | ANY? {self._lexeme(mark)})" if is_token else spelt
        return self._until[mark]

    def _lexeme(self, text: str) -> str:
        return f"<[{self.tokens[text]}]>" if text in self.tokens else json.dumps(text)


def json_expression(schema: Schema, lenient: bool = False) -> str:
    """JSON that follows a schema. If `lenient`, keywords that cannot be enforced are left out."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': lenient}})}"
