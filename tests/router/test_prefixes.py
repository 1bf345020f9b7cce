import tracemalloc

from lorafleet_router.policy import PrefixTable
from support.fleets import pod


def test_new_prompts_take_no_memory_and_the_latest_is_still_known():
    prefixes, one = PrefixTable(), pod(0)
    tracemalloc.start()
    try:
        for number in range(20_000):
            prefixes.remember("digest", [number], one)
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown < 500_000
    assert prefixes.hits("digest", [19_999, -5]) == {one: 1}
    assert prefixes.hits("other", [19_999]) == {}
