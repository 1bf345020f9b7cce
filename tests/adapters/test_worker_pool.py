import asyncio
import dataclasses
import pickle
import signal

import psutil
import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.workers import validation
from lorafleet_adapters.workers.pool import TimedOut, WorkerLost, WorkerPool, on_behalf_of

DYING = """
import os, pathlib
from lorafleet_adapters.workers.process import serve_jobs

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
SLEEPER = """
import os, time
from lorafleet_adapters.workers.process import serve_jobs

def do(seconds, written=b""):
    os.write(1, written)
    time.sleep(seconds)
    return {"pid": os.getpid()}

serve_jobs(do, None)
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


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Plays a story on a pool with the validation pool's limits."""
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("lorafleet_adapters.workers.pool._START_SECONDS", 0)

    def run(play, slow_seconds=30, **limits):
        monkeypatch.setattr("lorafleet_adapters.workers.pool._SLOW_SECONDS", slow_seconds)
        pool = WorkerPool("sleeper", dataclasses.replace(validation.POOL_LIMITS, **limits))
        try:
            return asyncio.run(asyncio.wait_for(play(pool), 60))
        finally:
            pool.close()

    return run


def test_a_burst_of_quick_jobs_shares_two_workers(run):
    async def play(pool):
        return await asyncio.gather(*(pool.run_async(60, 0) for _ in range(50)))

    assert len({reply["pid"] for reply in run(play, slow_seconds=30)}) == 2


def test_slow_jobs_do_not_hold_up_a_quick_one(run):
    async def play(pool):
        slow = [asyncio.create_task(pool.run_async(600, 600)) for _ in range(3)]
        await asyncio.sleep(0)
        await pool.run_async(60, 0)
        stopped = [task.cancel() for task in slow]
        await asyncio.wait(slow)
        return stopped

    assert run(play, slow_seconds=0.01) == [True] * 3


def test_a_tenants_slow_jobs_leave_a_worker_for_another(run):
    async def play(pool):
        with on_behalf_of("slow"):
            slow = [asyncio.create_task(pool.run_async(600, 600)) for _ in range(20)]
        await asyncio.sleep(0)
        with on_behalf_of("quick"):
            await pool.run_async(60, 0)
        stopped = [task.cancel() for task in slow]
        await asyncio.wait(slow)
        return stopped

    assert run(play, slow_seconds=0.001) == [True] * 20


def test_a_cancelled_jobs_worker_has_gone_when_the_call_ends(run):
    async def play(pool):
        pid = (await pool.run_async(60, 0))["pid"]
        job = asyncio.create_task(pool.run_async(600, 600))
        while not any(running._worker for running in [*pool._slow_at]):
            await asyncio.sleep(0.01)
        job.cancel()
        await asyncio.wait([job])
        return psutil.pid_exists(pid)

    assert run(play) is False


def test_a_job_that_is_cancelled_as_it_waits_costs_no_worker(run):
    async def play(pool):
        worker = psutil.Process((await pool.run_async(60, 0))["pid"])
        worker.suspend()
        first = asyncio.create_task(pool.run_async(60, 0))
        while not pool._slow_at:
            await asyncio.sleep(0.01)
        waiting = asyncio.create_task(pool.run_async(60, 0))
        while not pool._queue.locked():
            await asyncio.sleep(0.01)
        waiting.cancel()
        await asyncio.wait([waiting])
        worker.resume()
        await first
        return (await pool.run_async(60, 0))["pid"] == worker.pid

    assert run(play, eager=1)


def test_a_deadline_holds_for_a_worker_that_does_not_read_its_job(run):
    async def play(pool):
        psutil.Process((await pool.run_async(60, 0))["pid"]).suspend()
        await pool.run_async(0.05, 0, bytes(1 << 20))

    with pytest.raises(TimedOut):
        run(play)


def test_a_job_that_raises_is_lost(run):
    with pytest.raises(WorkerLost, match="status 70"):
        run(lambda pool: pool.run_async(60, "not a number"))


def test_all_idle_workers_but_one_are_stopped(run):
    async def play(pool):
        replies = await asyncio.gather(*(pool.run_async(60, 0.2) for _ in range(2)))
        pids = {reply["pid"] for reply in replies}
        while all(map(psutil.pid_exists, pids)):
            await asyncio.sleep(0.01)
        return len(pids), (await pool.run_async(60, 0))["pid"] in pids

    assert run(play, idle_seconds=0.05) == (2, True)


def test_a_reply_that_is_a_pickle_is_not_run_and_ends_its_worker(run, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    async def play(pool):
        pid = (await pool.run_async(60, 0))["pid"]
        with pytest.raises(ValueError):
            await pool.run_async(60, 0, pickle.dumps(Touching()) + b"\n")
        return psutil.pid_exists(pid), (tmp_path / "touched").exists()

    assert run(play) == (False, False)
