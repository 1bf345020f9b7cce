"""Fills a `Cluster` with the API server's pods and adapters, from lists and from watch events.

The informer makes the lists. The events come from the process's watch, which is kopf in the
operator and `watch.py` in a router.
"""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from kubernetes.client import ApiException

from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet import resource
from lorafleet_fleet.cluster.changes import Changes
from lorafleet_fleet.cluster.client import (
    PAGE_SIZE,
    Body,
    adapters_path,
    request_in_thread,
    version_of,
)
from lorafleet_fleet.cluster.mirror import Mirror, parse_adapter, parse_pod
from lorafleet_fleet.cluster.state import Cluster
from lorafleet_fleet.cluster.tenant_admission import TenantAdmission
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_fleet.timescale import scaled

log = logging.getLogger(__name__)

WATCH_SECONDS = round(scaled(60))  # after which the API server ends a watch, and it is renewed
FORBIDDEN_RETRY_SECONDS = scaled(10)  # between lists of a tenant that answers 403
_RETRY_SECONDS = scaled(2)
_DROP_TENANT_SECONDS = 600  # of 403s, after which a tenant is taken to have no objects


class Feed(NamedTuple):
    """One kind of object in one namespace, which is what one list or watch covers."""

    plural: str
    namespace: str


class Informer:
    """Keeps a cluster's pods and adapters up to date, and says when they are synced."""

    def __init__(self, cluster: Cluster, core_api: Any, custom_api: Any, may_admit: bool) -> None:
        self.restores = Changes()  # of etcd, after which an open watch is silent and must restart
        self._cluster = cluster
        self._home = cluster.tenancy.home
        self._core_api = core_api
        self._custom_api = custom_api
        self._admission = TenantAdmission(custom_api, cluster.tenancy, may_admit)
        self._mirrors: dict[Feed, Mirror[Any]] = {
            Feed("pods", self._home): Mirror(cluster.pods, parse_pod)
        }
        for name in cluster.tenancy.namespaces:
            self._mirrors[Feed(resource.PLURAL, name)] = Mirror(cluster.adapters, self._parse)
        self._awaited = set(self._mirrors)  # neither listed nor forbidden yet
        self._listed: set[Feed] = set()
        self._forbidden_since: dict[str, float] = {}  # by tenant

    @property
    def feeds(self) -> list[Feed]:
        """All that must be watched."""
        return list(self._mirrors)

    def is_forbidden(self, namespace: str) -> bool:
        """Whether this tenant answered its last list with 403."""
        return namespace in self._forbidden_since

    def apply_event(self, feed: Feed, event_type: str | None, body: Body) -> bool:
        """Applies a watch event. False means that it was dropped, and a list must follow.

        Events count only once their feed has been listed, since until then a new tenant's
        statuses may not have been erased.
        """
        if feed not in self._listed:
            return False
        self._mirrors[feed].apply_event(event_type, body)
        return True

    async def resync(self, namespaces: Container[str]) -> None:
        """Lists the feeds of these namespaces, trying each until it succeeds or is forbidden."""
        for feed in (feed for feed in self._mirrors if feed.namespace in namespaces):
            while True:
                try:
                    await self.relist(feed)
                    break
                except Exception as error:  # the client raises its transport's errors as they are
                    if self.report_failure(feed, error):
                        break
                    await asyncio.sleep(_RETRY_SECONDS)

    def list_method(self, feed: Feed) -> Callable[..., Any]:
        """The Kubernetes client's method that lists or watches a feed."""
        if feed.plural == "pods":
            return functools.partial(self._core_api.list_namespaced_pod, feed.namespace)
        path = adapters_path(feed.namespace)
        return functools.partial(self._custom_api.list_namespaced_custom_object, *path)

    def report_failure(self, feed: Feed, error: Exception) -> bool:
        """Logs a failed list or watch. True for a tenant's 403, which must hold up no other."""
        status = getattr(error, "status", None)
        hints = {403: " Check the Role.", 404: " Apply the CRD in crds/."}
        hint = hints.get(status or 0, "") if isinstance(error, ApiException) else ""
        cause = error.reason if isinstance(error, ApiException) else error
        log.warning("Cannot list or watch %s in %s: %s.%s", *feed, cause, hint)
        if status != 403 or feed.namespace == self._home:
            return False
        mirror, now = self._mirrors[feed], time.monotonic()
        since = self._forbidden_since.setdefault(feed.namespace, now)
        if dropped := now - since >= _DROP_TENANT_SECONDS:
            mirror.clear()
            self._listed.discard(feed)
        self._stop_awaiting(feed, is_known=dropped or bool(mirror.listed_at))
        return True

    async def relist(self, feed: Feed) -> int:
        """Lists a feed once, page by page, and returns the resource version to watch from."""
        await in_own_thread(functools.partial(self._admission.require, feed.namespace))
        mirror, present, token = self._mirrors[feed], set[str](), ""
        newest = mirror.newest
        while True:
            page = await request_in_thread(self.list_method(feed), limit=PAGE_SIZE, _continue=token)
            if not token and version_of(page) < newest:
                self._rewind(feed)
            present.update(body["metadata"]["uid"] for body in page["items"])
            mirror.apply_page(page)
            if not (token := page["metadata"].get("continue")):
                break
        mirror.end_list(version_of(page), present)
        self._listed.add(feed)
        self._forbidden_since.pop(feed.namespace, None)
        self._stop_awaiting(feed, is_known=True)
        return version_of(page)

    def _rewind(self, feed: Feed) -> None:
        log.warning("The versions of %s in %s have gone back, as after a restore of etcd.", *feed)
        self._mirrors[feed].rewind()
        self.restores.notify()

    def _stop_awaiting(self, feed: Feed, is_known: bool) -> None:
        unsynced = self._cluster.unsynced_tenants
        (unsynced.discard if is_known else unsynced.add)(feed.namespace)
        self._awaited.discard(feed)
        self._cluster.synced = not self._awaited
        self._cluster.changes.notify()

    def _parse(self, body: Body) -> LoraAdapter | None:
        tenancy = self._cluster.tenancy
        return tenancy.confine(parse_adapter(body, tenancy.prefix(body["metadata"]["namespace"])))
