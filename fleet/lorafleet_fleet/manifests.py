"""Reads `LoraAdapter` manifests from YAML, as strictly as the API server would."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from lorafleet_adapters.reading.text import decode
from lorafleet_adapters.refusal import printable
from lorafleet_fleet.resource import GROUP, KIND, Spec
from lorafleet_fleet.web import describe_problem


class ManifestError(Exception):
    pass


class Metadata(BaseModel):
    name: str = Field(max_length=253)
    annotations: dict[str, str] | None = None

    @field_validator("name")
    @classmethod
    def _is_a_kubernetes_name(cls, name: str) -> str:
        if not re.fullmatch("[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
            raise ValueError("must be a-z and 0-9, with - or . inside. spec.servedName takes more")
        return name


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    api_version: Literal["lorafleet.dev/v1alpha1"] = Field(alias="apiVersion")
    kind: Literal["LoraAdapter"]
    metadata: Metadata
    spec: Spec
    status: object = None  # as `kubectl get -o yaml` leaves it


@dataclass(frozen=True)
class ManifestFile:
    manifests: list[Manifest]
    secrets: dict[str, dict[str, Any]]  # by name, and decoded only if a source names them


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML lets a repeated key win, so a forgotten `---` would lose a whole object."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is given twice (is a --- missing?)"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        # The API server takes a field left empty as absent.
        return {k: v for k, v in super().construct_mapping(node, deep).items() if v is not None}


# Kubernetes reads an unquoted date as text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def is_manifest_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def read_file(path: Path) -> ManifestFile:
    """Objects of other kinds, which may share the folder, are passed over."""
    line = 1
    try:
        loader, file = _Loader(decode(path.read_bytes())), ManifestFile([], {})
        while loader.check_node() and (node := loader.get_node()):
            line = node.start_mark.line + 1
            for document in _ours(loader.construct_document(node)):
                if document.get("kind") != "Secret":
                    manifest = Manifest.model_validate(document, by_alias=True, by_name=False)
                    file.manifests.append(manifest)
                elif isinstance(metadata := document.get("metadata"), dict):
                    file.secrets[str(metadata.get("name"))] = document
        return file
    except ValidationError as error:
        problem = f"in the object at line {line}, {describe_problem(error.errors())}"
    except yaml.MarkedYAMLError as error:
        problem = f"line {error.problem_mark.line + 1 if error.problem_mark else line}: "
        problem += str(error.problem)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        problem = str(error)
    raise ManifestError(printable(f"{path}: {problem}"))


def _ours(document: object) -> Iterator[dict[str, Any]]:
    if document is None:
        return
    if not isinstance(document, dict):
        raise ValueError("it does not hold a Kubernetes object")
    kind, group = str(document.get("kind") or ""), str(document.get("apiVersion"))
    if kind.endswith("List") and isinstance(document.get("items"), list):
        for item in document["items"]:
            yield from _ours(item)
    elif kind in ("", "Secret") or kind.lower() == KIND.lower() or group.startswith(GROUP):
        yield document
