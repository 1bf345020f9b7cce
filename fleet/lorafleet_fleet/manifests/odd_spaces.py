"""Spaces that YAML takes for letters. They come with text that is copied from a web page."""

import re
import unicodedata

_WIDE = "\u00a0\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = "\u200b\u2060"
_ODD = f"[{_WIDE}{_INVISIBLE}]"


def normalise(text: str) -> str:
    """Turns wide spaces into plain ones, and removes invisible ones."""
    return re.sub(f"[{_INVISIBLE}]", "", re.sub(f"[{_WIDE}]", " ", text))


def at_an_end(value: str) -> str | None:
    """The odd space that a value begins or ends with, if any."""
    found = re.search(rf"\A{_ODD}|{_ODD}\Z", value)
    return found[0] if found else None


def find_culprit(text: str, near: int) -> tuple[int, str]:
    """The line and the odd space that most likely caused an error at the line `near`."""
    # In indentation or after a colon, then before any comment, and then anywhere.
    for before in (r"[ -]*|[^#:]*: *", "[^#]*", ".*"):
        pattern = re.compile(f"(?:{before})({_ODD})")
        lines = enumerate(text.split("\n"), 1)
        if found := [
            (number, match[1]) for number, line in lines if (match := pattern.match(line))
        ]:
            break
    return min(found, key=lambda one: abs(one[0] - near))


def describe(character: str) -> str:
    """The error message for an odd space."""
    name = unicodedata.name(character).lower().replace("no-break", "non-breaking")
    return (
        f"it has {'an' if name[0] in 'ei' else 'a'} {name} (U+{ord(character):04X}), which YAML "
        "takes for a letter. Type the line again, with plain spaces"
    )
