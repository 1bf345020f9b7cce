"""The operator's side of tenants, in the simulation."""

import asyncio

import pytest

from lorafleet_fleet.tenants import Quota, Tenancy, Tenant
from support.simulation.judge import digest_of
from support.simulation.network import Fate
from support.simulation.processes import GRACE_SECONDS
from support.simulation.script import reason, serving, simulated

pytestmark = pytest.mark.slow


async def start(fleet, **tenants):
    fleet.api.tenancy = Tenancy("", tenants)
    await fleet.start()


async def refused(fleet, name, why, **spec):
    fleet.apply(name, **spec)
    await fleet.until(lambda: reason(fleet, name) == why)
    return fleet.api.get(name).status.condition("Ready").message


def ask(fleet, name):
    return fleet.ask(fleet.routers["router-0"], name)


@simulated
async def test_objects_of_one_name_answer_under_their_namespaces_or_bare_where_granted(fleet):
    await start(fleet, a=Tenant(), b=Tenant(), bare=Tenant(bare_names=True))
    for name in ("a/sql", "b/sql", "bare/sql"):
        await serving(fleet, name, source=fleet.push(name, f"good {name}"))
    answers = [await ask(fleet, name) for name in ("a/sql", "b/sql", "sql", "bare/sql")]
    assert answers == ["good a/sql", "good b/sql", "good bare/sql", None]
    source = fleet.push("own", "good own")
    assert "another namespace" in await refused(
        fleet, "own", "NameConflict", source=source, served_name="sql"
    )


@simulated
async def test_no_one_takes_a_name_in_a_tenants_prefix_even_by_asking_first(fleet):
    await start(fleet, a=Tenant(), bare=Tenant(bare_names=True))
    source = fleet.push("other", "good other")
    await refused(fleet, "bare/x", "NameConflict", source=source, served_name="a/sql")
    await serving(fleet, "a/sql", source=fleet.push("own", "good own"))
    assert await ask(fleet, "a/sql") == "good own"


@simulated
async def test_a_tenant_does_not_get_anothers_adapter_by_its_digest(fleet):
    await start(fleet, a=Tenant(), b=Tenant())
    await serving(fleet, "a/sql", source=fleet.push("a", "good private"))
    wish = {"source": fleet.push("b", "good own"), "digest": digest_of("good private")}
    await refused(fleet, "b/sql", "DigestMismatch", **wish)
    assert await ask(fleet, "b/sql") is None


@simulated
async def test_a_source_gets_its_own_namespaces_secret_and_the_rest_only_by_grant(fleet):
    await start(fleet, a=Tenant(), trusted=Tenant(operator_identity=True))
    source = fleet.push("repo", "good one") | {"secretRef": {"name": "keys"}}
    for name in ("a/x", "trusted/x", "x"):
        await serving(fleet, name, source=source)
    seen = [(fetch.secret["FROM"], fetch.ambient) for fetch in fleet.fetches]
    assert seen == [("a/keys", False), ("trusted/keys", True), ("/keys", True)]
    assert "volumes" in await refused(fleet, "a/y", "SourceForbidden", source={"uri": "./sql"})
    assert len(fleet.fetches) == 3


@simulated
async def test_an_adapter_over_the_quota_is_not_fetched_until_another_goes(fleet):
    await start(fleet, a=Tenant(quota=Quota(adapters=1)), b=Tenant())
    await serving(fleet, "a/first", source=fleet.push("first", "good first"))
    await refused(fleet, "a/second", "QuotaExceeded", source=fleet.push("second", "good second"))
    await serving(fleet, "b/other", source=fleet.push("other", "good other"))
    fleet.kill(fleet.operators["operator-0"])
    fleet.start_operator("operator-0")
    await asyncio.sleep(5)
    assert (reason(fleet, "a/second"), len(fleet.fetches)) == ("QuotaExceeded", 2)
    fleet.delete("a/first")
    await fleet.until(lambda: reason(fleet, "a/second") == "Serving")


@simulated
async def test_bytes_are_counted_with_canaries_and_an_update_fits_in_its_own_place(fleet):
    def of(size):
        return fleet.push(f"r{len(fleet.repos)}", f"good {len(fleet.repos)}".ljust(size, "."))

    await start(fleet, a=Tenant(quota=Quota(bytes=100)))
    await serving(fleet, "a/one", source=of(40))
    await serving(fleet, "a/two", source=of(60))
    await serving(fleet, "a/two", source=(kept := of(60)))
    await refused(fleet, "a/two", "QuotaExceeded", source=of(61))
    assert len(await ask(fleet, "a/two")) == 60
    message = await refused(fleet, "a/two", "QuotaExceeded", source=kept, canary={"source": of(20)})
    assert message.startswith("spec.canary")
    await serving(fleet, "a/one", source=of(20))
    await fleet.until(lambda: reason(fleet, "a/two") == "Serving")
    await fleet.settle()


@simulated
async def test_a_version_that_fails_its_check_is_not_charged_and_makes_no_room_for_a_canary(fleet):
    await start(fleet, a=Tenant(quota=Quota(bytes=100)))
    checks = [{"prompt": "hi", "matches": "good"}]
    large, small = (fleet.push(f"rude{size}", "rude".ljust(size)) for size in (90, 10))
    await refused(fleet, "a/rude", "CheckFailed", source=large, checks=checks)
    await serving(fleet, "a/sql", source=fleet.push("one", "good one".ljust(90)))
    canary = {"source": fleet.push("two", "good two".ljust(90))}
    await refused(fleet, "a/sql", "CheckFailed", source=small, checks=checks, canary=canary)
    await asyncio.sleep(5)
    assert fleet.api.get("a/sql").status.canary is None


@simulated
async def test_nothing_is_removed_while_a_tenant_cannot_be_listed(fleet):
    await start(fleet, a=Tenant())
    await serving(fleet, "a/sql", source=fleet.push("a", "good a"))
    fleet.kill(fleet.operators["operator-0"])
    fleet.delete("a/sql")  # which to the next operator looks the same
    fleet.start_operator("operator-0")
    (operator,) = fleet.operators.values()
    operator.view.unsynced_tenants.add("a")
    await asyncio.sleep(30)
    assert operator.store.digests() and fleet.holders("default", digest_of("good a"))
    operator.view.unsynced_tenants.clear()
    operator.view.changes.notify()
    await fleet.settle()
    await fleet.until(lambda: not operator.store.digests(), seconds=GRACE_SECONDS + 60)


@simulated
async def test_a_tenants_hanging_sources_do_not_hold_up_anothers_new_adapter(fleet):
    await start(fleet, a=Tenant(), b=Tenant())
    fleet.network.rules["hf://sim/slow"] = Fate(there=1000)
    source = fleet.push("slow", "good slow")
    for number in range(200):
        fleet.apply(f"a/n{number}", source=source)
    await asyncio.sleep(1)
    fleet.apply("b/sql", source=fleet.push("quick", "good quick"))
    await fleet.until(lambda: reason(fleet, "b/sql") == "Serving", seconds=5)
    await asyncio.sleep(40)
    assert sum(fetch.uri == source["uri"] for fetch in fleet.fetches) == 64
