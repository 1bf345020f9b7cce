from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_fleet.pools import group
from lorafleet_operator.placement import plan
from lorafleet_operator.placement.plan import Load, Unload, Wanted, rebalance
from support.fleets import inventory, pod

A, B, C = pod(0), pod(1), pod(2)


def place(wanted, pods, in_flight):
    return plan.place(wanted, group(pods)["default"], in_flight)


def test_copies_spread_evenly():
    wanted = [Wanted(f"d{n}", 1, 2) for n in range(3)]
    moves, _ = place(wanted, {p: inventory() for p in (A, B, C)}, ())
    assert sorted(move.pod.name for move in moves) == sorted([A.name, B.name, C.name] * 2)


def test_copies_go_to_different_nodes_and_a_spare_one_leaves_a_shared_node():
    a, b, c = replace(A, node="one"), replace(B, node="one"), replace(C, node="two")
    pods, other = {a: inventory("d"), b: inventory(), c: inventory("x")}, Wanted("x", 1, 1)
    assert place([Wanted("d", 1, 2), other], pods, ())[0] == [Load(c, "d")]
    pods |= {b: inventory("d"), c: inventory("d", "x")}
    assert place([Wanted("d", 1, 2), other], pods, ())[0] == [Unload(b, "d")]


def test_a_move_under_way_is_neither_repeated_nor_made_up_for():
    pods = {A: inventory(), B: inventory("old")}
    assert place([Wanted("d", 1, 1)], pods, {Load(B, "d"), Unload(B, "old")}) == ([], set())


def test_the_last_copy_stays_while_a_spare_one_is_being_unloaded():
    pods = {A: inventory("d"), B: inventory("d")}
    for leaving in pods:
        assert place([Wanted("d", 1, 1)], pods, {Unload(leaving, "d")}) == ([], set())


def test_a_pod_where_the_load_failed_or_that_is_full_is_passed_over():
    pods = {A: inventory(), B: inventory(free=9), C: inventory("other")}
    wanted = [Wanted("d", 10, 2, failed_on=frozenset([A])), Wanted("other", 1, 1)]
    assert place(wanted, pods, ()) == ([Load(C, "d")], {"d"})


def test_a_holder_is_told_of_a_new_name():
    (move,), _ = place([Wanted("d", 1, 1, frozenset(["sql"]))], {A: inventory("d")}, ())
    assert (move, move.names) == (Load(A, "d"), {"sql"})


@settings(max_examples=100)
@given(
    st.lists(st.sets(st.sampled_from("abcde")), min_size=3, max_size=3),
    st.dictionaries(st.sampled_from("abcde"), st.integers(1, 3)),
)
def test_one_round_of_the_fewest_moves_converges(held, replicas):
    held = dict(zip((A, B, C), held, strict=True))
    wanted = [Wanted(digest, 1, replicas.get(digest, 0)) for digest in "abcde"]

    def shortfalls():
        return [
            replicas.get(d, 0) - sum(d in digests for digests in held.values()) for d in "abcde"
        ]

    moves, _ = place(wanted, {p: inventory(*digests) for p, digests in held.items()}, ())
    assert len(moves) == sum(map(abs, shortfalls()))
    for move in moves:
        (held[move.pod].add if isinstance(move, Load) else held[move.pod].remove)(move.digest)
    assert shortfalls() == [0] * 5


@settings(max_examples=100)
@given(
    st.integers(1, 30), st.integers(1, 2), st.lists(st.sampled_from("xyz"), min_size=4, max_size=4)
)
def test_a_new_pod_gets_its_share_and_no_copy_goes_before_another_is_made(count, replicas, nodes):
    *old, new = (replace(pod(number), node=node) for number, node in enumerate(nodes))
    wanted, held = [Wanted(f"d{n}", 1, replicas) for n in range(count)], {p: set() for p in old}

    def settle(least):
        loads = 0
        for _ in range(50):
            pods = {p: inventory(*sorted(d)) for p, d in held.items()}
            moves = place(wanted, pods, ())[0] or rebalance({w.digest: w for w in wanted}, pods)
            if not moves:
                return loads
            for move in sorted(moves, key=lambda move: isinstance(move, Load)):
                loads += isinstance(move, Load)
                held[move.pod] ^= {move.digest}
                assert sum(move.digest in digests for digests in held.values()) >= least
        raise AssertionError("the moves never end")

    def spread():
        return [len({p.node for p in held if item.digest in held[p]}) for item in wanted]

    settle(0)
    before, held[new] = spread(), set()
    loads = settle(replicas)
    assert all(now >= then for now, then in zip(spread(), before, strict=True))
    assert loads == len(held[new])  # nothing moves between the old pods
    if replicas == 1:
        assert max(map(len, held.values())) - min(map(len, held.values())) <= 1
