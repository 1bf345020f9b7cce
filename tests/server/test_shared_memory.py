"""The KV cache borrows what the adapters leave of the arena, as it does on a GPU."""

import threading
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorafleet_server.engine import core
from lorafleet_server.engine.cache.budget import Budget, cache_layout
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.engine.cache.sharing import BorrowingPool
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora import binding
from lorafleet_server.models.interface import PagedSpec
from support import models
from support.engines import Driver, model_on, prompt
from support.processes import eventually

OWN, LENT = 4, 12  # blocks


def sharing(base, overlap=False):
    """The native CPU kernels cannot read a cache that is laid out by block."""
    model = model_on("reference-float32", base)
    each = cache_layout(model, EngineSettings()).block_bytes
    with mock.patch.object(
        core, "plan", lambda *_: Budget(OWN, 0, LENT * each, 64, 64, OWN * each)
    ):
        driver = Driver(base, model, overlap)
    driver.engine.adapters.buffer.fill_(torch.nan)
    return driver, each


def test_each_block_is_one_run_of_the_buffer_whatever_the_layers_shapes():
    layout = CacheLayout([PagedSpec(2, 8), PagedSpec(1, 4), PagedSpec(2, 8)], torch.float32, 16)
    each = layout.block_bytes // 4
    buffer = torch.zeros(3 * each + 5)
    for cache in layout.lay_out(buffer):
        assert cache.keys[1].is_contiguous() and cache.keys.stride(0) == cache.values.stride(0)
        cache.keys[1] += 1
        cache.values[1] += 1
    assert buffer.tolist() == [0] * each + [1] * each + [0] * (each + 5)


@given(st.lists(st.tuples(st.sampled_from("ttsrl"), st.integers(0, 7)), min_size=30))
def test_a_block_is_never_given_out_while_it_is_in_use_or_the_arenas(actions):
    pool, held, left = BorrowingPool(3, 6), [], 0
    for action, number in actions:
        used = {block for blocks in held for block in blocks}
        assert pool.total == 9 - left and pool.free == pool.total - len(used)
        if action == "t" and pool.can_allocate(number):
            held.append(blocks := pool.allocate(number))
            assert len(set(blocks) - used - set(range(3, 3 + left))) == number
            for block in blocks:
                pool.offer(block, block)
        elif action == "s" and pool.find(number) is not None:
            assert not 3 <= number < 3 + left and pool.can_allocate(0, [number])
            held.append([number, *pool.allocate(0, [number])])
        elif action == "r" and held:
            pool.release(held.pop(number % len(held)))
        elif action == "l" and number <= 6:
            assert pool.in_the_way(number) == used & set(range(3, 3 + number))
            if not pool.in_the_way(number):
                pool.leave(left := number)


def test_the_cache_has_all_but_what_the_adapters_take(base, adapters):
    driver, each = sharing(base)
    assert driver.engine.stats().kv_blocks == OWN + LENT
    running = [driver.submit(prompt(seed, 40), max_tokens=4) for seed in range(2)]
    driver.step()
    driver.ask([5, 6], driver.add(adapters["rank1"]))
    stats = driver.engine.stats()
    assert stats.kv_blocks == OWN + LENT + stats.adapter_bytes_used // -each < OWN + LENT
    assert (stats.adapter_bytes, stats.preemptions) == (LENT * each, 0)
    assert all(len(answer.tokens) == 4 for answer in running)
    driver.engine.remove_adapter(driver.digests["rank1"])
    assert driver.engine.stats().kv_blocks == OWN + LENT


@pytest.mark.parametrize("overlap", [False, True])
def test_an_adapter_takes_its_room_back_from_a_full_cache(base, adapters, oracles, overlap):
    driver, _ = sharing(base, overlap)
    name = driver.add(adapters["plain"])
    eventually(lambda: driver.engine.adapters.is_measured(driver.digests[name]), pause=0.002)
    running = [driver.submit(prompt(seed, 50), max_tokens=12) for seed in range(4)]
    while not all(answer.tokens for answer in running):
        driver.step()
    assert driver.engine.stats().kv_blocks_used == OWN + LENT
    late = driver.submit(prompt(9, 20), name)
    driver.step()
    assert driver.engine.stats().preemptions
    driver.finish()
    assert late.distance(oracles[name]) < models.TOLERANCE["float32"]
    assert max(one.distance(oracles[None]) for one in running) < models.TOLERANCE["float32"]


def test_room_is_not_lent_while_an_unloaded_adapter_is_still_being_written(
    base, adapters, monkeypatch
):
    driver, _ = sharing(base)
    began, go_on, fill = threading.Event(), threading.Event(), binding.fill

    def slow_fill(*arguments):
        began.set()
        go_on.wait()
        return fill(*arguments)

    monkeypatch.setattr(binding, "fill", slow_fill)
    try:
        driver.submit([5], driver.add(adapters["plain"]))
        eventually(lambda: driver.engine.step() or began.is_set(), pause=0.002)
        before = driver.engine.stats().kv_blocks
        driver.engine.remove_adapter(driver.digests["plain"])
        assert driver.engine.stats().kv_blocks == before < OWN + LENT
    finally:
        go_on.set()
    driver.ask([5], driver.add(adapters["rank1"]))
    driver.engine.remove_adapter(driver.digests["rank1"])
    assert driver.engine.stats().kv_blocks == OWN + LENT
