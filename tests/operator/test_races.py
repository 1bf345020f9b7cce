"""Orders of events that are too narrow for real processes, each played in the simulation.

Its judge fails a test at any breach of an invariant, so some have no assertion of their own.
"""

import asyncio

import pytest

from support.simulation.clock import now
from support.simulation.judge import digest_of
from support.simulation.network import Fate
from support.simulation.script import reason, serving, simulated

OLD, NEW = "good old", "good new"


def routed_to(fleet, weights):
    return fleet.until(lambda: fleet.api.get("sql").status.digest == digest_of(weights))


def acting(fleet):
    return [o for o in fleet.operators.values() if o.alive and o.acting]


@simulated
async def test_an_operator_that_is_cut_off_stops_well_before_its_standby_begins(fleet):
    await fleet.start(operators=2)
    await asyncio.sleep(40)
    (first,) = acting(fleet)
    first.view.cut_off_until = now() + 60
    await fleet.until(lambda: not acting(fleet), seconds=10)
    stopped = now()
    await fleet.until(lambda: acting(fleet), seconds=6)
    assert now() - stopped > 4 and acting(fleet) != [first]


@simulated
async def test_a_lone_operator_goes_on_after_an_outage_and_at_once_after_a_restart(fleet):
    await fleet.start()
    await serving(fleet, source=fleet.push("old", OLD))
    (operator,) = acting(fleet)
    operator.view.cut_off_until = now() + 90
    fleet.apply("sql", source=fleet.push("new", NEW))
    await fleet.until(lambda: reason(fleet) == "Serving", seconds=93)
    fleet.kill(operator)
    fleet.start_operator(operator.name)
    await fleet.until(lambda: acting(fleet), seconds=1)


@simulated
async def test_a_standby_whose_watch_has_hung_undoes_nothing_when_it_takes_over(fleet):
    await fleet.start()
    await asyncio.sleep(1)
    fleet.start_operator("standby", keep_store=False)
    fleet.operators["standby"].store.folder = fleet.operators["operator-0"].store.folder
    await asyncio.sleep(1)
    fleet.network.rules["standby WATCH"] = Fate(there=60)
    await serving(fleet, source=fleet.push("old", OLD))
    await fleet.operators["operator-0"].stop()
    await fleet.until(lambda: acting(fleet), seconds=1)
    await fleet.settle()


@pytest.mark.parametrize("as_canary", [False, True])
@simulated
async def test_a_polled_object_stays_stalled_through_a_restart_until_its_source_is_mended(
    fleet, as_canary
):
    await fleet.start()
    moving, steady = ({"pollInterval": "1m"} | fleet.push(r, OLD) for r in ("moving", "steady"))
    spec = {"source": steady, "canary": {"source": moving}} if as_canary else {"source": moving}
    await serving(fleet, **spec)
    fleet.push("moving", "broken")
    await fleet.until(lambda: reason(fleet) == "InvalidAdapter", seconds=100)
    stalled = fleet.api.get("sql")
    for mended in (False, True):
        fleet.kill(fleet.operators["operator-0"])
        if mended:
            fleet.repos[moving["uri"]].pop()
        fleet.start_operator("operator-0")
        await asyncio.sleep(100)
        assert reason(fleet) == "Serving" if mended else fleet.api.get("sql") == stalled


@simulated
async def test_a_quick_undo_is_not_ready_while_a_router_has_yet_to_read_either_change(fleet):
    await fleet.start()
    await serving(fleet, source=(old := fleet.push("old", OLD)))
    fleet.network.rules["router-0 WATCH"] = Fate(there=5)
    fleet.apply("sql", source=fleet.push("new", NEW))
    await routed_to(fleet, NEW)
    await asyncio.sleep(2)
    await serving(fleet, source=old)
    for _ in range(20):
        assert await fleet.ask(fleet.routers["router-0"], "sql") == OLD
    await fleet.settle()


@pytest.mark.parametrize(
    "rules",
    [
        {"DELETE": Fate(there=5)},
        {"DELETE": Fate(loses="reply"), "GET .*inventory": Fate(back=5)},
    ],
    ids=["late", "unanswered"],
)
@simulated
async def test_a_rollback_does_not_count_on_copies_that_are_being_unpinned(fleet, rules):
    await fleet.start()
    await serving(fleet, source=fleet.push("old", OLD))
    fleet.network.rules = rules
    await serving(fleet, source=(new := fleet.push("new", NEW)))
    await asyncio.sleep(0.1)
    await serving(fleet, source=new, digest=digest_of(OLD))
    await asyncio.sleep(6)
    await fleet.settle()


@pytest.mark.parametrize("loses", [None, "reply"])
@simulated
async def test_a_version_is_kept_from_its_write_though_the_operator_has_yet_to_see_that(
    fleet, loses
):
    await fleet.start()
    await serving(fleet, source=fleet.push("moving", OLD) | {"pollInterval": "1s"})
    fleet.network.rules = {"WATCH": Fate(there=20), "PUT status": Fate(loses=loses)}
    fleet.push("moving", NEW)
    await routed_to(fleet, NEW)
    fleet.push("moving", "broken")
    await asyncio.sleep(10)
    assert len(fleet.holders("default", digest_of(NEW))) == 2
    await fleet.settle()


@simulated
async def test_a_name_is_taken_from_its_write_though_an_older_object_asks_for_it_meanwhile(fleet):
    await fleet.start()
    await serving(fleet, "older", source=(old := fleet.push("old", OLD)))
    fleet.network.rules["PUT status/sql"] = Fate(there=5)
    fleet.apply("sql", source=fleet.push("new", NEW))
    await asyncio.sleep(2)
    fleet.apply("older", source=old, served_name="sql")
    await fleet.settle()
    assert (reason(fleet), reason(fleet, "older")) == ("Serving", "NameConflict")


@simulated
async def test_a_write_that_never_landed_does_not_hold_its_version_for_ever(fleet):
    await fleet.start()
    await serving(fleet, source=fleet.push("moving", OLD) | {"pollInterval": "1s"})
    fleet.network.rules["PUT status"] = Fate(loses="request")
    fleet.push("moving", NEW)
    await asyncio.sleep(5)
    assert fleet.holders("default", digest_of(NEW))
    fleet.repos["hf://sim/moving"].pop()
    await asyncio.sleep(5)
    await fleet.settle()
