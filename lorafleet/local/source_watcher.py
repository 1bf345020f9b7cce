"""Under `lorafleet up`, tries a refused adapter again when its source appears or is mended.

A source that a version is served from is never looked at, even after a fetch of it has failed, so
that only a person changes what is served.
"""

import asyncio
import time
from dataclasses import dataclass, replace
from pathlib import Path

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import fetching, folder
from lorafleet_adapters.sources.location import Source
from lorafleet_fleet.cluster.folder import FolderCluster
from lorafleet_fleet.resource import LoraAdapter, SourceSpec

_LOOK_SECONDS = 1.0
_LONGEST_SECONDS = 60.0  # between looks at a remote source, which may ration its calls

_Key = tuple[str, str, SourceSpec]  # an object, the save of its manifest, and one of its sources


@dataclass
class _Trail:
    tried: str | None  # the revision that the last fetch met, if it met any
    seen: str | None = None
    looks: int = 0
    due: float = 0.0
    look: asyncio.Task[None] | None = None


class SourceWatcher:
    def __init__(self, cluster: FolderCluster, root: Path) -> None:
        self._cluster = cluster
        self._root = root
        self._trails: dict[_Key, _Trail] = {}

    async def run(self) -> None:
        """It must begin before the reconciler does, to know the files that a fetch has met."""
        async with asyncio.TaskGroup() as looks:
            while True:
                seen, waiting = self._cluster.changes.count, False
                before, self._trails = self._trails, {}
                for adapter in self._cluster.adapters.values():
                    for spec in _unpolled_sources(adapter):
                        key = adapter.uid, adapter.reconcile_request, spec
                        trail = self._trails[key] = before.get(key) or _Trail(self._now(spec))
                        if not _may_be_mended(adapter, spec):
                            continue
                        waiting = True
                        if trail.due <= time.monotonic() and (not trail.look or trail.look.done()):
                            trail.look = looks.create_task(self._look(adapter, spec, trail))
                await self._cluster.changes.wait(seen, _LOOK_SECONDS / 2 if waiting else None)

    def _source(self, spec: SourceSpec) -> Source:
        return Source(spec.uri, spec.revision, spec.subfolder, self._root)

    def _now(self, spec: SourceSpec) -> str | None:
        try:
            return folder.get_revision(self._source(spec)) if spec.is_local else None
        except Refusal:
            return None

    async def _look(self, adapter: LoraAdapter, spec: SourceSpec, trail: _Trail) -> None:
        source, before = self._source(spec), trail.seen
        try:
            if spec.secret_ref and not spec.is_local:
                secret = await self._cluster.read_secret("", spec.secret_ref.name)
                source = replace(source, secret=secret)
            trail.seen = await fetching.get_revision(source)
        except Refusal:
            trail.seen = None
        is_new = trail.seen not in (None, trail.tried)
        if is_new and trail.seen == before:  # it has stood, so the copy is not still under way
            trail.tried = trail.seen
            self._cluster.retry(adapter.uid)
        trail.looks += 1
        slower = 1 if spec.is_local or trail.seen != before else trail.looks
        trail.due = time.monotonic() + min(_LOOK_SECONDS * slower, _LONGEST_SECONDS)


def _unpolled_sources(adapter: LoraAdapter) -> list[SourceSpec]:
    sources = (adapter.spec.source, adapter.spec.canary and adapter.spec.canary.source)
    return [source for source in sources if source and not source.poll_interval]


def _may_be_mended(adapter: LoraAdapter, source: SourceSpec) -> bool:
    """A folder that is half copied may be refused for any reason."""
    status = adapter.status
    served = (status.source, status.canary and status.canary.source)
    if any(one and one.place == source.redacted().place for one in served):
        return False
    stalled = status.condition("Stalled")
    return stalled is not None and (source.is_local or stalled.reason == Reason.SOURCE_NOT_FOUND)
