"""kopf's part: its watch events go to the cluster's mirror, and the reconciler does the rest.

Only `on.event` is used. It adds no finalizer or annotation, so a delete never hangs on us.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import socket
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import kopf

from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet.cluster.kube import KubeCluster, cause_of
from lorafleet_fleet.resource import GROUP, PLURAL, VERSION
from lorafleet_fleet.serving.lifecycle import first_to_end, url_of
from lorafleet_fleet.tenants import Tenant
from lorafleet_operator.app import OperatorSettings, operate
from lorafleet_operator.kube.lease import Lease
from lorafleet_operator.kube.token import SecretToken

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0  # before kopf starts or logs in again


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """`on.event` needs no diff, and kopf would copy each object to make one."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def run(
    namespace: str | None,
    listener: socket.socket,
    settings: OperatorSettings,
    token_secret: str | None,
    tenants: Mapping[str, Tenant] | None = None,
) -> None:
    cluster = KubeCluster(namespace, tenants, admits=True)
    if token_secret is None:
        await _run(cluster, listener, settings)
        return
    with tempfile.TemporaryDirectory(prefix="lorafleet-token-") as folder:
        file = Path(folder, "token")
        token = SecretToken(cluster.namespace, token_secret, file)
        await token.start()
        settings = replace(settings, admin_token_file=file)
        await first_to_end(token.follow(), _run(cluster, listener, settings))


async def _run(cluster: KubeCluster, listener: socket.socket, settings: OperatorSettings) -> None:
    # One process at a time listens there, so one that restarts need not wait for its own Lease.
    lease = Lease(cluster, f"{socket.gethostname()} {url_of(*listener.getsockname()[:2])}")
    await first_to_end(
        cluster.watch_beside_kopf(),
        keep_watching(cluster),
        operate(cluster, listener, settings, lease.lead, lease.installation),
    )


async def keep_watching(cluster: KubeCluster) -> None:
    """Runs kopf, and starts it afresh when it gives up or etcd has been restored."""
    loop = asyncio.get_running_loop()
    # It would warn of the signals that we keep from it on purpose.
    logger = logging.getLogger("kopf._core.reactor.running")
    logger.addFilter(lambda record: "OS signals" not in record.getMessage())
    while not cluster.synced:  # kopf looks for the CRD only when it starts
        await cluster.changes.wait(cluster.changes.count)
    while True:
        stop = threading.Event()
        try:
            # In a thread, since kopf takes the signals and cancels every task of its own loop.
            await first_to_end(
                in_own_thread(functools.partial(_run_kopf, cluster, loop, stop)),
                cluster.restores.wait(cluster.restores.count),
            )
        except Exception as error:  # kopf raises whatever ended one of its watches
            log.warning("kopf has stopped watching, and is starting again: %s", cause_of(error))
        finally:
            stop.set()
        await asyncio.sleep(_PAUSE_SECONDS)
        await cluster.resync()  # which also waits until the API server and the CRD are back


def _run_kopf(cluster: KubeCluster, loop: asyncio.AbstractEventLoop, stop: threading.Event) -> None:
    registry, logins = kopf.OperatorRegistry(), itertools.count()

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry, id="adapters")
    @kopf.on.event("v1", "pods", registry=registry, id="pods")
    async def mirror(event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        loop.call_soon_threadsafe(cluster.on_event, resource.plural, event["type"], event["object"])

    @kopf.on.login(registry=registry)
    def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        if attempt := next(logins):
            stop.wait(_PAUSE_SECONDS)
        # kopf never takes back credentials that got a 401, though the fault may have been the API
        # server's. Another priority makes the same ones new to it.
        login = kopf.login_via_client(**arguments)
        return login and replace(login, priority=attempt)

    options = kopf.OperatorSettings()
    options.posting.enabled = False
    options.scanning.disabled = True  # so that a Role in one namespace is enough
    options.watching.server_timeout = 60
    options.watching.client_timeout = 90
    options.networking.error_backoffs = [2] * 45  # its own grow to 21 s, and delay a recovery
    options.watching.chunk_size = 250
    options.queueing.idle_timeout = 0.1  # or each object's task holds its body for seconds
    options.persistence.diffbase_storage = _NoDiffs()

    async def watch() -> None:
        try:
            await kopf.operator(
                registry=registry,
                settings=options,
                standalone=True,
                namespaces=[cluster.namespace],
                stop_flag=stop,
            )
        finally:
            stop.set()  # a thread of kopf's waits for it, and the loop cannot close before that

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(watch())
