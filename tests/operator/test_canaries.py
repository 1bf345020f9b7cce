"""A canary's course in the status, pass by pass."""

from dataclasses import replace

from lorafleet_adapters.refusal import invalid
from lorafleet_fleet import pools
from lorafleet_fleet.admin.messages import Names, Split
from lorafleet_operator.resolve.inputs import asked
from lorafleet_operator.resolve.version import Aims, Version, suspension
from lorafleet_operator.status.conditions import next_status
from lorafleet_operator.world import World
from support.fleets import adapter, inventory, pod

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
        status, found = subject.status, Names(boot_id="", version=0, routes={})
        if status.digest:
            found.routes["sql"] = Version.of(status).route
        if subject.trial:
            route, percent = Version.canary_of(status).route, status.canary.percent
            found.canaries["sql"] = Split(
                route=route, percent=percent, trial=subject.trial, errors=count
            )
        return found

    routers = {pod(9 + n, pool=None): names(count) for n, count in enumerate(errors)}
    waiting = {(subject.uid, digest): None for digest in unchecked}
    return World(pools.group({pod(0): inventory(*held)}), routers, {}, (), waiting)


def step(subject, target=STABLE, canary=NEW, **seen):
    return replace(
        subject, status=next_status(subject, Aims(target, canary), world(subject, **seen), "now")
    )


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
    hashes = (asked(wish.source, None, "") for wish in (subject.spec, subject.spec.canary))
    stable, new = (replace(v, input_hash=h) for v, h in zip((STABLE, NEW), hashes, strict=True))
    subject = step(subject, stable, new)
    assert suspension(edited(subject, 10, suspend=True)) is None
    for percent in (50, None):
        held = edited(subject, percent, suspend=True)
        refusal = suspension(held)
        assert summary(step(held, refusal, None)) == ("Suspended", "one", ("two", 10, False))
        assert step(held, refusal, None, errors=(3,)).status.canary.withdrawn
