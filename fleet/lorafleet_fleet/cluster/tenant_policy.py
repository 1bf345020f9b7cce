"""Which tenants' statuses can be believed.

Until a namespace is a tenant, its own people may write a status that names another's digest. So
the operator erases the statuses of a new tenant, and then adds it to a record. Nobody reads a
tenant's objects before that. The record is a Lease because that outlives an uninstall, as the
objects do.

A tenant may be dropped by mistake, so the record keeps the resource version at which it went. If it
comes back, objects that have not changed since keep their statuses.
"""

import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

from kubernetes.client import ApiException

from lorafleet_fleet import resource
from lorafleet_fleet.cluster.mirror import version_of
from lorafleet_fleet.tenants import Tenancy

log = logging.getLogger(__name__)

RECORD = "lorafleet-tenants"
_ADMITTED = f"{resource.GROUP}/admitted"
_FORMER = f"{resource.GROUP}/former"
_TIMEOUT = {"_request_timeout": 30}


class NotAdmitted(Exception):
    status = 403  # it is waited out as a tenant that refuses us is


class AdmittedTenants:
    """Its calls block, and may come from several threads."""

    def __init__(self, api: Any, tenancy: Tenancy, may_admit: bool) -> None:
        """`api` is a `CustomObjectsApi`. Only an operator may admit."""
        self._api = api
        self._tenancy = tenancy
        self._may_admit = may_admit
        self._leases = ("coordination.k8s.io", "v1", tenancy.home, "leases")
        self._believed = set[str]() if may_admit else {tenancy.home}
        self._writing = threading.Lock()

    def require(self, namespace: str) -> None:
        """Returns once the statuses there can be believed, or raises."""
        if namespace in self._believed:
            return
        try:
            admitted = self._update() if self._may_admit else _names(self._read())
        except ApiException as error:
            if error.status != 403:
                raise
            if namespace != self._tenancy.home:
                log.warning(
                    "The Role may not use the Lease %s, so statuses in %s are believed even if "
                    "they are older than its admission as a tenant.",
                    *(RECORD, namespace),
                )
            admitted = None
        if admitted is not None and namespace not in (*admitted, self._tenancy.home):
            if not self._may_admit:
                raise NotAdmitted("no operator has admitted this tenant yet")
            self._admit(namespace)
        self._believed.add(namespace)

    def _admit(self, namespace: str) -> None:
        place, left_at = _place(namespace), _former(self._read()).get(namespace, 0)
        changed = (body for body in self._objects(place) if version_of(body) > left_at)
        written = [body["metadata"] for body in changed if body.get("status")]
        # If another operator was first, these are its statuses. Any that it writes from now on
        # change a resource version, and so make our erasure fail.
        if namespace in (_names(self._read()) or ()):
            return
        for metadata in written:
            name = metadata["name"]
            blank = {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "status": {}}
            body = blank | {"metadata": {key: metadata[key] for key in ("name", "resourceVersion")}}
            try:
                self._api.replace_namespaced_custom_object_status(*place, name, body, **_TIMEOUT)
            except ApiException as error:
                raise NotAdmitted(f"the status of {name} was not erased: {error.reason}") from None
            log.warning("%s/%s: its status was erased, as the tenant is new.", namespace, name)
        self._update(namespace)

    def _objects(self, place: tuple[str, ...]) -> Iterator[Any]:
        token = ""
        while True:
            options = {"limit": 250, "_continue": token, **_TIMEOUT}
            page = self._api.list_namespaced_custom_object(*place, **options)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return

    def _read(self) -> Any:
        try:
            return self._api.get_namespaced_custom_object(*self._leases, RECORD, **_TIMEOUT)
        except ApiException as error:
            if error.status != 404:
                raise
            return None

    def _update(self, *new: str) -> set[str]:
        """Adds `new`, and drops those that are tenants no longer. Returns what the record has."""
        listed = set(self._tenancy.listed) - {self._tenancy.home}
        with self._writing:
            while True:
                record = self._read()
                # With no record yet, the tenants' statuses may be an earlier operator's own.
                names = listed if (old := _names(record)) is None else listed & {*old, *new}
                if names == old:
                    return names
                try:
                    self._write(record, names)
                except ApiException as error:
                    if error.status != 409:
                        raise

    def _write(self, record: Any, names: set[str]) -> None:
        metadata: dict[str, Any] = record["metadata"] if record else {"name": RECORD}
        former = {name: version for name, version in _former(record).items() if name not in names}
        if dropped := (_names(record) or set()) - names:
            home = _place(self._tenancy.home)
            now = self._api.list_namespaced_custom_object(*home, limit=1, **_TIMEOUT)
            former |= dict.fromkeys(dropped, version_of(now))
        entries = {_ADMITTED: " ".join(sorted(names)), _FORMER: json.dumps(former)}
        metadata.setdefault("annotations", {}).update(entries)
        body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        if record:
            self._api.replace_namespaced_custom_object(*self._leases, RECORD, body, **_TIMEOUT)
        else:
            self._api.create_namespaced_custom_object(*self._leases, body, **_TIMEOUT)


def _names(record: Any) -> set[str] | None:
    if record is None:
        return None
    return set(record["metadata"].get("annotations", {}).get(_ADMITTED, "").split())


def _former(record: Any) -> dict[str, int]:
    annotations = record["metadata"].get("annotations", {}) if record else {}
    return dict(json.loads(annotations.get(_FORMER, "{}")))


def _place(namespace: str) -> tuple[str, ...]:
    return resource.GROUP, resource.VERSION, namespace, resource.PLURAL
