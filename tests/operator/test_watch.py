"""The operator's watch and its pools' records, in this process, on a real API server."""

import asyncio
import json
import re
import time
from dataclasses import replace

import pytest

from lorafleet_fleet import pool_record, pools
from lorafleet_fleet.cluster import informer, kube
from lorafleet_fleet.serving.lifecycle import first_to_end
from lorafleet_fleet.tenants import Tenant
from lorafleet_operator.index import AdapterIndex
from lorafleet_operator.kube import watch
from lorafleet_operator.kube.lease import Lease
from lorafleet_operator.status import pool_records
from support.control_plane import manifest
from support.fleets import adapter, inventory, pod, serving
from support.fronts import ApiFront

pytestmark = pytest.mark.slow

_VERSION = re.compile(r'(?<="resourceVersion":")\d+')


class Restorable(ApiFront):
    """Versions are a million higher until `restore`, which leaves older watches silent."""

    def __init__(self, kubectl):
        super().__init__(kubectl)
        self.offset, self.status = 1_000_000, None
        self.watched = []  # the path of each watch that has begun

    def restore(self):
        self.offset = 0

    def serve(self, request):
        # A Lease that has gone means a restore, which would restart kopf before it could fail.
        if self.status and not (self.status == 404 and "/leases" in request.path):
            return self.status, {"Content-Type": "application/json"}, _late(request.path)
        offset = self.offset
        if since := request.query.get("resourceVersion"):
            request.query["resourceVersion"] = str(int(since) - offset)
        if request.body:
            compact = json.dumps(json.loads(request.body), separators=(",", ":"))
            request.body = _shifted(compact, -offset).encode()
            del request.headers["Content-Length"]
        status, headers, body = super().serve(request)
        if isinstance(body, bytes):
            body = _shifted(body.decode(), offset).encode()
        return status, headers, body

    def _events(self, path, reply):
        offset = self.offset
        self.watched.append(path)
        for line in super()._events(path, reply):
            if self.status:
                return
            if offset == self.offset:
                yield _shifted(line, offset)


def _late(path):
    """A body that comes after its headers, so that the pods' watch is refused in between."""
    time.sleep(0.2 * path.endswith("loraadapters"))
    yield b"{}"


def _shifted(text, offset):
    return _VERSION.sub(lambda found: str(int(found[0]) + offset), text)


@pytest.fixture
def front(kubectl, monkeypatch):
    monkeypatch.setattr(watch, "_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(informer, "_RETRY_SECONDS", 0.1)
    with Restorable(kubectl) as server:
        log_in(monkeypatch, server.config_for(kubectl))
        yield server


def log_in(monkeypatch, config):
    loader = kube.kubernetes.config.kube_config
    monkeypatch.setattr(loader, "KUBE_CONFIG_DEFAULT_LOCATION", str(config))


async def until(condition):
    async with asyncio.timeout(30):  # sooner than the list that comes each minute anyway
        while not condition():
            await asyncio.sleep(0.05)


def test_kopf_watches_on_after_401s_a_fatal_error_and_a_restore(front, kubectl, caplog):
    path = f"/apis/lorafleet.dev/v1alpha1/namespaces/{kubectl.namespace}/loraadapters"

    async def faults(cluster):
        def create(name):
            kubectl.http.post(path, json=manifest(name, "./a")).raise_for_status()

        async def is_heard(name):
            create(name)
            await until(lambda: any(a.name == name for a in cluster.adapters.values()))

        def watches():
            return front.watched.count(path)

        await until(watches)
        for restarts, status in enumerate((401, 404), 1):
            before, front.status = watches(), status
            create(f"during-{status}")  # which ends the watch
            await until(lambda restarts=restarts: caplog.text.count("starting again") == restarts)
            await asyncio.sleep(0.5)  # in which the next list is refused too
            front.status = None
            await until(lambda before=before: watches() > before)
            await is_heard(f"after-{status}")

        before = watches()
        front.restore()
        await until(lambda: all(a.resource_version < 1e6 for a in cluster.adapters.values()))
        await until(lambda: watches() > before)
        await is_heard("after-the-restore")

    async def play():
        cluster = kube.KubeCluster(None)
        await first_to_end(
            watch.watch(cluster),
            Lease(cluster, "me").lead(asyncio.Event().wait),
            faults(cluster),
        )

    asyncio.run(play())


def test_a_tenant_that_refuses_us_holds_up_no_list_and_is_dropped_in_the_end(kubectl, monkeypatch):
    kubectl("delete", "lora", "--all")
    kubectl("create", "namespace", "shut")
    kubectl("create", "serviceaccount", "reader")
    kubectl("create", "clusterrole", "reader", "--verb=list", "--resource=pods,loraadapters")
    binding = ["reader", "--clusterrole=reader", f"--serviceaccount={kubectl.namespace}:reader"]
    kubectl("create", "rolebinding", *binding)
    tenant = kubectl.within("shut")
    tenant("apply", "-f", "-", body=manifest("sql", "hf://org/sql"))
    log_in(monkeypatch, kubectl.as_service_account("reader").config)

    async def play():
        cluster = kube.KubeCluster(None, {"shut": Tenant()})

        async def until(titles, unread):
            while ([a.title for a in cluster.adapters.values()], cluster.unsynced_tenants) != (
                titles,
                unread,
            ):
                await cluster.resync()
                await asyncio.sleep(0.1)
            assert cluster.synced

        await until([], {"shut"})
        tenant("create", "rolebinding", *binding)
        await until(["shut/sql"], set())
        tenant("delete", "rolebinding", "reader")
        await asyncio.sleep(0.5)
        await cluster.resync()
        await asyncio.sleep(0.1)
        assert len(cluster.adapters) == 1
        monkeypatch.setattr(informer, "_DROP_TENANT_SECONDS", 0)
        await until([], set())

    asyncio.run(asyncio.wait_for(play(), 60))


def test_kopf_watches_the_tenants_and_one_that_refuses_it_stops_no_other(
    kubectl, monkeypatch, caplog
):
    kubectl("create", "serviceaccount", "watcher")
    kubectl("create", "clusterrole", "watcher", "--verb=list,watch", "--resource=pods,loraadapters")
    binding = ["watcher", "--clusterrole=watcher", f"--serviceaccount={kubectl.namespace}:watcher"]
    kubectl("create", "rolebinding", *binding)
    for name in ("open", "closed"):
        kubectl("create", "namespace", name)
    kubectl.within("open")("create", "rolebinding", *binding)
    log_in(monkeypatch, kubectl.as_service_account("watcher").config)
    monkeypatch.setattr(watch, "_TENANT_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(watch, "FORBIDDEN_RETRY_SECONDS", 0.2)

    async def changes(cluster):
        async def is_watched(namespace, **metadata):
            """Both changes must arrive sooner than the periodic list would bring them."""
            path = f"/apis/lorafleet.dev/v1alpha1/namespaces/{namespace}/loraadapters"

            def is_known():
                return any(a.namespace == namespace for a in cluster.adapters.values())

            body = manifest("sql", "hf://org/sql")
            body["metadata"] |= metadata
            kubectl.http.post(path, json=body).raise_for_status()
            await until(is_known)
            kubectl.http.delete(f"{path}/sql").raise_for_status()
            await until(lambda: not is_known())

        await until(lambda: caplog.text.count("APIForbiddenError") > 50)
        assert cluster.synced and cluster.unsynced_tenants == {"closed"}
        await is_watched("open")
        # A tenant may run a kopf controller of its own, whose marks are not ours to read or remove.
        await is_watched("open", annotations={"kopf.zalando.org/last-handled-configuration": "{"})
        await is_watched("open", finalizers=["kopf.zalando.org/KopfFinalizerMarker"])
        release = '{"metadata": {"finalizers": null}}'
        kubectl.within("open")("patch", "lora", "sql", "--type=merge", "-p", release)
        kubectl.within("closed")("create", "rolebinding", *binding)
        await until(lambda: not cluster.unsynced_tenants)
        await is_watched("closed")

    async def play():
        cluster = kube.KubeCluster(None, {"open": Tenant(), "closed": Tenant()})
        await first_to_end(watch.watch(cluster), changes(cluster))

    asyncio.run(play())
    assert "starting again" not in caplog.text


def test_routers_are_not_awaited_at_a_version_that_a_restore_has_undone():
    index, subject = AdapterIndex(), adapter(status=serving("sql", "one"))
    for version in (90, 95, 5):
        index.update(subject.uid, [replace(subject, resource_version=version)])
    assert index.routed_since[subject.uid] == 5


def test_a_record_keeps_its_pins_outlives_its_pods_and_a_stray_pod_gets_an_event(
    kubectl, monkeypatch, caplog
):
    log_in(monkeypatch, kubectl.config)
    monkeypatch.setattr(pool_records, "_CHECK_SECONDS", 0.1)
    maps = f"/api/v1/namespaces/{kubectl.namespace}/configmaps"
    key, other = pool_record.commit_key("org/base", None), pool_record.commit_key("org/base", "v2")

    def record():
        return kubectl.http.get(f"{maps}/lorafleet-pool-default").json().get("data", {})

    def events():
        found = kubectl.http.get(f"/api/v1/namespaces/{kubectl.namespace}/events").json()["items"]
        return [e for e in found if e["reason"] == "OtherBase"]

    async def play():
        cluster = kube.KubeCluster(None)
        recorder, cluster.pods["uid-1"] = pool_records.PoolRecorder(cluster), pod(1)

        def note(*commits):
            held = {pod(n): inventory() for n in range(len(commits))}
            for report, pins in zip(held.values(), commits, strict=True):
                report.base.commits, report.base.identity = pins, {"weights": str(pins)}
            recorder.update(pools.group(held), held)

        note({key: "first"}, {key: "pushed"}, {other: "asked for"})
        await until(lambda: "lorafleet-pool-default cannot be written (Not Found)" in caplog.text)
        kubectl.http.post(maps, json={"metadata": {"name": "lorafleet-pool-default"}})
        await until(lambda: record() and events())
        note({key: "pushed"})
        await until(lambda: "pushed" in record()["base"])
        note()
        await asyncio.sleep(0.3)
        recorder.close()

    asyncio.run(play())
    kept, (event,) = record(), events()
    assert json.loads(kept.pop("base"))["served_name"] == "base"
    assert kept == {key: "first", other: "asked for"}
    assert event["involvedObject"]["uid"] == "uid-1" and "in its weights" in event["message"]
