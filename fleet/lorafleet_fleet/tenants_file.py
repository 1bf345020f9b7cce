"""Reads `--tenants-file`: a YAML mapping from each namespace to its grants and quota."""

import re
from pathlib import Path

from pydantic import ValidationError

from lorafleet_adapters.refusal import printable
from lorafleet_fleet.manifests import documents
from lorafleet_fleet.manifests.documents import Document, YamlError
from lorafleet_fleet.serving.lifecycle import StartupError
from lorafleet_fleet.serving.web import describe_problem
from lorafleet_fleet.tenants import Tenant

_NAMESPACE = re.compile("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def read_tenants(file: Path | None) -> dict[str, Tenant]:
    """The tenants in the file, by namespace. Raises `StartupError` for a bad file."""
    try:
        return _parse(file.read_bytes()) if file else {}
    except (YamlError, OSError) as error:
        raise StartupError(printable(f"cannot use the tenants in {file}: {error}")) from None


def _parse(data: bytes) -> dict[str, Tenant]:
    written = [document for document in documents.read(data) if document.value is not None]
    if not written:  # taken at its word, a file in mid-write would unload every tenant's adapters
        raise YamlError(1, "it is empty. For no tenants, write {}")
    tenants: dict[str, Tenant] = {}
    for document in written:
        if not isinstance(document.value, dict):
            raise document.error_at((), "it must map each namespace to its grants")
        for name, fields in document.value.items():
            if not (isinstance(name, str) and _NAMESPACE.fullmatch(name)):
                problem = "a namespace is a-z and 0-9, with - inside, and in quotes if a number"
                raise document.error_at([str(name)], problem)
            if name in tenants:
                raise document.error_at([name], f"{name!r} is given twice")
            tenants[name] = _tenant(document, name, {} if fields is None else fields)
    return tenants


def _tenant(document: Document, name: str, fields: object) -> Tenant:
    try:
        return Tenant.model_validate(fields, strict=True, by_alias=True, by_name=False)
    except ValidationError as error:
        first = error.errors()[0]
        place = (name, *first["loc"])
        problem = "must be a mapping" if first["type"] == "model_type" else first["msg"]
        described = describe_problem([{**first, "loc": place, "msg": problem}])
        raise document.error_at(place, described) from None
