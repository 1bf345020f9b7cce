"""kopf's part: its watch events go to the cluster's mirror, and the reconciler does the rest.

Only `on.event` is used. It adds no finalizer or annotation, so a delete never hangs on us.
"""

import asyncio
import logging
import socket
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import kopf

from lorafleet_adapters.threads import in_own_thread
from lorafleet_fleet.kube import KubeCluster
from lorafleet_fleet.lifecycle import first_to_end, url_of
from lorafleet_fleet.resource import GROUP, PLURAL, VERSION
from lorafleet_fleet.tenants import Tenant
from lorafleet_operator.app import OperatorSettings, operate
from lorafleet_operator.lease import Lease
from lorafleet_operator.token import SecretToken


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
    cluster = KubeCluster(namespace, tenants)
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
    loop = asyncio.get_running_loop()
    registry, stop = kopf.OperatorRegistry(), threading.Event()

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry, id="adapters")
    @kopf.on.event("v1", "pods", registry=registry, id="pods")
    async def mirror(event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        loop.call_soon_threadsafe(cluster.on_event, resource.plural, event["type"], event["object"])

    @kopf.on.login(registry=registry)
    def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(**arguments)

    def watch() -> None:
        # It would warn of the signals that we keep from it on purpose.
        logger = logging.getLogger("kopf._core.reactor.running")
        logger.addFilter(lambda record: "OS signals" not in record.getMessage())
        options = kopf.OperatorSettings()
        options.posting.enabled = False
        options.scanning.disabled = True  # so that a Role in one namespace is enough
        options.watching.server_timeout = 60
        options.watching.client_timeout = 90
        options.networking.error_backoffs = [2] * 45  # its own grow to 21 s, and delay a recovery
        options.watching.chunk_size = 250
        options.queueing.idle_timeout = 0.1  # or each object's task holds its body for seconds
        options.persistence.diffbase_storage = _NoDiffs()
        kopf.run(
            registry=registry,
            settings=options,
            standalone=True,
            namespaces=[cluster.namespace],
            stop_flag=stop,
        )
        if not stop.is_set():
            raise RuntimeError("kopf has stopped watching")

    async def watch_once_listed() -> None:
        while not cluster.listed:  # kopf looks for the CRD only when it starts
            await cluster.changes.wait(cluster.changes.count)
        # In a thread, since kopf takes the signals and cancels every task of its own loop.
        await in_own_thread(watch)

    # One process at a time listens there, so one that restarts need not wait for its own Lease.
    lease = Lease(cluster, f"{socket.gethostname()} {url_of(*listener.getsockname()[:2])}")
    try:
        await first_to_end(
            cluster.watch_beside_kopf(),
            watch_once_listed(),
            operate(cluster, listener, settings, lease.lead),
        )
    finally:
        stop.set()
