"""The engine with an 8B's widths on a GPU that only counts: see benchmarks/gpu_null.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="no Triton")]

PROGRAM = Path(__file__).parents[1] / "support" / "dry_runs.py"
CASES = ["plain", "4 bits, two ranks and drafts", "an FP8 hybrid MoE"]


@pytest.fixture(scope="module")
def runs():
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-P", PROGRAM], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def excesses(step):
    counts = {name: len(step[name]) for name in ("syncs", "compiles")}
    counts["launches"] = sum(step["launches"].values())
    limits = {"launches": 10, "syncs": 1, "compiles": 0}
    return [name for name, limit in limits.items() if counts[name] > limit]


@pytest.mark.parametrize("case", CASES)
def test_a_start_and_assorted_requests_break_no_rule_of_a_gpu(runs, case):
    assert runs[case]["faults"] == []


@pytest.mark.parametrize("load", ["greedy", "top-p", "dora", "norms"])
@pytest.mark.parametrize("case", CASES)
def test_decodes_and_a_prompt_take_ten_launches_one_sync_and_no_compile(runs, case, load):
    step = runs[case]["steps"][load]
    assert not excesses(step), step
    assert step["launches"]["replay"] == 1


@pytest.mark.parametrize("load", ["new tokens", "embedding"])
@pytest.mark.parametrize("case", CASES)
def test_an_adapters_own_embedding_or_head_is_all_that_runs_outside_the_graph(runs, case, load):
    step = runs[case]["steps"][load]
    assert excesses(step) in ([], ["launches"]), step
    assert step["launches"]["replay"] == 1


def test_the_gpu_has_the_next_step_while_the_host_waits(runs):
    for load, step in runs["plain"]["steps"].items():
        assert (len(step["syncs"]), step["drains"]) == (1, []), load


def test_the_cache_gets_what_the_adapters_leave(runs):
    memory = runs["plain"]["memory"]
    assert 0.999 < (memory["cache"] + memory["adapters"]) / memory["spare"] <= 1
    assert memory["most for adapters"] > 0.33 * memory["spare"]
    assert 0.85 < memory["share"] <= 0.9


def test_a_step_that_has_lost_its_graph_is_found(runs):
    assert excesses(runs["plain"]["planted"]["no graphs"]["step"]) == ["launches"]


@pytest.mark.parametrize("mistake", ["a read", "a blocking upload"])
def test_a_planted_wait_is_found_by_its_line(runs, mistake):
    [line] = runs["plain"]["planted"][mistake]["step"]["drains"]
    assert line.startswith(PROGRAM.name)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ("a new variant", "a request's compile of gated"),
        ("mixed devices", "mixed devices in add"),
        ("a read in a capture", "a sync in a capture"),
        ("an unjoined stream", "before a second stream has joined"),
        ("freed memory", "uses freed memory"),
    ],
)
def test_a_planted_fault_is_found(runs, mistake, fault):
    [found] = runs["plain"]["planted"][mistake]["faults"]
    assert fault in found
