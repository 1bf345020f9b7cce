import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.cluster.secret import SOURCE_LABEL, parse_secret
from lorafleet_fleet.tenants import Tenancy, Tenant
from lorafleet_operator.kube.secrets import Secrets
from lorafleet_operator.version import with_credentials
from support.fleets import adapter
from support.simulation.api import View
from support.simulation.script import reason, simulated


def test_a_lost_version_is_fetched_again_with_its_own_objects_signature():
    subject = adapter(source={"uri": "https://host/a.zip?sig=sql"})
    asked = subject.spec.source
    assert with_credentials(subject, asked.redacted()) == asked
    earlier = asked.model_copy(update={"uri": "https://host/old.zip"})
    assert with_credentials(subject, earlier) == earlier


@pytest.fixture
def labels(monkeypatch):
    """Those of every Secret in the simulation."""

    async def read_secret(self, namespace, name):
        return parse_secret(name, {"metadata": {"labels": found}, "stringData": {"password": "p"}})

    found = {}
    monkeypatch.setattr(View, "read_secret", read_secret)
    return found


@pytest.mark.parametrize(
    ("namespace", "name", "label", "used"),
    [
        ("ml", "postgres", None, False),
        ("ml", "postgres", "false", False),
        ("ml", "default", None, False),
        ("ml", "postgres", "true", True),
        ("ml", "own", None, True),
        ("a", "theirs", None, True),
        ("a", "own", None, False),
        ("ml", "theirs", None, False),
        ("", "postgres", None, True),  # `lorafleet up`
    ],
)
def test_a_source_gets_a_secret_only_if_it_is_labelled_or_listed(namespace, name, label, used):
    async def read_secret(namespace, name):
        metadata = {"labels": {SOURCE_LABEL: label}} if label else {}
        return parse_secret(name, {"metadata": metadata, "stringData": {"password": "p"}})

    cluster = SimpleNamespace(tenancy=Tenancy("ml"), read_secret=read_secret)
    subject = replace(
        adapter(source={"uri": "hf://a/b", "secretRef": {"name": name}}), namespace=namespace
    )
    keys = Secrets(cluster, "default", None, ["own", "a/theirs"]).for_source(
        subject, subject.spec.source
    )
    if used:
        assert asyncio.run(keys) == {"password": "p"}
    else:
        with pytest.raises(Refusal, match=f"kubectl -n {namespace} label secret {name} "):
            asyncio.run(keys)


@simulated
async def test_the_label_starts_a_stalled_adapter_and_one_that_serves_stays_ready_without_it(
    fleet, labels
):
    fleet.api.tenancy = Tenancy("", {"a": Tenant()})
    await fleet.start()
    fleet.apply("a/sql", source=fleet.push("repo", "good one") | {"secretRef": {"name": "k"}})
    await fleet.until(lambda: reason(fleet, "a/sql") == "SourceForbidden")
    assert not fleet.fetches
    labels[SOURCE_LABEL] = "true"
    await fleet.until(lambda: reason(fleet, "a/sql") == "Serving", seconds=40)

    labels.clear()
    fleet.kill(fleet.operators["operator-0"])
    fleet.push("repo", "good two")
    fleet.start_operator("operator-0")
    for _ in range(200):
        await asyncio.sleep(0.5)
        assert reason(fleet, "a/sql") == "Serving"
    assert await fleet.ask(fleet.routers["router-0"], "a/sql") == "good one"
    assert len(fleet.fetches) == 1
