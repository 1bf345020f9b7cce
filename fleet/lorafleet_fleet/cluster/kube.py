"""The cluster as the Kubernetes API server has it: our namespace, and the tenants' objects."""

import asyncio
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import kubernetes
from kubernetes.client import ApiException

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet import pool_record as records
from lorafleet_fleet import resource
from lorafleet_fleet.cluster.changes import Changes
from lorafleet_fleet.cluster.mirror import Body, Mirror, parse_adapter, parse_pod, version_of
from lorafleet_fleet.cluster.secret import Secret, parse_secret
from lorafleet_fleet.cluster.state import Cluster, PodInfo
from lorafleet_fleet.cluster.tenant_policy import AdmittedTenants
from lorafleet_fleet.resource import LoraAdapter, Status, timestamp
from lorafleet_fleet.serving.lifecycle import StartupError
from lorafleet_fleet.tenants import Tenancy, Tenant

log = logging.getLogger(__name__)

_LEASE_API = "coordination.k8s.io/v1"
_REQUEST_SECONDS = 30
_WATCH_SECONDS = 60
_WATCHES_TO_A_LIST = 10
_SECONDS_FOR_EACH = 0.06  # between lists beside kopf, so that their cost does not grow
_PAGE = 250
_SHUT_OUT_SECONDS = 600  # after which a tenant that refuses us is taken to have no objects
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Feed(NamedTuple):
    plural: str
    namespace: str


class KubeCluster(Cluster):
    """Make it on the loop that will use it. An operator's `admits` new tenants."""

    def __init__(
        self,
        namespace: str | None,
        tenants: Mapping[str, Tenant] | None = None,
        admits: bool = False,
    ) -> None:
        self.namespace = log_in(namespace)
        super().__init__(Tenancy(self.namespace, tenants or {}))
        self._loop = asyncio.get_running_loop()
        configuration = kubernetes.client.Configuration.get_default_copy()
        configuration.connection_pool_maxsize = 32 + len(self.tenancy.namespaces)
        client = kubernetes.client.ApiClient(configuration)
        self._core: Any = kubernetes.client.CoreV1Api(client)
        self._custom: Any = kubernetes.client.CustomObjectsApi(client)
        self._leases = (*_LEASE_API.split("/"), self.namespace, "leases")
        self._admitted = AdmittedTenants(self._custom, self.tenancy, admits)
        self._mirrors: dict[Feed, Mirror[Any]] = {
            Feed("pods", self.namespace): Mirror(self.pods, parse_pod)
        }
        for name in self.tenancy.namespaces:
            self._mirrors[Feed(resource.PLURAL, name)] = Mirror(self.adapters, self._parse)
        self.restores = Changes()  # of etcd, after which a watch that goes on hears nothing
        self._lease_version = 0
        self._relists = Changes()
        self._unlisted = set(self._mirrors)
        self._shut_out: dict[Feed, float] = {}  # since when

    def on_event(self, plural: str, kind: str | None, body: Body) -> None:
        """An object from one of kopf's lists has no `kind`."""
        if kind is None:
            self._relists.notify()
        self._mirrors[Feed(plural, body["metadata"]["namespace"])].apply_event(kind, body)

    def watch(self) -> None:
        """Lists and watches everything, in threads that end with the process."""
        self._start_watching(self._mirrors)

    async def watch_beside_kopf(self) -> None:
        """Lists our own namespace now and then, and after kopf has: its lists show no deletions.

        Tenants are not left to kopf, which stops for good if one namespace refuses it.
        """
        ours = [feed for feed in self._mirrors if feed.namespace == self.namespace]
        self._start_watching(feed for feed in self._mirrors if feed not in ours)
        while True:
            seen = self._relists.count
            await self._catch_up(ours)
            seconds = max(_WATCH_SECONDS, len(self.adapters) * _SECONDS_FOR_EACH)
            await self._relists.wait(seen, seconds)
            while seen != (seen := self._relists.count):  # until kopf's own list has ended
                await asyncio.sleep(1)

    async def resync(self) -> None:
        """Returns once the mirror has all that happened before the call, whatever its watch has."""
        await self._catch_up(self._mirrors)

    async def write_status(self, adapter: LoraAdapter, status: Status) -> bool:
        body = {
            "apiVersion": resource.API_VERSION,
            "kind": resource.KIND,
            "metadata": {"name": adapter.name, "resourceVersion": str(adapter.resource_version)},
            "status": status.model_dump(by_alias=True, exclude_none=True),
        }
        where = (*_place_of(adapter.namespace), adapter.name)
        write = self._custom.replace_namespaced_custom_object_status
        try:
            written = await asyncio.to_thread(_read, write, *where, body)
        except ApiException as error:
            if error.status in (404, 409):  # a newer event is on its way
                return False
            raise
        self.on_event(resource.PLURAL, "MODIFIED", written)  # a busy watch would bring it later
        return True

    async def post_warning(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        await self._post(_subject(adapter), "Warning", reason, message)

    async def post_event(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        await self._post(_subject(adapter), "Normal", reason, message)

    async def post_pod_warning(self, pod: PodInfo, reason: str, message: str) -> None:
        subject = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "namespace": self.namespace}
        if uid := next((uid for uid, member in self.pods.items() if member == pod), None):
            await self._post(subject | {"uid": uid}, "Warning", reason, message)

    async def _post(self, subject: Mapping[str, str], kind: str, reason: str, message: str) -> None:
        now = timestamp()
        event = {
            "metadata": {"generateName": f"{subject['name']}-"},
            "involvedObject": subject,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": "lorafleet-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        post = self._core.create_namespaced_event
        await asyncio.to_thread(_read, post, subject["namespace"], event)

    async def read_record(self, pool: str) -> Mapping[str, str]:
        read = self._core.read_namespaced_config_map
        return dict((await self._ask(read, records.name_of(pool), self.namespace)).get("data", {}))

    async def write_record(self, pool: str, changes: Mapping[str, str]) -> None:
        patch = self._core.patch_namespaced_config_map
        await self._ask(patch, records.name_of(pool), self.namespace, {"data": dict(changes)})

    async def read_secret(self, namespace: str, name: str) -> Secret:
        try:
            body = await self._ask(self._core.read_namespaced_secret, name, namespace)
        except Exception as error:
            status = getattr(error, "status", None)
            if status == 404:
                return parse_secret(name, None)
            if status == 403:
                message = (
                    f"the operator may not read the Secret {name}. Add it to the chart's "
                    "allowedSecrets, or to the operator's Role."
                )
                raise Refusal(Reason.SOURCE_FORBIDDEN, message) from None
            message = f"the Secret {name} could not be read: {status or type(error).__name__}."
            raise Refusal(Reason.SOURCE_UNAVAILABLE, message) from None
        return parse_secret(name, body)

    async def read_lease(self, name: str) -> Body | None:
        try:
            lease = await self._ask(self._custom.get_namespaced_custom_object, *self._leases, name)
        except ApiException as error:
            if error.status != 404:
                raise
            lease = None
        # It is renewed every few seconds, so it shows a restore long before the next list does.
        before, self._lease_version = self._lease_version, version_of(lease) if lease else 0
        if self._lease_version < before:
            self.restores.notify()
            self._relists.notify()
        return lease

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
        return await in_own_thread(lambda: _read(call, *arguments))

    async def _catch_up(self, feeds: Iterable[Feed]) -> None:
        for feed in feeds:
            while True:
                try:
                    await in_own_thread(functools.partial(self._list, feed))
                    break
                except Exception as error:  # the client raises its transport's errors as they are
                    if self._passes_over(feed, error):
                        break
                    await asyncio.sleep(2)

    def _start_watching(self, feeds: Iterable[Feed]) -> None:
        for feed in feeds:
            threading.Thread(target=self._watch, args=(feed,), daemon=True).start()

    def _watch(self, feed: Feed) -> None:
        while not self._loop.is_closed():
            try:
                version = self._list(feed)
                for _ in range(_WATCHES_TO_A_LIST):
                    for event in self._events(feed, version):
                        version = version_of(event["object"])
                        if event["type"] != "BOOKMARK":
                            news = feed.plural, event["type"], event["object"]
                            self._loop.call_soon_threadsafe(self.on_event, *news)
                    # A watch from a version that a restore has undone is silent, and no error.
                    if version_of(_read(self._lister(feed), limit=1)) < version:
                        break
            except _Expired:
                pass
            except Exception as error:
                if self._passes_over(feed, error):
                    time.sleep(9)
            time.sleep(1)

    def _list(self, feed: Feed) -> int:
        """In pages, so that neither memory nor the loop has all of it at once."""
        self._admitted.require(feed.namespace)
        mirror, present, token = self._mirrors[feed], set[str](), ""
        newest = mirror.newest
        while True:
            page = _read(self._lister(feed), limit=_PAGE, _continue=token)
            if not token and version_of(page) < newest:
                self._on_the_loop(self._rewind, feed)
            present.update(body["metadata"]["uid"] for body in page["items"])
            self._on_the_loop(mirror.apply_page, page)
            if not (token := page["metadata"].get("continue")):
                break
        self._on_the_loop(mirror.end_list, version_of(page), present)
        self._on_the_loop(self._has_listed, feed)
        return version_of(page)

    def _parse(self, body: Body) -> LoraAdapter | None:
        prefix = self.tenancy.prefix(body["metadata"]["namespace"])
        return self.tenancy.confine(parse_adapter(body, prefix))

    def _events(self, feed: Feed, since: int) -> Iterator[Body]:
        with self._lister(feed)(
            watch=True,
            resource_version=str(since),
            allow_watch_bookmarks=True,
            timeout_seconds=_WATCH_SECONDS,
            _preload_content=False,
            _request_timeout=_WATCH_SECONDS + _REQUEST_SECONDS,
        ) as response:
            for line in filter(None, kubernetes.watch.watch.iter_resp_lines(response)):
                if (event := json.loads(line))["type"] == "ERROR":
                    raise _Expired
                yield event

    def _lister(self, feed: Feed) -> Callable[..., Any]:
        if feed.plural == "pods":
            return functools.partial(self._core.list_namespaced_pod, feed.namespace)
        place = _place_of(feed.namespace)
        return functools.partial(self._custom.list_namespaced_custom_object, *place)

    def _on_the_loop(self, call: Callable[..., None], *arguments: object) -> None:
        """From another thread, which waits for it."""

        async def run() -> None:
            call(*arguments)

        asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def _rewind(self, feed: Feed) -> None:
        log.warning("The versions of %s in %s have gone back, as after a restore of etcd.", *feed)
        self._mirrors[feed].rewind()
        if feed.namespace == self.namespace:
            self.restores.notify()

    def _has_listed(self, feed: Feed) -> None:
        self._shut_out.pop(feed, None)
        self._wait_no_more_for(feed, unread=False)

    def _is_shut_out(self, feed: Feed) -> None:
        mirror, now = self._mirrors[feed], time.monotonic()
        if gone := now - self._shut_out.setdefault(feed, now) >= _SHUT_OUT_SECONDS:
            mirror.clear()
        self._wait_no_more_for(feed, unread=not (gone or mirror.listed_at))

    def _wait_no_more_for(self, feed: Feed, unread: bool) -> None:
        (self.unsynced_tenants.add if unread else self.unsynced_tenants.discard)(feed.namespace)
        self._unlisted.discard(feed)
        self.synced = not self._unlisted
        self.changes.notify()

    def _passes_over(self, feed: Feed, error: Exception) -> bool:
        """Logs a failure. A tenant that has shut us out, or is gone, must not hold up the rest."""
        status = getattr(error, "status", None)
        hints = {403: " Check the Role.", 404: " Apply the CRD in crds/."}
        hint = hints.get(status or 0, "") if isinstance(error, ApiException) else ""
        cause = error.reason if isinstance(error, ApiException) else error
        log.warning("Cannot list or watch %s in %s: %s.%s", *feed, cause, hint)
        if status != 403 or feed.namespace == self.namespace:
            return False
        self._loop.call_soon_threadsafe(self._is_shut_out, feed)
        return True


class _Expired(Exception):
    """The API server cannot go on from where a watch is."""


def _subject(adapter: LoraAdapter) -> dict[str, str]:
    kind = {"apiVersion": resource.API_VERSION, "kind": resource.KIND}
    return kind | {"uid": adapter.uid, "name": adapter.name, "namespace": adapter.namespace}


def _place_of(namespace: str) -> tuple[str, str, str, str]:
    return resource.GROUP, resource.VERSION, namespace, resource.PLURAL


def _read(call: Callable[..., Any], *arguments: object, **options: object) -> Body:
    """As plain JSON, since the client's own models cost more than the call."""
    reply = call(*arguments, **options, _preload_content=False, _request_timeout=_REQUEST_SECONDS)
    body: Body = json.loads(reply.data)
    return body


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
