"""Only a person changes what is served, whatever happens to the base, the store or the source."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from support.simulation.judge import digest_of
from support.simulation.network import Fate
from support.simulation.processes import BASES, GRACE_SECONDS
from support.simulation.script import reason, serving, simulated

pytestmark = pytest.mark.slow

FIRST, SECOND = "good 1", "good 3"  # odd, so that their artifacts depend on the base's tokenizer


def status(fleet, name="sql"):
    return fleet.api.get(name).status


def answer(fleet, name="sql"):
    return fleet.ask(fleet.routers["router-0"], name)


def store(fleet):
    return fleet.operators["operator-0"].store


def notices(fleet):
    return [warning.partition(":")[0] for warning in status(fleet).warnings]


def events(fleet):
    return [why for _, why in fleet.api.events if why != "AdapterWarning"]


def lose_the_records(fleet):
    """As in a store that the first release has filled."""
    for digest in store(fleet).recorded():
        shutil.rmtree(store(fleet).records(digest))


async def two_versions(fleet):
    """Returns the source, which has been overwritten once more, and the first one's digest."""
    await serving(fleet, source=(source := fleet.push("sql", FIRST, "s3")))
    first = status(fleet).digest
    fleet.push("sql", SECOND, "s3")
    fleet.apply("sql", "again", source=source)
    await fleet.settle()
    fleet.push("sql", "good never asked for", "s3")
    return source, first


@pytest.mark.parametrize("base", ["templated", "retokenised", "second"])
@simulated
async def test_a_change_of_base_checks_the_same_files_again_from_the_store(fleet, base):
    await fleet.start()
    await serving(fleet, source=fleet.push("sql", FIRST, "s3"))
    before, told = status(fleet), len(fleet.judge.story)
    fleet.push("sql", SECOND, "s3")
    await fleet.roll("default", base)
    await fleet.settle()
    after = status(fleet)
    assert (await answer(fleet), len(fleet.fetches)) == (FIRST, 1)
    assert (after.digest == before.digest) == (base == "templated")
    assert ("Rebuilt" in events(fleet)) == (base != "templated")
    assert after.history[0].served_at == before.history[0].served_at
    if BASES[base].fingerprint == before.base_fingerprint:
        assert all("Serving" in line for line in fleet.judge.story[told:] if "status of" in line)


@simulated
async def test_without_a_record_the_source_is_read_at_the_recorded_revision(fleet):
    await fleet.start()
    await serving(fleet, source=fleet.push("sql", FIRST))
    fleet.push("sql", SECOND)
    lose_the_records(fleet)
    await fleet.roll("default", "retokenised")
    await fleet.settle()
    assert [source.pinned for source in fleet.fetches] == [None, "0"]
    assert (await answer(fleet), notices(fleet)) == (FIRST, [])


@simulated
async def test_a_digest_follows_a_new_tokenizer_though_the_store_has_lost_its_record(fleet):
    await fleet.start(["default"])
    await serving(fleet, source=fleet.push("sql", FIRST), digest=digest_of(FIRST))
    lose_the_records(fleet)
    await fleet.roll("default", "retokenised")
    assert (events(fleet), notices(fleet)) == (["Rebuilt"], [])


@simulated
async def test_a_polled_version_stays_ready_when_a_check_finds_its_files_touched(fleet):
    await fleet.start(["default"])
    await serving(fleet, source=fleet.push("sql", FIRST, "s3") | {"pollInterval": "1h"})
    before = status(fleet).condition("Ready")
    lose_the_records(fleet)
    fleet.push("sql", FIRST, "s3")
    await fleet.roll("default", "templated")
    assert status(fleet).condition("Ready") == before


@pytest.mark.parametrize("deleted", [False, True])
@simulated
async def test_a_version_whose_files_are_lost_serves_on_only_over_the_same_weights(fleet, deleted):
    await fleet.start()
    await serving(fleet, source=(source := fleet.push("sql", FIRST, "s3")))
    fleet.push("sql", SECOND, "s3")
    if deleted:
        del fleet.repos[source["uri"]]
    lose_the_records(fleet)
    await fleet.roll("default", "templated")
    await asyncio.sleep(20)
    assert (reason(fleet), notices(fleet)) == ("Serving", ["NotChecked"])
    assert await answer(fleet) == FIRST
    await fleet.roll("default", "second")
    await asyncio.sleep(20)
    assert "cannot be checked" in status(fleet).condition("Stalled").message
    assert await answer(fleet) is None
    await fleet.roll("default", "first")
    await fleet.until(lambda: reason(fleet) == "Serving")
    assert await answer(fleet) == FIRST


@simulated
async def test_a_rollback_works_in_a_new_pool_and_through_a_change_of_its_base(fleet):
    fleet.bases["other"] = BASES["second"]
    await fleet.start(["default", "other"])
    source, first = await two_versions(fleet)
    await serving(fleet, source=source, pool="other")
    assert await answer(fleet) == SECOND
    await serving(fleet, source=source, pool="other", digest=first)
    assert await answer(fleet) == FIRST and status(fleet).digest != first
    await fleet.roll("other", "retokenised")
    await fleet.settle()
    assert (await answer(fleet), reason(fleet), len(fleet.fetches)) == (FIRST, "Serving", 2)
    assert events(fleet)[:4] == ["RolledOut", "Rebuilt", "Moved", "RolledBack"]


@simulated
async def test_an_earlier_manifest_works_though_its_source_has_been_deleted(fleet):
    await fleet.start()
    await serving(fleet, source=(old := fleet.push("old", FIRST)))
    await serving(fleet, source=fleet.push("new", SECOND))
    del fleet.repos[old["uri"]]
    await serving(fleet, source=old)
    assert (await answer(fleet), events(fleet)) == (FIRST, ["RolledOut", "RolledBack"])
    fleet.apply("sql", "again", source=old)  # which asks for what the source has now
    await fleet.until(lambda: reason(fleet) == "SourceNotFound")
    assert await answer(fleet) == FIRST


@simulated
async def test_a_canary_and_its_promotion_are_events(fleet):
    await fleet.start()
    old, new = fleet.push("old", FIRST), fleet.push("new", SECOND)
    await serving(fleet, source=old, canary={"source": new})
    await serving(fleet, source=new)
    assert events(fleet) == ["CanaryStarted", "Promoted"]
    assert all(version.served_at for version in status(fleet).history)


@simulated
async def test_a_promotion_into_another_pool_serves_the_files_that_were_tried(fleet):
    fleet.bases["other"] = BASES["second"]
    await fleet.start(["default", "other"])
    old, new = fleet.push("old", FIRST), fleet.push("new", SECOND)
    await serving(fleet, source=old, canary={"source": new})
    fleet.push("new", "good never tried")
    await serving(fleet, source=new, pool="other")
    assert (await answer(fleet), status(fleet).canary) == (SECOND, None)


@simulated
async def test_a_canary_follows_its_base_while_a_change_is_suspended(fleet):
    await fleet.start(["default"])
    canary = {"source": fleet.push("new", SECOND), "percent": 100}
    await serving(fleet, source=(source := fleet.push("old", FIRST)), canary=canary)
    fleet.apply("sql", "again", source=source, canary=canary, suspend=True)
    await fleet.roll("default", "second")
    assert (await answer(fleet), reason(fleet)) == (SECOND, "Suspended")


@simulated
async def test_status_says_when_a_digest_holds_back_a_changed_source(fleet):
    await fleet.start()
    await serving(fleet, source=(source := fleet.push("sql", FIRST) | {"pollInterval": "5s"}))
    await serving(fleet, source=source, digest=status(fleet).digest)
    await asyncio.sleep(20)
    assert notices(fleet) == []
    fleet.push("sql", SECOND)
    await fleet.until(lambda: notices(fleet) == ["HeldBack"], seconds=6)
    assert await answer(fleet) == FIRST
    await serving(fleet, source=fleet.push("other", SECOND), digest=status(fleet).digest)
    assert "another source" in status(fleet).warnings[0]
    await serving(fleet, source=source)
    assert (await answer(fleet), notices(fleet)) == (SECOND, [])


@simulated
async def test_a_digest_outlives_its_object_for_the_grace_period_in_its_own_namespace(fleet):
    await fleet.start()
    source, first = await two_versions(fleet)
    fleet.delete("sql")
    await asyncio.sleep(GRACE_SECONDS - 60)
    fleet.apply("theirs/sql", source=source, digest=first, served_name="theirs")
    await fleet.until(lambda: reason(fleet, "theirs/sql") == "DigestMismatch")
    await serving(fleet, source=source, digest=first)
    assert await answer(fleet) == FIRST
    await asyncio.sleep(GRACE_SECONDS + 61)
    assert store(fleet).digests() == store(fleet).recorded() == {first}


@simulated
async def test_a_digest_that_another_object_has_comes_from_the_objects_own_source(fleet):
    await fleet.start(["default"])
    await serving(fleet, source=fleet.push("sql", FIRST))
    await serving(fleet, "copy", source=fleet.push("copy", FIRST), digest=digest_of(FIRST))
    assert (status(fleet, "copy").source.uri, status(fleet, "copy").warnings) == (
        "hf://sim/copy",
        [],
    )
    await serving(fleet, "lost", source={"uri": "hf://sim/lost"}, digest=digest_of(FIRST))
    assert "another source" in status(fleet, "lost").warnings[0]


@simulated
async def test_another_installation_deletes_nothing_from_a_store(fleet):
    await fleet.start()
    await two_versions(fleet)
    fleet.kill(fleet.operators["operator-0"])
    fleet.delete("sql")
    fleet.installation = "theirs"
    fleet.start_operator("operator-0")
    await asyncio.sleep(3 * GRACE_SECONDS)
    assert store(fleet).digests() == {digest_of(FIRST), digest_of(SECOND)}
    (store(fleet).folder / "owners" / "ours").unlink()
    await fleet.until(lambda: not store(fleet).digests(), seconds=61)


@simulated
async def test_an_adapter_for_another_base_is_refused_unless_a_person_chose_the_pair(fleet):
    await fleet.start(["default", "other"])
    foreign = fleet.push("foreign", "good foreign")
    fleet.apply("sql", source=foreign)
    await fleet.until(lambda: reason(fleet) == "BaseModelMismatch")
    assert "set spec.baseModel to org/base" in status(fleet).condition("Stalled").message
    await serving(fleet, source=foreign, base_model="org/base")
    await serving(fleet, source=foreign, pool="other")
    assert status(fleet).warnings == ["it names org/other as its base."]
    fleet.apply("twin", source=foreign, digest=status(fleet).digest)
    await fleet.until(lambda: reason(fleet, "twin") == "BaseModelMismatch")


@pytest.mark.parametrize("broken", ["stable", "canary"])
@simulated
async def test_a_polled_stall_of_the_first_release_stands_through_the_upgrade(fleet, broken):
    await fleet.start()
    stable, canary = ({"pollInterval": "1m"} | fleet.push(r, FIRST) for r in ("stable", "canary"))
    await serving(fleet, source=stable, canary={"source": canary})
    fleet.push(broken, "broken")
    await fleet.until(lambda: reason(fleet) == "InvalidAdapter", seconds=100)
    fleet.kill(fleet.operators["operator-0"])
    adapter, one_hash = fleet.api.get("sql"), {"input_hash": "0123456789abcdef"}
    new = adapter.status
    conditions = [new.condition(kind) for kind in ("Ready", "Available", "Stalled")]
    parts = {"conditions": conditions, "canary": new.canary.model_copy(update=one_hash)}
    old = new.model_copy(update=one_hash | parts)
    fleet.api.put("adapters", adapter.uid, replace(adapter, status=old))
    fleet.start_operator("operator-0")
    for _ in range(100):
        await asyncio.sleep(1)
        assert status(fleet).condition("Stalled") == old.condition("Stalled")
    assert status(fleet).conditions == new.conditions


@pytest.mark.parametrize("slow_source", [False, True])
@simulated
async def test_a_status_of_the_first_release_keeps_its_versions_and_stays_ready(fleet, slow_source):
    await fleet.start()
    stable, canary = fleet.push("stable", FIRST, "s3"), fleet.push("canary", SECOND)
    await serving(fleet, source=stable, canary={"source": canary})
    fleet.kill(fleet.operators["operator-0"])
    lose_the_records(fleet)
    fleet.push("stable", "good 5", "s3"), fleet.push("canary", "good 7")
    adapter, one_hash = fleet.api.get("sql"), {"input_hash": "0123456789abcdef"}
    old = adapter.status.model_copy(
        update=one_hash | {"canary": adapter.status.canary.model_copy(update=one_hash)}
    )
    fleet.api.put("adapters", adapter.uid, replace(adapter, status=old))
    if slow_source:
        fleet.network.rules["GET (s3|hf)://"] = Fate(there=20)
    fleet.start_operator("operator-0")
    for _ in range(600):
        await asyncio.sleep(0.1)
        assert status(fleet).condition("Ready") == old.condition("Ready")
    assert (status(fleet).digest, status(fleet).canary.digest) == (old.digest, old.canary.digest)
    assert (notices(fleet), events(fleet)) == (["NotChecked"], ["CanaryStarted"])


@simulated
async def test_a_pod_that_restarts_with_another_base_does_not_describe_its_earlier_one(fleet):
    await fleet.start(["default"])
    await asyncio.sleep(5)
    ((name, pod),) = fleet.pods.items()
    fleet.network.rules["operator-0 GET .*/inventory"] = Fate(there=8)  # so it is seen late
    await asyncio.sleep(3)
    fleet.kill(pod)
    fleet.bases["default"] = BASES["retokenised"]
    fleet.start_pod("default", name)
    fleet.apply("sql", source=fleet.push("sql", FIRST))
    await asyncio.sleep(1)
    fleet.network.rules.clear()
    await fleet.roll("default", "first")
    await fleet.until(lambda: reason(fleet) == "Serving")
    await fleet.settle()
    assert status(fleet).digest == digest_of(FIRST)
