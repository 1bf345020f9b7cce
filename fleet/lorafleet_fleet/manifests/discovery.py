"""Finds the manifests in a folder and its subfolders, among YAML that is for other programs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorafleet_adapters.refusal import printable
from lorafleet_fleet.manifests import documents

KUSTOMIZATION = "kustomize's own files, which are not applied here"
NO_ADAPTER = "no LoraAdapter is there"
_HELM = "a Helm chart's templates, which are not rendered here"
_LINK = "links to folders are not followed"

_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
# A kustomization's fields that name files, which may look like manifests and are not.
_PART_FIELDS = (
    *("patches", "patchesStrategicMerge", "patchesJson6902", "replacements"),
    *("transformers", "generators", "configurations"),
)
# Loose, so that a manifest that is misspelt or cut short is still read, and reported.
_MARKER = re.compile(
    rb"(?i)lora.?adapter|lorafleet\.dev|(kind|apiVersion)\W{1,9}(lora|secret)|source\W{1,99}uri"
)
_NAMES_SHOWN = 3


@dataclass
class Listing:
    """The YAML files under a folder, and the folders that were skipped."""

    files: dict[Path, tuple[int, int]] = field(default_factory=dict)  # each one's time and size
    skipped: dict[Path, str] = field(default_factory=dict)  # folders, and why


def is_yaml(name: str) -> bool:
    """Whether a file of this name holds YAML."""
    return name.lower().endswith((".yaml", ".yml")) or name in _KUSTOMIZATIONS


def list_yaml(top: Path) -> Listing:
    """Lists the YAML files under a folder, level by level, without hidden ones."""
    listing, folders = Listing(), [str(top)]
    for folder in folders:
        try:
            with os.scandir(folder) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError as error:
            listing.skipped[Path(folder)] = f"it cannot be listed ({error.strerror})"
            continue
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            try:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_dir():
                    listing.skipped[Path(entry.path)] = _LINK
                elif is_yaml(entry.name) and entry.is_file():
                    stat = entry.stat()
                    listing.files[Path(entry.path)] = stat.st_mtime_ns, stat.st_size
            except OSError:  # it has just gone
                continue
    return listing


def may_be_ours(path: Path) -> bool:
    """Whether a file may hold our objects. It is not parsed: others' YAML may be large or odd."""
    try:
        return bool(_MARKER.search(path.read_bytes().replace(b"\0", b"")))  # UTF-16 too
    except OSError:
        return True  # reading it will say why


def inputs_of_tools(paths: Iterable[Path]) -> dict[Path, str]:
    """Those files that kustomize or Helm makes manifests from, each with why it is skipped."""
    real = {path: path.parent.resolve() / path.name for path in paths}
    folders = {folder for path in real.values() for folder in path.parents}
    kustomizations = _existing(folder / name for folder in folders for name in _KUSTOMIZATIONS)
    kustomized = kustomizations | {part for one in kustomizations for part in _parts_of(one)}
    charts = _existing(folder / "Chart.yaml" for folder in folders)
    templates = {chart.with_name("templates") for chart in charts}
    found = {path: _HELM for path in real if templates.intersection(real[path].parents)}
    return found | {path: KUSTOMIZATION for path in real if real[path] in kustomized}


def in_words(skipped: Mapping[Path, str]) -> Iterator[str]:
    """Describes what was skipped, in one sentence for each reason."""
    for why in dict.fromkeys(skipped.values()):
        names = [str(path) for path in skipped if skipped[path] == why]
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        yield printable(f"Passed over {', '.join(names[:_NAMES_SHOWN])}{more}: {why}.")


def _existing(paths: Iterable[Path]) -> set[Path]:
    return set(filter(os.path.isfile, paths))  # Path's raises for a folder that may not be read


def _parts_of(kustomization: Path) -> Iterator[Path]:
    try:
        bodies = [document.value for document in documents.read(kustomization.read_bytes())]
    except (documents.YamlError, OSError):  # which is kustomize's to report
        return
    lists = (body.get(name) for body in bodies if isinstance(body, dict) for name in _PART_FIELDS)
    for entry in (entry for entries in lists if isinstance(entries, list) for entry in entries):
        name = entry.get("path") if isinstance(entry, dict) else entry
        if isinstance(name, str):  # or a patch that is written in place, which names no file
            yield Path(os.path.normpath(kustomization.parent / name))
