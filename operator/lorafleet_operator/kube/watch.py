"""The operator's watch: kopf delivers the events of every namespace, and lists correct them.

Only `on.event` is used. It adds no finalizer or annotation, so a delete never hangs on us. When
kopf lists again it reports no deletions, so the informer makes a list of its own after each of
kopf's, and periodically.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import kopf

from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet.cluster.changes import Changes
from lorafleet_fleet.cluster.client import PAGE_SIZE, REQUEST_SECONDS, Body, cause_of
from lorafleet_fleet.cluster.informer import FORBIDDEN_RETRY_SECONDS, WATCH_SECONDS, Feed
from lorafleet_fleet.cluster.kube import KubeCluster
from lorafleet_fleet.resource import GROUP, PLURAL, VERSION
from lorafleet_fleet.serving.lifecycle import first_to_end
from lorafleet_fleet.timescale import scaled

log = logging.getLogger(__name__)

_PAUSE_SECONDS = scaled(1)  # before kopf starts again
_BACKOFF_SECONDS = scaled(2)  # between kopf's tries. Its own grow to 21 s, and delay a recovery.
_TENANT_BACKOFF_SECONDS = scaled(5)  # longer, since each try is logged and a 403 may last
_RESYNC_SECONDS_PER_OBJECT = 0.06  # lists get rarer as the fleet grows, so their cost does not

_OnEvent = Callable[[Feed, str | None, Body], None]


async def watch(cluster: KubeCluster) -> None:
    """Keeps the cluster up to date, until it is cancelled."""
    # kopf would warn of the signals that we keep from it on purpose.
    logger = logging.getLogger("kopf._core.reactor.running")
    logger.addFilter(lambda record: "OS signals" not in record.getMessage())
    home, *tenants = cluster.tenancy.namespaces
    lists_due = {namespace: Changes() for namespace in (home, *tenants)}

    def on_event(feed: Feed, event_type: str | None, body: Body) -> None:
        applied = cluster.informer.apply_event(feed, event_type, body)
        if event_type is None or not applied:  # an object from one of kopf's lists has no type
            lists_due[feed.namespace].notify()

    # kopf watches each kind in each of its namespaces, and we may not read tenants' pods.
    kopfs = [_keep_kopf_running(cluster, [home], on_event)]
    if tenants:
        kopfs.append(_keep_kopf_running(cluster, tenants, on_event))
    await first_to_end(*kopfs, *(_keep_listing(cluster, *each) for each in lists_due.items()))


async def _keep_listing(cluster: KubeCluster, namespace: str, due: Changes) -> None:
    while True:
        seen = due.count
        await cluster.informer.resync([namespace])
        if cluster.informer.is_forbidden(namespace):
            await asyncio.sleep(FORBIDDEN_RETRY_SECONDS)
            continue
        await due.wait(seen, max(WATCH_SECONDS, len(cluster.adapters) * _RESYNC_SECONDS_PER_OBJECT))
        while seen != (seen := due.count):  # until kopf's own list has ended
            await asyncio.sleep(1)


async def _keep_kopf_running(
    cluster: KubeCluster, namespaces: Sequence[str], on_event: _OnEvent
) -> None:
    """Runs kopf, and starts it afresh when it gives up or etcd has been restored."""
    loop = asyncio.get_running_loop()
    restores, is_home = cluster.informer.restores, cluster.namespace in namespaces
    backoff = _BACKOFF_SECONDS if is_home else _TENANT_BACKOFF_SECONDS
    while not cluster.synced:  # kopf looks for the CRD only when it starts
        await cluster.changes.wait(cluster.changes.count)
    while True:
        stop = threading.Event()
        registry = _registry(on_event, loop, with_pods=is_home)
        run = functools.partial(_run_kopf, registry, namespaces, backoff, stop)
        try:
            # In a thread, since kopf takes the signals and cancels every task of its own loop.
            await first_to_end(in_own_thread(run), restores.wait(restores.count))
        except Exception as error:  # kopf raises whatever ended one of its watches
            log.warning("kopf has stopped watching, and is starting again: %s", cause_of(error))
        finally:
            stop.set()
        await asyncio.sleep(_PAUSE_SECONDS)
        # This also waits until the API server and the CRD are back, which only our own namespace
        # is sure to show.
        await cluster.informer.resync({cluster.namespace, *namespaces})


def _registry(
    on_event: _OnEvent, loop: asyncio.AbstractEventLoop, with_pods: bool
) -> kopf.OperatorRegistry:
    """kopf's handlers, which call `on_event` on the operator's own loop."""
    registry, logins = kopf.OperatorRegistry(), itertools.count()

    async def forward(event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        body = event["object"]
        feed = Feed(resource.plural, body["metadata"]["namespace"])
        loop.call_soon_threadsafe(on_event, feed, event["type"], body)

    kopf.on.event(GROUP, VERSION, PLURAL, registry=registry, id="adapters")(forward)
    if with_pods:
        kopf.on.event("v1", "pods", registry=registry, id="pods")(forward)

    @kopf.on.login(registry=registry)
    def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        # Only once, so that a 401 ends kopf and it is started afresh. To log in again it closes its
        # session, and a watch whose reply was then half read would hang until its timeout.
        return None if next(logins) else kopf.login_via_client(**arguments)

    return registry


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """`on.event` needs no diff, and kopf would copy each object to make one."""

    def fetch(self, **_: Any) -> None:
        """kopf would parse an annotation that is not ours, and drop the event if it could not."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _run_kopf(
    registry: kopf.OperatorRegistry,
    namespaces: Sequence[str],
    backoff: float,
    stop: threading.Event,
) -> None:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # so that a Role in each namespace is enough
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + REQUEST_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    # Without end, since kopf stops all its watches when one tenant's 403s have used these up.
    settings.networking.error_backoffs = itertools.repeat(backoff)
    settings.queueing.idle_timeout = 0.1  # or each object's task holds its body for seconds
    settings.persistence.diffbase_storage = _NoDiffs()
    # kopf removes a finalizer of this name, and holds the object's events back until it has. The
    # default is that of every other kopf controller, so we take one that no object has.
    settings.persistence.finalizer = f"{GROUP}/{uuid.uuid4()}"

    async def run() -> None:
        try:
            await kopf.operator(
                registry=registry,
                settings=settings,
                standalone=True,
                namespaces=namespaces,
                stop_flag=stop,
            )
        finally:
            stop.set()  # a thread of kopf's waits for it, and the loop cannot close before that

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(run())
