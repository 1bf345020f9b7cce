"""Which pods answer for a pool."""

from dataclasses import replace

import pytest

from lorafleet_adapters.base import BaseDescription
from lorafleet_fleet import pools
from lorafleet_fleet.admin.messages import Base
from lorafleet_fleet.cluster.mirror import parse_pod
from support.fleets import inventory, pod

PARTS = dict.fromkeys(["weights", "tokenizer", "chat template", "generation config"], "one")
CHANGED = PARTS | {"chat template": "two"}


def reporting(identity, **base):
    held = inventory()
    held.base = held.base.model_copy(update={"identity": identity, **base})
    return held


def numbers(pods):
    return [int(member.name.removeprefix("pod-")) for member in pods]


@pytest.mark.parametrize("part", PARTS)
def test_a_pod_that_differs_in_one_part_is_shut_out_for_it(part):
    held = [reporting(PARTS), reporting(PARTS | {part: "two"}), reporting(PARTS)]
    pool = pools.group({pod(n): each for n, each in enumerate(held)})["default"]
    assert (numbers(pool.pods), pool.excluded) == ([0, 2], {pod(1): [part]})


def test_a_pod_that_reports_less_serves_beside_newer_ones_but_does_not_join_two_that_differ():
    held = [reporting({}), reporting(PARTS), reporting(CHANGED), reporting(PARTS | {"new": "x"})]
    pool = pools.group({pod(n): each for n, each in enumerate(held)})["default"]
    assert numbers(pool.pods) == [0, 1, 3]
    assert held[0].base.identity == {}


def test_the_same_files_under_another_path_or_commit_are_one_base():
    moved = reporting(PARTS, name="/models/copy", description_hash="e", commits={"key": "abc"})
    assert not pools.group({pod(0): reporting(PARTS), pod(1): moved})["default"].excluded


def test_a_rollout_hands_over_at_half_way_so_that_no_one_pod_has_all_the_traffic():
    def serving(replaced):
        old = {replace(pod(n), deployment="a", template="old"): PARTS for n in range(replaced, 4)}
        new = {
            replace(pod(5 + n), deployment="a", template="new"): CHANGED for n in range(replaced)
        }
        found = pools.group({member: reporting(parts) for member, parts in (old | new).items()})
        return numbers(found["default"].pods)

    assert list(map(serving, range(5))) == [
        [0, 1, 2, 3],
        [1, 2, 3],
        [5, 6],
        [5, 6, 7],
        [5, 6, 7, 8],
    ]


@pytest.mark.parametrize(("deployment", "template"), [("a", "old"), ("b", "new"), ("", "")])
def test_pods_that_are_no_rollout_do_not_take_a_pool_by_their_number(deployment, template):
    pods = {replace(pod(0), deployment="a", template="old"): reporting(PARTS)}
    for n in (1, 2, 3):
        pods[replace(pod(n), deployment=deployment, template=template)] = reporting(CHANGED)
    assert numbers(pools.group(pods)["default"].pods) == [0]


def test_a_pod_is_known_by_its_deployment_and_its_template():
    labels = {"lorafleet.dev/pool": "default", "pod-template-hash": "5d4f"}
    metadata = {"name": "a", "labels": labels, "creationTimestamp": ""}
    metadata["ownerReferences"] = [{"kind": "ReplicaSet", "name": "ai-default--t4-5d4f"}]
    status = {"podIP": "::1", "conditions": [{"type": "Ready", "status": "True"}]}
    member = parse_pod({"metadata": metadata, "spec": {"containers": []}, "status": status})
    assert (member.deployment, member.template) == ("ai-default--t4", "5d4f")


def test_a_field_that_the_first_release_lacked_changes_nothing_for_its_operator():
    plain = BaseDescription("a", "b", "c", {}, {}, [], True, 1, False, {}, {}, {}, [])
    one, other = (Base.of(base, [], None) for base in (plain, replace(plain, identity=PARTS)))
    assert one.description_hash == other.description_hash == "5dd2ad694a42d582"  # as 0.1.0 has it
    assert one.whole_hash != other.whole_hash
    renamed = Base.of(replace(plain, served_name="z"), [], None)  # which an adapter may name
    assert renamed.description_hash == one.description_hash and renamed.whole_hash != one.whole_hash
