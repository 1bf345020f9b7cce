"""Reads YAML as people save it. Each error has its line, and no message quotes a value."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import yaml

from lorafleet_adapters.reading.text import decode
from lorafleet_fleet.manifests import odd_spaces

T = TypeVar("T")

_VALUES_PER_CHARACTER = 10  # the most that YAML aliases may expand a file to


class YamlError(Exception):
    """A problem at one line of a YAML file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line


@dataclass(frozen=True)
class Document:
    """One YAML document: its value, and the nodes that know its lines."""

    value: object
    node: yaml.Node

    def error_at(self, place: Sequence[str | int], problem: str) -> YamlError:
        """An error at the line of that field, or of the nearest one around it."""
        return YamlError(self._find(place)[0].start_mark.line + 1, problem)

    def is_quoted(self, place: Sequence[str | int]) -> bool:
        """Whether that field's value was written in quotes, or as a block."""
        return bool(getattr(self._find(place)[1], "style", None))

    def _find(self, place: Sequence[str | int]) -> tuple[yaml.Node, yaml.Node]:
        """The field's key and its value."""
        node = found = self.node
        for step in place:
            if isinstance(node, yaml.MappingNode):
                pairs = ((key, value) for key, value in node.value if key.value == str(step))
                found, node = next(pairs, (found, node))
            elif isinstance(node, yaml.SequenceNode) and step in range(len(node.value)):
                found = node = node.value[step]
        return found, node


class _Loader(yaml.SafeLoader):
    pass


# Kubernetes reads an unquoted date as text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def interpret(data: bytes, convert: Callable[[list[Document]], T]) -> T:
    """Parses a file and passes its documents to `convert`, which may raise a `YamlError`.

    If the error goes away once odd spaces are made plain, the odd space is reported instead.
    """
    try:
        return convert(list(read(data)))
    except YamlError as error:
        first = error
    try:
        text = decode(data)
        if (plain := odd_spaces.normalise(text)) == text:
            raise first
        convert(list(read(plain.encode())))
    except (YamlError, UnicodeError) as other:
        if isinstance(other, UnicodeError) or other.args == first.args:
            raise first from None
    line, character = odd_spaces.find_culprit(text, first.line)
    raise YamlError(line, odd_spaces.describe(character))


def read(data: bytes) -> Iterator[Document]:
    """Parses a file's documents safely, or raises a `YamlError`."""
    try:
        text = decode(data).replace("\n\ufeff", "\n")  # files that were joined keep their BOMs
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise YamlError(line, "it is not Unicode text. Save it as UTF-8") from None
    try:
        loader, allowance = _Loader(text), _VALUES_PER_CHARACTER * len(text)
        while loader.check_node() and (node := loader.get_node()):
            allowance = _check(node, allowance)
            yield Document(loader.construct_document(node), node)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise YamlError(line, "it has a control character") from None
    except yaml.MarkedYAMLError as error:
        problem = str(error.problem)
        if re.search("alias|tag|decode|convert", problem):  # an unquoted password may look like one
            problem = "a value that begins with *, & or ! must be in quotes"
        elif "'\\t'" in problem:
            problem = "it has a tab. Indent with spaces"
        raise YamlError((error.problem_mark or loader.get_mark()).line + 1, problem) from None
    except RecursionError:
        raise YamlError(loader.line + 1, "it is nested too deeply") from None
    except (ValueError, LookupError, OverflowError):  # such as `!!int x`, which has no mark
        problem = "a value in the document that ends here is malformed. Put it in quotes"
        raise YamlError(loader.line + 1, problem) from None


def _check(top: yaml.Node, allowance: int) -> int:
    """Refuses repeated keys, and aliases that expand too far. Returns the allowance left."""
    nodes = [top]
    while nodes:
        node = nodes.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        if (allowance := allowance - len(node.value)) < 0:
            raise YamlError(node.start_mark.line + 1, "its aliases expand too far")
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
            continue
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise YamlError(key.start_mark.line + 1, "a key must be text (is this a template?)")
            # PyYAML lets a repeated key win, so a forgotten `---` would lose a whole object.
            if key.value in seen:
                problem = f"{key.value!r} is given twice (is a --- missing?)"
                raise YamlError(key.start_mark.line + 1, problem)
            seen.add(key.value)
            nodes.append(value)
    return allowance
