"""`lorafleet check`: the operator's own pipeline, run on this machine with no base weights."""

import asyncio
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
from lorafleet_fleet.manifests import ManifestError, is_manifest_file, read_manifests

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
    for path in files:
        try:
            manifests = read_manifests(path)
        except ManifestError as error:
            yield _failed(str(path), "InvalidManifest", str(error))
            continue
        if not manifests and path == Path(target):
            yield _failed(target, "InvalidManifest", "it holds no LoraAdapter.")
        for manifest in manifests:
            spec = manifest.spec.source
            # Which volumes an operator allows is not known here.
            anywhere = spec.uri.startswith("file://")
            source = Source(spec.uri, spec.revision, spec.subfolder, path.parent, anywhere)
            unjudged = tuple(f for f in ("digest", "checks") if getattr(manifest.spec, f))
            yield _Subject(manifest.metadata.name, source, manifest.spec.base_model, unjudged)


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
        return _failed(subject.name, refusal.reason, refusal.message)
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
