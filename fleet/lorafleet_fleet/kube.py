"""The cluster as the Kubernetes API server has it, in one namespace.

Events come from `watch` or from kopf. A watch can miss a deletion, so whole lists are laid over
them, and resource versions decide which of the two is newer.
"""

import asyncio
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

import kubernetes
from kubernetes.client import ApiException

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.threads import in_own_thread
from lorafleet_fleet import resource
from lorafleet_fleet.cluster import Cluster, Member, secret_keys
from lorafleet_fleet.resource import LoraAdapter, Spec, Status
from lorafleet_fleet.tenants import Tenancy, Tenant
from lorafleet_fleet.web import StartupError, url_of

log = logging.getLogger(__name__)

T = TypeVar("T")
Body = Mapping[str, Any]

_DEFAULT_PORT = 8000
_LEASE_API = "coordination.k8s.io/v1"
_REQUEST_SECONDS = 30
_WATCH_SECONDS = 60
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Mirror(Generic[T]):
    """Keeps `items` equal to one kind of object, whatever order events and lists arrive in."""

    def __init__(self, items: dict[str, T], parse: Callable[[Body], T | None]) -> None:
        self.listed_at = 0
        self._items = items
        self._parse = parse
        self._versions: dict[str, int] = {}  # of deleted objects too, until the next list

    def apply_event(self, kind: str | None, body: Body) -> None:
        version = int(body["metadata"]["resourceVersion"])
        if version > self.listed_at:
            self._apply(body, version, deleted=kind == "DELETED")

    def apply_list(self, listing: Body) -> None:
        self.listed_at = int(listing["metadata"]["resourceVersion"])
        for body in listing["items"]:
            self._apply(body, int(body["metadata"]["resourceVersion"]), deleted=False)
        present = {body["metadata"]["uid"] for body in listing["items"]}
        for uid, version in list(self._versions.items()):
            if uid not in present and version <= self.listed_at:
                del self._versions[uid]
                self._items.pop(uid, None)

    def _apply(self, body: Body, version: int, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        if version < self._versions.get(uid, 0) + (not deleted):
            return
        self._versions[uid] = version
        try:
            item = None if deleted else self._parse(body)
        except (KeyError, ValueError) as error:  # only a CRD from another release lets this in
            log.error(
                "%r cannot be read, and is left as it was: %r", body["metadata"]["name"], error
            )
            return
        if item is None:
            self._items.pop(uid, None)
        else:
            self._items[uid] = item


def parse_adapter(body: Body) -> LoraAdapter | None:
    metadata = body["metadata"]
    if "deletionTimestamp" in metadata:
        return None
    return LoraAdapter(
        uid=metadata["uid"],
        name=metadata["name"],
        generation=metadata["generation"],
        resource_version=int(metadata["resourceVersion"]),
        created=metadata["creationTimestamp"],
        reconcile_request=metadata.get("annotations", {}).get(resource.RECONCILE_ANNOTATION, ""),
        # During an upgrade, the CRD is ahead of this process.
        spec=Spec.model_validate(body["spec"], extra="ignore"),
        status=Status.model_validate(body.get("status", {}), extra="ignore"),
    )


def port_of(pod: Body) -> int:
    ports = (port for c in pod["spec"]["containers"] for port in c.get("ports", []))
    return next((p["containerPort"] for p in ports if p.get("name") == "http"), _DEFAULT_PORT)


def parse_member(pod: Body) -> Member | None:
    labels, status = pod["metadata"].get("labels", {}), pod.get("status", {})
    ready = any(
        c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", [])
    )
    ours = resource.POOL_LABEL in labels or resource.ROUTER_LABEL in labels
    leaving = "deletionTimestamp" in pod["metadata"]
    if not (ours and ready and status.get("podIP")) or (
        leaving and resource.ROUTER_LABEL in labels
    ):
        return None
    return Member(
        name=pod["metadata"]["name"],
        url=url_of(status["podIP"], port_of(pod)),
        pool=None if resource.ROUTER_LABEL in labels else labels[resource.POOL_LABEL],
        created=pod["metadata"]["creationTimestamp"],
        node=pod["spec"].get("nodeName", ""),
        leaving=leaving,
    )


class KubeCluster(Cluster):
    def __init__(self, namespace: str | None, tenants: Mapping[str, Tenant] | None = None) -> None:
        self.namespace = log_in(namespace)
        super().__init__(Tenancy(self.namespace, tenants or {}))
        self._core: Any = kubernetes.client.CoreV1Api()
        self._custom: Any = kubernetes.client.CustomObjectsApi()
        self._where = (resource.GROUP, resource.VERSION, self.namespace, resource.PLURAL)
        self._leases = (*_LEASE_API.split("/"), self.namespace, "leases")
        self._listing = asyncio.Lock()
        self._mirrors: dict[str, Mirror[Any]] = {
            resource.PLURAL: Mirror(self.adapters, parse_adapter),
            "pods": Mirror(self.members, parse_member),
        }

    def on_event(self, plural: str, kind: str | None, body: Body) -> None:
        self._mirrors[plural].apply_event(kind, body)
        self.changes.notify()

    async def relist(self) -> None:
        """For a process that gets its events from elsewhere. Runs until cancelled."""
        while True:
            await self.catch_up()
            await asyncio.sleep(_WATCH_SECONDS)

    async def catch_up(self) -> None:
        """Returns once the mirror has all that happened before the call, whatever its watch has."""
        while True:
            try:
                for plural in self._mirrors:
                    async with self._listing:  # or an older list could be laid over a newer
                        listing = await in_own_thread(functools.partial(self._list, plural))
                        self._on_list(plural, listing)
                return
            except Exception as error:  # the client raises its transport's errors as they are
                _log_failure(plural, error)
                await asyncio.sleep(2)

    def watch(self) -> None:
        """Lists and watches, in threads that end with the process."""
        for plural in self._mirrors:
            arguments = (plural, asyncio.get_running_loop())
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    async def write_status(self, adapter: LoraAdapter, status: Status) -> bool:
        body = {
            "apiVersion": resource.API_VERSION,
            "kind": resource.KIND,
            "metadata": {"name": adapter.name, "resourceVersion": str(adapter.resource_version)},
            "status": status.model_dump(by_alias=True, exclude_none=True),
        }
        write = self._custom.replace_namespaced_custom_object_status
        try:
            await asyncio.to_thread(
                lambda: write(*self._where, adapter.name, body, _request_timeout=_REQUEST_SECONDS)
            )
        except ApiException as error:
            if error.status in (404, 409):  # a newer event is on its way
                return False
            raise
        return True

    async def post_warning(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        subject = {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "uid": adapter.uid}
        event = {
            "metadata": {"generateName": f"{adapter.name}-"},
            "involvedObject": subject | {"name": adapter.name, "namespace": self.namespace},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "lorafleet-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        post = self._core.create_namespaced_event
        await asyncio.to_thread(post, self.namespace, event, _request_timeout=_REQUEST_SECONDS)

    async def read_secret(self, name: str) -> dict[str, str]:
        def read() -> Body:
            options = {"_preload_content": False, "_request_timeout": _REQUEST_SECONDS}
            reply = self._core.read_namespaced_secret(name, self.namespace, **options)
            body: Body = json.loads(reply.data)
            return body

        try:
            body = await in_own_thread(read)
        except Exception as error:
            status = getattr(error, "status", None)
            if status == 404:
                return secret_keys(name, None)
            if status == 403:
                message = (
                    f"the operator may not read the Secret {name}. Add it to the chart's "
                    "sources.allowedSecrets, or to the operator's Role."
                )
                raise Refusal(Reason.SOURCE_FORBIDDEN, message) from None
            message = f"the Secret {name} could not be read: {status or type(error).__name__}."
            raise Refusal(Reason.SOURCE_UNAVAILABLE, message) from None
        return secret_keys(name, body)

    async def read_lease(self, name: str) -> Body | None:
        try:
            return await self._ask(self._custom.get_namespaced_custom_object, *self._leases, name)
        except ApiException as error:
            if error.status == 404:
                return None
            raise

    async def write_lease(self, lease: Body) -> bool:
        """False, and no write, if another has made or changed it since it was read."""
        body, api = {**lease, "apiVersion": _LEASE_API, "kind": "Lease"}, self._custom
        try:
            if "resourceVersion" in lease["metadata"]:
                name = lease["metadata"]["name"]
                await self._ask(api.replace_namespaced_custom_object, *self._leases, name, body)
            else:
                await self._ask(api.create_namespaced_custom_object, *self._leases, body)
        except ApiException as error:
            if error.status == 409:
                return False
            raise
        return True

    async def _ask(self, call: Callable[..., Body], *arguments: object) -> Body:
        """In a thread of its own, so that it never queues behind writes of status."""
        return await in_own_thread(lambda: call(*arguments, _request_timeout=_REQUEST_SECONDS))

    def _on_list(self, plural: str, listing: Body) -> None:
        self._mirrors[plural].apply_list(listing)
        self.listed = all(mirror.listed_at for mirror in self._mirrors.values())
        self.changes.notify()

    def _request(self, plural: str, seconds: float, **options: object) -> Any:
        options |= {"_preload_content": False, "_request_timeout": seconds}
        if plural == "pods":
            return self._core.list_namespaced_pod(self.namespace, **options)
        return self._custom.list_namespaced_custom_object(*self._where, **options)

    def _list(self, plural: str) -> Body:
        listing: Body = json.loads(self._request(plural, _REQUEST_SECONDS).data)
        return listing

    def _events(self, plural: str, since: str) -> Iterator[Body]:
        options = {"watch": True, "resource_version": since, "timeout_seconds": _WATCH_SECONDS}
        with self._request(plural, _WATCH_SECONDS + _REQUEST_SECONDS, **options) as response:
            for line in kubernetes.watch.watch.iter_resp_lines(response):
                if line and (event := json.loads(line))["type"] != "ERROR":
                    yield event

    def _watch(self, plural: str, loop: asyncio.AbstractEventLoop) -> None:
        while not loop.is_closed():
            try:
                listing = self._list(plural)
                loop.call_soon_threadsafe(self._on_list, plural, listing)
                for event in self._events(plural, listing["metadata"]["resourceVersion"]):
                    loop.call_soon_threadsafe(self.on_event, plural, event["type"], event["object"])
            except Exception as error:
                _log_failure(plural, error)
            time.sleep(1)


def log_in(namespace: str | None) -> str:
    """Loads the pod's or the user's credentials, and returns the namespace to work in."""
    try:
        kubernetes.config.load_incluster_config()
        return namespace or _OWN_NAMESPACE.read_text().strip()
    except kubernetes.config.ConfigException:
        pass
    try:
        kubernetes.config.load_kube_config()
    except kubernetes.config.ConfigException as error:
        message = f"no cluster to reach ({error}). Set KUBECONFIG, or try `lorafleet up`."
        raise StartupError(message) from error
    _, current = kubernetes.config.list_kube_config_contexts()
    return namespace or str(current["context"].get("namespace", "default"))


def cause_of(error: Exception) -> str:
    """Without an API error's body, which may quote what was sent."""
    return str(getattr(error, "reason", None) or type(error).__name__)


def _log_failure(plural: str, error: Exception) -> None:
    hints = {403: "Check the Role.", 404: "Apply the CRD in crds/."}
    if isinstance(error, ApiException):
        log.warning("Cannot list %s: %s. %s", plural, error.reason, hints.get(error.status, ""))
    else:
        log.warning("Cannot list or watch %s: %s", plural, error)
