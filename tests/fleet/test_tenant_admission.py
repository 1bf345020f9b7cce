"""What is believed of a status that is older than a tenant or a grant."""

import asyncio
import json
from dataclasses import replace

import pytest

from lorafleet_fleet.cluster import kube
from lorafleet_fleet.cluster.informer import Feed
from lorafleet_fleet.tenants import Tenancy, Tenant
from support.control_plane import manifest
from support.fleets import adapter, serving

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("namespace", "had", "has"),
    [
        ("ml", "sql", "sql"),
        ("ml", "org/sql", "org/sql"),
        ("ml", "a/sql", ""),
        ("bare", "a/sql", ""),
        ("a", "a/sql", "a/sql"),
        ("a", "sql", "a/sql"),
    ],
)
def test_a_served_name_is_one_that_its_namespace_may_have_now(namespace, had, has):
    tenancy = Tenancy("ml", {"a": Tenant(), "bare": Tenant(bare_names=True)})
    subject = adapter(status=serving(had, DIGEST))
    subject = replace(subject, namespace=namespace, prefix=tenancy.prefix(namespace))
    status = tenancy.confine(subject).status
    assert (status.served_name, status.digest) == (has, DIGEST)


@pytest.mark.slow
def test_a_new_tenants_statuses_are_erased_before_anyone_reads_them(kubectl, monkeypatch):
    monkeypatch.setattr(
        kube.kubernetes.config.kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(kubectl.config)
    )

    def forge(name):
        status = json.dumps({"status": {"digest": DIGEST, "servedName": f"{name}/sql"}})
        patch = ["--subresource=status", "--type=merge", "-p", status]
        kubectl.within(name)("patch", "lora", "sql", *patch)

    kubectl("create", "namespace", "admitting")
    for name in ("early", "late"):
        kubectl("create", "namespace", name)
        kubectl.within(name)("apply", "-f", "-", body=manifest("sql", "hf://org/sql"))
        forge(name)

    forged = kubectl.within("late").get("lora", "sql")

    def digests(*tenants, admits):
        """As a process that starts with these tenants has them."""

        async def read():
            cluster = kube.KubeCluster("admitting", dict.fromkeys(tenants, Tenant()), admits)
            # A watch may bring an object before its tenant has been admitted.
            cluster.informer.apply_event(Feed("loraadapters", "late"), "ADDED", forged)
            assert not cluster.adapters
            await cluster.resync()
            return {a.namespace: a.status.digest for a in cluster.adapters.values()}

        return asyncio.run(read())

    # With no record yet, as in an upgrade, the statuses are an earlier operator's.
    assert digests("early", admits=False) == digests("early", admits=True) == {"early": DIGEST}
    assert digests("early", "late", admits=False) == {"early": DIGEST}
    for admits in (True, False):
        assert digests("early", "late", admits=admits) == {"early": DIGEST, "late": None}
    # One that is dropped by mistake loses nothing, but what is written meanwhile is not believed.
    digests(admits=True)
    forge("late")
    assert digests("early", "late", admits=True) == {"early": DIGEST, "late": None}
