"""A program that was written against a release keeps working: surface.txt has what it may use."""

import os
from pathlib import Path

import pytest

from support.started import servers
from support.surface import surface

PINNED = Path(__file__).with_name("surface.txt")
REGENERATE = "UPDATE_SURFACE=1 .venv/bin/pytest tests/lorafleet/test_surface.py"
SEPARATOR = "  ::  "


def written(parts):
    lines = [f"# The public surface. Written by: {REGENERATE}"]
    for title, entries in parts.items():
        lines += ["", f"## {title}"]
        lines += [f"{name}{SEPARATOR}{facts}" if facts else name for name, facts in entries.items()]
    return "\n".join(lines) + "\n"


def entries_in(text):
    entries = {}
    for part in text.split("\n## ")[1:]:
        title, *lines = filter(None, part.splitlines())
        for line in lines:
            name, _, facts = line.partition(SEPARATOR)
            entries[f"{title}: {name}"] = facts
    return entries


def differences(pinned, current):
    old, new = entries_in(pinned), entries_in(current)
    broken = [f"removed  {name}" for name in old if name not in new]
    broken += [
        f"changed  {name}\n    was  {old[name]}\n    now  {new[name]}"
        for name in old
        if new.get(name, old[name]) != old[name]
    ]
    added = [f"added    {name}" for name in new if name not in old]
    headings = (
        "A BROKEN PROMISE, unless all that worked still does. Put it back:",
        "New. List it in the docs, and see that it asks nothing more of existing users:",
    )
    groups = zip(headings, (broken, added), strict=True)
    return [line for heading, lines in groups if lines for line in (heading, *lines)]


def test_the_public_surface_is_the_one_that_is_pinned(base, tmp_path):
    current = written(surface(servers(base, tmp_path)))
    lines = differences(PINNED.read_text(), current)
    if os.environ.get("UPDATE_SURFACE"):
        PINNED.write_text(current)
    elif lines:
        pytest.fail("\n".join([*lines, f"To pin what is there now: {REGENERATE}"]), pytrace=False)


def test_a_failure_tells_what_is_broken_from_what_is_new():
    before = written({"Commands": {"up --gone": "", "up --port": "default 1", "up --same": "x"}})
    after = written({"Commands": {"up --new": "", "up --port": "default 2", "up --same": "x"}})
    promise, removed, changed, new, added = differences(before, after)
    assert promise.startswith("A BROKEN PROMISE") and new.startswith("New.")
    assert (removed, added) == ("removed  Commands: up --gone", "added    Commands: up --new")
    assert changed == "changed  Commands: up --port\n    was  default 1\n    now  default 2"
