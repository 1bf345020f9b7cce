"""A canary's course in the status, pass by pass."""

from dataclasses import replace

import pytest

from lorafleet_adapters.refusal import invalid
from lorafleet_fleet import pools
from lorafleet_fleet.admin.messages import RoutingReport, Split
from lorafleet_operator.input_hash import spec_hash_of
from lorafleet_operator.resolve.admission import check_suspended
from lorafleet_operator.status.conditions import stored_stall
from lorafleet_operator.version import Version
from support.fleets import adapter, inventory, pod
from support.observed import World

STABLE = Version("one", "sql", "default", "base-1", "old", None, 8, 10, adapter().spec.source)
NEW = replace(STABLE, digest="two", input_hash="new")


def edited(subject, percent=None, **spec):
    canary = None if percent is None else {"source": {"uri": "./new"}, "percent": percent}
    return replace(
        subject, spec=adapter(canary=canary, **spec).spec, generation=subject.generation + 1
    )


def world(subject, errors=(0, 0), held=("one", "two"), unchecked=()):
    """Two routers that have read the status."""

    def names(count):
        status, found = subject.status, RoutingReport(boot_id="", version=0, routes={})
        if status.digest:
            found.routes["sql"] = Version.from_status(status).route
        if subject.trial:
            route, percent = Version.from_canary(status).route, status.canary.percent
            found.canaries["sql"] = Split(
                route=route, percent=percent, trial=subject.trial, errors=count
            )
        return found

    routers = {pod(9 + n, pool=None): names(count) for n, count in enumerate(errors)}
    return World(
        pools.group({pod(0): inventory(*held)}), routers, unchecked=dict.fromkeys(unchecked)
    )


def step(subject, target=STABLE, canary=NEW, **seen):
    return replace(subject, status=world(subject, **seen).next_status(subject, target, canary))


def running():
    return step(step(edited(adapter(), 10)))


def summary(subject):
    status = subject.status
    canary = status.canary and (
        status.canary.digest,
        status.canary.percent,
        status.canary.withdrawn,
    )
    return status.condition("Ready").reason, status.digest, canary


def test_a_canary_gets_traffic_only_after_its_replicas_and_checks_and_is_ready_once_routed():
    subject = edited(step(step(adapter())), 10)
    assert summary(step(subject, held=["one"])) == ("Loading", "one", None)
    assert summary(step(subject, unchecked=["two"])) == ("Checking", "one", None)
    assert summary(step(subject, canary=invalid("bad"))) == ("InvalidAdapter", "one", None)
    assert summary(step(subject)) == ("Routing", "one", ("two", 10, False))
    assert summary(step(step(subject))) == ("Serving", "one", ("two", 10, False))


@pytest.mark.parametrize("message", ["bad", "spec.canary: is the name of a file in it"])
@pytest.mark.parametrize("of_canary", [False, True])
def test_a_stored_stall_goes_to_the_source_that_caused_it_whatever_it_says(of_canary, message):
    stalled = step(running(), **{"canary" if of_canary else "target": invalid(message)})
    assert stored_stall(stalled, of_canary).message == message
    assert stored_stall(stalled, not of_canary) is None
    assert stored_stall(step(stalled), of_canary) is None


def test_a_new_percent_or_a_removal_is_ready_only_once_the_routers_have_it():
    for percent, canary in ((50, ("two", 50, False)), (None, None)):
        subject = step(edited(running(), percent))
        assert summary(subject) == ("Routing", "one", canary)
        assert summary(step(subject)) == ("Serving", "one", canary)


def test_errors_add_up_over_the_routers_and_the_withdrawal_outlasts_them():
    assert summary(step(running(), errors=(1, 1)))[0] == "Serving"
    subject = step(running(), errors=(2, 1))
    assert summary(subject) == ("CanaryWithdrawn", "one", ("two", 10, True))
    assert subject.status.holds("Stalled") and subject.status.holds("Available")
    subject = step(edited(subject, 20))
    assert summary(subject) == ("CanaryWithdrawn", "one", ("two", 20, True))
    again = replace(NEW, input_hash="asked again")
    subject = step(step(subject, canary=again), canary=again)
    assert summary(subject) == ("Serving", "one", ("two", 20, False))


def test_its_users_stay_with_a_canary_while_it_is_promoted():
    subject = step(edited(running()), NEW, None, unchecked=["two"])
    assert summary(subject) == ("Checking", "one", ("two", 10, False))
    assert summary(step(subject, NEW, None)) == ("Routing", "two", None)


def test_suspend_holds_back_a_change_to_the_canary_but_not_its_withdrawal():
    subject = edited(adapter(), 10)
    hashes = (spec_hash_of(part.source, None, "") for part in (subject.spec, subject.spec.canary))
    stable, new = (replace(v, input_hash=h) for v, h in zip((STABLE, NEW), hashes, strict=True))
    subject = step(subject, stable, new)
    assert check_suspended(edited(subject, 10, suspend=True)) is None
    for percent in (50, None):
        held = edited(subject, percent, suspend=True)
        refusal = check_suspended(held)
        assert summary(step(held, refusal, None)) == ("Suspended", "one", ("two", 10, False))
        assert step(held, refusal, None, errors=(3,)).status.canary.withdrawn
