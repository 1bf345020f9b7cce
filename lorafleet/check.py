"""`lorafleet check`: the operator's own pipeline, run on this machine with no base weights."""

import asyncio
import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorafleet import bases
from lorafleet.bases import UnusableBase
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Reason, Refusal, printable
from lorafleet_adapters.sources.fetching import fetched
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.sources.location import Source, shown, trusted_source
from lorafleet_adapters.store import Store
from lorafleet_fleet.cluster import secret_keys
from lorafleet_fleet.manifests import (
    Manifest,
    ManifestError,
    ManifestFile,
    is_manifest_file,
    read_file,
)

Verdict = dict[str, Any]

_HALF_PRECISION_BYTES = 2


@dataclass(frozen=True)
class _Subject:
    name: str
    source: Source
    base_model: str | None = None  # a manifest's `spec.baseModel`
    unjudged: tuple[str, ...] = ()  # its fields that only a cluster can act on


async def check(targets: list[str], base: str | None, as_json: bool) -> bool:
    """Prints a verdict for each adapter, and returns whether all would be served."""
    describe, verdicts = functools.cache(bases.description_of), []
    with tempfile.TemporaryDirectory(prefix="lorafleet-check-") as folder:
        pipeline = Pipeline(Store(Path(folder)))
        try:
            for subject in (subject for target in targets for subject in _subjects(target)):
                if isinstance(subject, _Subject):
                    subject = await _judge(subject, base, describe, pipeline)
                verdicts.append(subject)
                if not as_json:
                    print(_in_words(subject), flush=True)
        finally:
            await pipeline.close()
    passed = all(verdict["ok"] for verdict in verdicts)
    if as_json:
        print(json.dumps({"ok": passed, "adapters": verdicts}, indent=2))
    return passed


def _subjects(target: str) -> Iterator[_Subject | Verdict]:
    """A URI, an adapter's folder, a manifest, or a folder of manifests."""
    try:
        source = trusted_source(target)
        files = _manifest_files(Path(target))
    except Refusal as refusal:
        yield _failed(target, refusal.reason, refusal.message)
        return
    if not files:
        yield _Subject(shown(target), source)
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
            yield _failed(str(path), "InvalidManifest", str(file))
        elif not file.manifests and path == Path(target):
            yield _failed(target, "InvalidManifest", "it holds no LoraAdapter.")
        else:
            for manifest in file.manifests:
                yield from _sources_of(manifest, path.parent, secrets)


def _sources_of(
    manifest: Manifest, root: Path, secrets: Mapping[str, Mapping[str, Any]]
) -> Iterator[_Subject | Verdict]:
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
                yield _failed(label, refusal.reason, refusal.message)
                continue
        elif asked.secret_ref:
            unjudged.append("source.secretRef")
        yield _Subject(label, source, spec.base_model, tuple(unjudged))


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


async def _judge(
    subject: _Subject,
    base_name: str | None,
    describe: Callable[[str], BaseDescription],
    pipeline: Pipeline,
) -> Verdict:
    try:
        async with fetched(subject.source) as files:
            name = base_name or subject.base_model or bases.named_by(files)
            base = await asyncio.to_thread(describe, name)
            if subject.base_model not in (None, name, base.name, base.served_name):
                message = f"spec.baseModel is {subject.base_model}, and the base is {base.name}."
                raise Refusal(Reason.BASE_MODEL_MISMATCH, message)
            prepared = await pipeline.validate(files, base)
    except Refusal as refusal:
        absent = "source.secretRef" in subject.unjudged and refusal.reason.startswith("Source")
        note = " Its Secret is not among the manifests, so the environment was used." * absent
        return _failed(subject.name, refusal.reason, refusal.message + note)
    except UnusableBase as error:
        return _failed(subject.name, "UnusableBase", str(error))
    pipeline.store.remove(prepared.digest)
    summary = prepared.summary
    return {
        "name": subject.name,
        "ok": True,
        "base": base.name,
        "digest": prepared.digest,
        "revision": prepared.revision,
        "rank": summary.rank,
        "modules": summary.modules,
        "features": summary.features,
        "sizeBytes": prepared.size_bytes,
        "memoryBytes": summary.parameters * _HALF_PRECISION_BYTES,
        "warnings": [
            *summary.warnings,
            *(f"spec.{f} is left to the operator." for f in subject.unjudged),
        ],
    }


def _failed(name: str, reason: str, message: str) -> Verdict:
    return {"name": name, "ok": False, "reason": reason, "message": printable(message)}


def _in_words(verdict: Verdict) -> str:
    name = printable(verdict["name"])
    if not verdict["ok"]:
        return f"{name}: {verdict['reason']}: {verdict['message']}"
    memory = f"about {verdict['memoryBytes'] / 1e6:,.1f} MB in 16 bits"
    if "saved_weights" in verdict["features"]:
        memory += ", less any saved weights that equal the base's"
    rows = [
        ("rank", verdict["rank"]),
        ("modules", ", ".join(f"{count} {kind}" for kind, count in verdict["modules"].items())),
        ("features", ", ".join(verdict["features"]) or "plain LoRA"),
        ("memory", memory),
        ("digest", verdict["digest"]),
        *(("warning", warning) for warning in verdict["warnings"]),
    ]
    lines = (f"  {label:9}{value}" for label, value in rows)
    return "\n".join([f"{name}: OK on {printable(verdict['base'])}", *lines])
