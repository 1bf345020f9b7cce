"""Admits tenants' namespaces, so that the statuses in them can be trusted.

Until a namespace is a tenant, its users may write a status that names another tenant's digest. So
the operator erases the statuses of a new tenant, and then adds its name to a Lease. No process
reads a tenant's objects before that. A Lease is used because it outlives an uninstall, as the
objects do.

A tenant may be dropped by mistake, so the Lease keeps the resource version at which it went. If it
comes back, objects that have not changed since keep their statuses.
"""

import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

from kubernetes.client import ApiException

from lorafleet_fleet import resource
from lorafleet_fleet.cluster.client import (
    LEASE_API_VERSION,
    PAGE_SIZE,
    REQUEST_SECONDS,
    adapters_path,
    leases_path,
    version_of,
)
from lorafleet_fleet.tenants import Tenancy

log = logging.getLogger(__name__)

LEASE_NAME = "lorafleet-tenants"
_ADMITTED = f"{resource.GROUP}/admitted"
_FORMER = f"{resource.GROUP}/former"
_TIMEOUT = {"_request_timeout": REQUEST_SECONDS}


class NotAdmitted(Exception):
    """A tenant's objects may not be read yet."""

    status = 403  # so that the informer treats it as any tenant that forbids a list


class TenantAdmission:
    """Knows which tenants are admitted. Its calls block, and may come from several threads."""

    def __init__(self, api: Any, tenancy: Tenancy, may_admit: bool) -> None:
        """`api` is a `CustomObjectsApi`. Only an operator may admit."""
        self._api = api
        self._tenancy = tenancy
        self._may_admit = may_admit
        self._leases = leases_path(tenancy.home)
        self._trusted = set[str]() if may_admit else {tenancy.home}
        self._writing = threading.Lock()

    def require(self, namespace: str) -> None:
        """Returns once a namespace is admitted, which an operator does here, or raises."""
        if namespace in self._trusted:
            return
        try:
            admitted = self._update() if self._may_admit else _admitted(self._read())
        except ApiException as error:
            if error.status != 403:
                raise
            if namespace != self._tenancy.home:
                log.warning(
                    "The Role may not use the Lease %s, so statuses in %s are believed even if "
                    "they are older than its admission as a tenant.",
                    *(LEASE_NAME, namespace),
                )
            admitted = None
        if admitted is not None and namespace not in (*admitted, self._tenancy.home):
            if not self._may_admit:
                raise NotAdmitted("no operator has admitted this tenant yet")
            self._admit(namespace)
        self._trusted.add(namespace)

    def _admit(self, namespace: str) -> None:
        path, left_at = adapters_path(namespace), _former(self._read()).get(namespace, 0)
        changed = (body for body in self._objects(path) if version_of(body) > left_at)
        written = [body["metadata"] for body in changed if body.get("status")]
        # If another operator was first, these are its statuses. Any that it writes from now on
        # change a resource version, and so make our erasure fail.
        if namespace in (_admitted(self._read()) or ()):
            return
        for metadata in written:
            name = metadata["name"]
            blank = {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "status": {}}
            body = blank | {"metadata": {key: metadata[key] for key in ("name", "resourceVersion")}}
            try:
                self._api.replace_namespaced_custom_object_status(*path, name, body, **_TIMEOUT)
            except ApiException as error:
                raise NotAdmitted(f"the status of {name} was not erased: {error.reason}") from None
            log.warning("%s/%s: its status was erased, as the tenant is new.", namespace, name)
        self._update(namespace)

    def _objects(self, path: tuple[str, ...]) -> Iterator[Any]:
        token = ""
        while True:
            options = {"limit": PAGE_SIZE, "_continue": token, **_TIMEOUT}
            page = self._api.list_namespaced_custom_object(*path, **options)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return

    def _read(self) -> Any:
        try:
            return self._api.get_namespaced_custom_object(*self._leases, LEASE_NAME, **_TIMEOUT)
        except ApiException as error:
            if error.status != 404:
                raise
            return None

    def _update(self, *new: str) -> set[str]:
        """Adds `new`, and drops those that are tenants no longer. Returns what the Lease has."""
        listed = set(self._tenancy.listed) - {self._tenancy.home}
        with self._writing:
            while True:
                lease = self._read()
                # With no Lease yet, the tenants' statuses may be an earlier operator's own.
                names = listed if (old := _admitted(lease)) is None else listed & {*old, *new}
                if names == old:
                    return names
                try:
                    self._write(lease, names)
                except ApiException as error:
                    if error.status != 409:
                        raise

    def _write(self, lease: Any, names: set[str]) -> None:
        metadata: dict[str, Any] = lease["metadata"] if lease else {"name": LEASE_NAME}
        former = {name: version for name, version in _former(lease).items() if name not in names}
        if dropped := (_admitted(lease) or set()) - names:
            home = adapters_path(self._tenancy.home)
            now = self._api.list_namespaced_custom_object(*home, limit=1, **_TIMEOUT)
            former |= dict.fromkeys(dropped, version_of(now))
        entries = {_ADMITTED: " ".join(sorted(names)), _FORMER: json.dumps(former)}
        metadata.setdefault("annotations", {}).update(entries)
        body = {"apiVersion": LEASE_API_VERSION, "kind": "Lease", "metadata": metadata}
        if lease:
            self._api.replace_namespaced_custom_object(*self._leases, LEASE_NAME, body, **_TIMEOUT)
        else:
            self._api.create_namespaced_custom_object(*self._leases, body, **_TIMEOUT)


def _admitted(lease: Any) -> set[str] | None:
    if lease is None:
        return None
    return set(lease["metadata"].get("annotations", {}).get(_ADMITTED, "").split())


def _former(lease: Any) -> dict[str, int]:
    annotations = lease["metadata"].get("annotations", {}) if lease else {}
    return dict(json.loads(annotations.get(_FORMER, "{}")))
