import asyncio

import pytest

from lorafleet_fleet.cluster import kube
from lorafleet_fleet.tenants import Tenant
from support.control_plane import manifest

pytestmark = pytest.mark.slow


def test_a_tenant_that_refuses_us_holds_up_no_list_and_is_dropped_in_the_end(kubectl, monkeypatch):
    kubectl("create", "namespace", "shut")
    kubectl("create", "serviceaccount", "reader")
    kubectl("create", "clusterrole", "reader", "--verb=list", "--resource=pods,loraadapters")
    binding = ["reader", "--clusterrole=reader", f"--serviceaccount={kubectl.namespace}:reader"]
    kubectl("create", "rolebinding", *binding)
    tenant = kubectl.within("shut")
    tenant("apply", "-f", "-", body=manifest("sql", "hf://org/sql"))
    config = str(kubectl.as_service_account("reader").config)
    monkeypatch.setattr(kube.kubernetes.config.kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", config)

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
        monkeypatch.setattr(kube, "_SHUT_OUT_SECONDS", 0)
        await until([], set())

    asyncio.run(asyncio.wait_for(play(), 60))
