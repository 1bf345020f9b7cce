"""What keeps a large fleet cheap, as counts in the simulation. benchmarks/scale.py has times."""

import asyncio
from unittest import mock

import pytest

from lorafleet_operator import index, reconcile
from support.simulation.script import reason, serving, simulated

pytestmark = pytest.mark.slow


def apply_many(fleet, numbers):
    for number in numbers:
        fleet.apply(f"n{number}", source=fleet.push(f"n{number}", f"good {number}"))


def not_ready(fleet):
    return sum(not adapter.status.holds("Ready") for adapter in fleet.api.adapters.values())


@simulated
async def test_a_change_goes_before_a_crowd_and_looks_at_no_other_object(fleet):
    await fleet.start()
    await serving(fleet, source=fleet.push("old", "good old"))
    apply_many(fleet, range(150))
    await asyncio.sleep(0.3)
    await serving(fleet, source=fleet.push("new", "good new"))
    assert not_ready(fleet) > 75
    await fleet.until(lambda: not not_ready(fleet))
    await asyncio.sleep(15)
    assert sum("status of n" in line for line in fleet.judge.story) == 2 * 150
    with mock.patch.object(reconcile, "next_status", wraps=reconcile.next_status) as judged:
        await serving(fleet, source=fleet.push("newer", "good newer"))
        await asyncio.sleep(15)
    assert {call.args[0].name for call in judged.call_args_list} == {"sql"}


@simulated
async def test_a_restart_fetches_nothing_moves_nothing_and_writes_nothing(fleet):
    await fleet.start()
    apply_many(fleet, range(40))
    await fleet.settle()
    before = fleet.api.version, fleet.judge.last_move, len(fleet.fetches)
    fleet.kill(fleet.operators["operator-0"])
    fleet.start_operator("operator-0")
    await asyncio.sleep(30)
    assert fleet.operators["operator-0"].acting
    assert (fleet.api.version, fleet.judge.last_move, len(fleet.fetches)) == before


@simulated
async def test_a_name_that_many_ask_for_is_awarded_once_at_a_start(fleet):
    await fleet.start(operators=0)
    for number in range(50):
        fleet.apply(f"n{number}", source={"uri": "hf://sim/none"}, served_name="one", pool="none")
    with mock.patch.object(index, "name_owners", wraps=index.name_owners) as awarded:
        fleet.start_operator("operator-0")
        await fleet.until(lambda: awarded.called)
    assert awarded.call_count < 10


@simulated
async def test_an_adapter_that_found_no_room_is_placed_once_another_has_gone(fleet):
    await fleet.start()
    await serving(fleet, "first", source=fleet.push("first", "good first".ljust(50_000)))
    fleet.apply("sql", source=fleet.push("second", "good second".ljust(50_000)))
    await fleet.until(lambda: reason(fleet) == "InsufficientCapacity")
    fleet.delete("first")
    await fleet.until(lambda: reason(fleet) == "Serving")


@simulated
async def test_a_new_pod_gets_its_share_and_a_wiped_store_is_filled_with_no_other_change(fleet):
    await fleet.start()
    apply_many(fleet, range(30))
    await fleet.settle()
    fleet.start_pod("default")
    await fleet.settle()
    assert [len(pod.adapters.pins) for pod in fleet.live_pods()] == [20, 20, 20]
    store = fleet.operators["operator-0"].store
    for digest in store.digests():
        store.path(digest).unlink()
    await asyncio.sleep(65)
    assert (len(store.digests()), len(fleet.fetches)) == (30, 30)


@simulated
async def test_objects_that_share_an_artifact_cost_in_step_with_their_number(fleet):
    async def looks_for(numbers):
        with mock.patch.object(index, "Claim", wraps=index.Claim) as claimed:
            for number in numbers:
                fleet.apply(f"n{number}", source=source)
            await fleet.until(lambda: not not_ready(fleet), seconds=120)
            await asyncio.sleep(10)
        for number in numbers:
            fleet.delete(f"n{number}")
        await asyncio.sleep(10)
        return claimed.call_count

    await fleet.start()
    source = fleet.push("one", "good one")
    few, many = await looks_for(range(100)), await looks_for(range(400))
    assert many < 6 * few
