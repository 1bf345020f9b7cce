import asyncio
import sys
from asyncio.subprocess import PIPE

from lorafleet_adapters.workers import validators

SLEEPER = """
import json, os, sys, time
for line in sys.stdin:
    time.sleep(json.loads(line)["seconds"])
    print(json.dumps({"pid": os.getpid()}), flush=True)
"""


def run(play, monkeypatch, slow_seconds):
    def start():
        return asyncio.create_subprocess_exec(
            sys.executable, "-c", SLEEPER, stdin=PIPE, stdout=PIPE
        )

    async def main():
        try:
            return await asyncio.wait_for(play(pool := validators.Validators()), 60)
        finally:
            await pool.close()

    monkeypatch.setattr(validators, "_start", start)
    monkeypatch.setattr(validators, "_SLOW_SECONDS", slow_seconds)
    monkeypatch.setattr(validators, "_START_SECONDS", 0)
    return asyncio.run(main())


def test_a_burst_of_quick_jobs_shares_two_workers(monkeypatch):
    async def play(pool):
        return await asyncio.gather(*(pool.ask({"seconds": 0}) for _ in range(50)))

    assert len({reply["pid"] for reply in run(play, monkeypatch, slow_seconds=30)}) == 2


def test_slow_jobs_do_not_hold_up_a_quick_one(monkeypatch):
    async def play(pool):
        slow = [asyncio.create_task(pool.ask({"seconds": 600})) for _ in range(3)]
        await asyncio.sleep(0)
        await pool.ask({"seconds": 0})
        stopped = [task.cancel() for task in slow]
        await asyncio.wait(slow)
        return stopped

    assert run(play, monkeypatch, slow_seconds=0.01) == [True] * 3


def test_a_tenants_slow_jobs_leave_a_worker_for_another(monkeypatch):
    async def play(pool):
        with validators.on_behalf_of("slow"):
            slow = [asyncio.create_task(pool.ask({"seconds": 600})) for _ in range(20)]
        await asyncio.sleep(0)
        with validators.on_behalf_of("quick"):
            await pool.ask({"seconds": 0})
        stopped = [task.cancel() for task in slow]
        await asyncio.wait(slow)
        return stopped

    assert run(play, monkeypatch, slow_seconds=0.001) == [True] * 20
