"""The way in to every source: fetch its files, or only look at its revision."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import folder, hub, revisions
from lorafleet_adapters.sources.location import Fetched, Source
from lorafleet_adapters.threads import in_own_thread


@contextlib.asynccontextmanager
async def fetched(source: Source) -> AsyncIterator[Fetched]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield await in_own_thread(lambda: _fetch(source, Path(scratch), download=True))


async def look(source: Source) -> str:
    """The revision that a fetch would give now."""
    return (await in_own_thread(lambda: _fetch(source, Path(), download=False))).revision


def may_be_unfinished(served: str | None, seen: str) -> bool:
    """Whether small files have landed beside the served weights, and new weights may follow."""
    return served is not None and revisions.only_small_files_differ(served, seen)


def _fetch(source: Source, scratch: Path, download: bool) -> Fetched:
    if source.uri.startswith("hf://"):
        return hub.fetch(source, scratch, download)
    if source.uri.startswith(("file://", "./")):
        return folder.fetch(source)
    scheme = source.uri.partition("://")[0]  # the rest may hold credentials
    message = f"lorafleet reads no {scheme} sources. Use hf://, file:// or ./ instead."
    raise Refusal(Reason.UNSUPPORTED_FEATURE, message)
