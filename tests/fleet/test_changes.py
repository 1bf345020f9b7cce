import asyncio

from lorafleet_fleet.cluster.changes import Changes


def test_a_wait_that_is_cancelled_just_as_a_change_comes_ends_cancelled():
    async def cancelled():
        changes = Changes()
        waiting = asyncio.create_task(changes.wait(0, 60))
        await asyncio.sleep(0.01)
        changes.notify()
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(cancelled())
