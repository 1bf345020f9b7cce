"""A folder of manifests in the API server's place, for `lorafleet up`."""

import asyncio
import logging
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from lorafleet_fleet.cluster import Cluster, secret_keys
from lorafleet_fleet.manifests import (
    Manifest,
    ManifestError,
    ManifestFile,
    is_manifest_file,
    read_file,
)
from lorafleet_fleet.resource import LoraAdapter, Status

log = logging.getLogger(__name__)

_SCAN_SECONDS = 0.2


class FolderCluster(Cluster):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._files: dict[Path, ManifestFile] = {}
        self._saves: dict[Path, str] = {}  # when each was last read
        self._homes: dict[str, Path] = {}  # the file that each object is from

    async def watch(self) -> None:
        """Acts on a change once it has stood for a scan, since editors save in several steps."""
        before = self._look()
        while True:
            if before == (before := self._look()):
                self.scan()
            await asyncio.sleep(_SCAN_SECONDS)

    def scan(self) -> None:
        stamps = self._look()
        if stamps == self._stamps and self.listed:
            return
        saved = {path for path in stamps if stamps[path] != self._stamps.get(path)}
        self._stamps = stamps
        for path in saved:
            try:
                self._files[path] = read_file(path)
                self._saves[path] = str(stamps[path])
            except ManifestError as error:
                log.error("%s. Nothing in that file was applied.", error)
        self._files = {path: self._files[path] for path in stamps if path in self._files}

        known = {adapter.name: adapter for adapter in self.adapters.values()}
        found: dict[str, tuple[Path, LoraAdapter]] = {}
        entries = [
            (path, m.metadata.name, m) for path, file in self._files.items() for m in file.manifests
        ]
        # A name stays with its file, so that a copied manifest does not take it over.
        for path, name, manifest in sorted(entries, key=lambda e: self._homes.get(e[1]) != e[0]):
            if name in found:
                log.error("%s: %s is in %s already, which wins.", path, name, found[name][0])
            else:
                found[name] = path, _applied(manifest, known.get(name), self._saves[path])
        self._homes = {name: path for name, (path, _) in found.items()}
        for name in known.keys() - found.keys():
            log.info("%s: removed", name)
        self.adapters.replace({adapter.uid: adapter for _, adapter in found.values()})
        self.listed = True
        self.changes.notify()

    async def write_status(self, adapter: LoraAdapter, status: Status) -> bool:
        if self.adapters.get(adapter.uid) != adapter:
            return False
        version = adapter.resource_version + 1
        self.adapters[adapter.uid] = replace(adapter, status=status, resource_version=version)
        return True

    async def post_warning(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        """The reconciler's own log is the only place for events here."""

    async def read_secret(self, namespace: str, name: str) -> dict[str, str]:
        found = (file.secrets[name] for file in self._files.values() if name in file.secrets)
        return secret_keys(name, next(found, None))

    def _look(self) -> dict[Path, tuple[int, int]]:
        stamps = {}
        for path in sorted(self._folder.glob("[!.]*")):
            try:
                if is_manifest_file(path):
                    stamps[path] = path.stat().st_mtime_ns, path.stat().st_size
            except OSError:  # it has just gone
                continue
        return stamps


def _applied(manifest: Manifest, old: LoraAdapter | None, save: str) -> LoraAdapter:
    """Each save stands for the reconcile annotation: it is how a person asks for a new fetch."""
    name, spec = manifest.metadata.name, manifest.spec
    if old is None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return LoraAdapter(str(uuid.uuid4()), name, 1, 1, now, save, spec, Status())
    if (spec, save) == (old.spec, old.reconcile_request):
        return old
    return replace(
        old,
        spec=spec,
        reconcile_request=save,
        generation=old.generation + (spec != old.spec),
        resource_version=old.resource_version + 1,
    )
