"""Random edits and faults against the real operator and routers, with a fake clock.

SIMULATION_SEEDS=1000-2999 is a long run, and SIMULATION_SEEDS=1234 repeats one.
"""

import os

import pytest

from support.simulation.chaos import Chaos
from support.simulation.fleet import simulate

pytestmark = pytest.mark.slow

FIRST, _, LAST = os.environ.get("SIMULATION_SEEDS", "0-9").partition("-")


def story(seed, folder):
    return simulate(lambda fleet: Chaos(fleet, seed).play(), folder, seed)


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_the_invariants_hold_and_all_converges(seed, tmp_path):
    story(seed, tmp_path)


def test_a_seed_repeats_exactly(tmp_path):
    assert story(0, tmp_path) == story(0, tmp_path)
