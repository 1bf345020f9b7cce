import signal

import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.workers.pool import WorkerLost, WorkerPool

DYING = """
import os, pathlib
from lorafleet_adapters.workers.pool import serve_jobs

def do(path, signals):
    lives = pathlib.Path(path)
    lives.write_text(before := lives.read_text() + "x")
    if len(before) <= len(signals):
        os.kill(os.getpid(), signals[len(before) - 1])
        while True:
            pass
    return "done"

serve_jobs(do, 1 << 30)
"""


@pytest.fixture
def ask(tmp_path, monkeypatch):
    (tmp_path / "dying.py").write_text(DYING)
    (tmp_path / "lives").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return lambda *signals: WorkerPool("dying").run(30, str(tmp_path / "lives"), signals)


def test_a_worker_that_is_killed_from_outside_is_replaced(ask):
    assert ask(signal.SIGKILL) == "done"


def test_workers_that_keep_being_killed_are_no_verdict_on_the_job(ask):
    with pytest.raises(Refusal) as refused:
        ask(signal.SIGKILL, signal.SIGKILL)
    assert refused.value.retry


def test_a_job_that_crashes_its_worker_is_not_tried_again(ask):
    with pytest.raises(WorkerLost):
        ask(signal.SIGABRT)
