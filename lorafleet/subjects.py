"""What an argument of `lorafleet check` stands for: adapters to judge, or why there are none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.sources.location import Source, shown, trusted_source
from lorafleet_fleet.cluster import secret_keys
from lorafleet_fleet.manifests import (
    Manifest,
    ManifestError,
    ManifestFile,
    is_manifest_file,
    read_file,
)


@dataclass(frozen=True)
class Subject:
    name: str
    source: Source
    base_model: str | None = None  # a manifest's `spec.baseModel`
    unjudged: tuple[str, ...] = ()  # its fields that only a cluster can act on


@dataclass(frozen=True)
class Unreadable:
    name: str
    reason: str
    message: str


def subjects_in(target: str) -> Iterator[Subject | Unreadable]:
    """A URI, an adapter's folder, a manifest, or a folder of manifests."""
    try:
        source = trusted_source(target)
        files = _manifest_files(Path(target))
    except Refusal as refusal:
        yield Unreadable(target, refusal.reason, refusal.message)
        return
    if not files:
        yield Subject(shown(target), source)
    read: dict[Path, ManifestFile | ManifestError] = {}
    for path in files:
        try:
            read[path] = read_file(path)
        except ManifestError as error:
            read[path] = error
    whole = [file for file in read.values() if isinstance(file, ManifestFile)]
    secrets = {name: body for file in whole for name, body in file.secrets.items()}
    for path, file in read.items():
        if isinstance(file, ManifestError):
            yield Unreadable(str(path), "InvalidManifest", str(file))
        elif not file.manifests and path == Path(target):
            yield Unreadable(target, "InvalidManifest", "it holds no LoraAdapter.")
        else:
            for manifest in file.manifests:
                yield from _sources_of(manifest, path.parent, secrets)


def _sources_of(
    manifest: Manifest, root: Path, secrets: Mapping[str, Mapping[str, Any]]
) -> Iterator[Subject | Unreadable]:
    spec, name = manifest.spec, manifest.metadata.name
    sources = {name: spec.source} | (
        {f"{name} (canary)": spec.canary.source} if spec.canary else {}
    )
    for label, asked in sources.items():
        # Which volumes an operator allows is not known here.
        anywhere = asked.uri.startswith("file://")
        source = Source(asked.uri, asked.revision, asked.subfolder, root, anywhere)
        unjudged = [field for field in ("digest", "checks") if getattr(spec, field)]
        if asked.secret_ref and (body := secrets.get(asked.secret_ref.name)):
            try:
                source = replace(source, secret=secret_keys(asked.secret_ref.name, body))
            except Refusal as refusal:
                yield Unreadable(label, refusal.reason, refusal.message)
                continue
        elif asked.secret_ref:
            unjudged.append("source.secretRef")
        yield Subject(label, source, spec.base_model, tuple(unjudged))


def _manifest_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path] if is_manifest_file(path) else []
        files = [] if (path / CONFIG).exists() else sorted(path.glob("[!.]*"))
        files = list(filter(is_manifest_file, files))
        # A training run's folder may hold YAML of its own.
        return (
            files
            if any(b"LoraAdapter" in f.read_bytes().replace(b"\0", b"") for f in files)
            else []
        )
    except OSError:  # fetching it will say why
        return []
