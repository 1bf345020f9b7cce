"""The arena, and what happens to adapters that cannot be bound."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorafleet_adapters import artifact
from lorafleet_adapters.refusal import Reason
from lorafleet_server.engine.request import EngineError
from lorafleet_server.lora import binding
from lorafleet_server.lora.arena import PAGE, Arena
from support import models
from support.engines import Driver
from support.processes import eventually

pytestmark = pytest.mark.slow

EXACT = models.TOLERANCE["float32"]
TEXT = [5, 6, 7]


@pytest.fixture
def triplets(base, tmp_path):
    return [models.make_adapter(base, tmp_path / name) for name in "abc"]


def with_room_for(count, base, adapter):
    probe = Driver(base)
    probe.ask(TEXT, probe.add(adapter))
    return Driver(base, adapter_memory_bytes=probe.engine.adapters.used_bytes * count)


@given(
    st.lists(st.one_of(st.lists(st.integers(1, 500), min_size=1, max_size=4), st.integers(0, 9)))
)
def test_arena_runs_never_overlap_and_all_space_comes_back(actions):
    arena, live = Arena(4096), []
    for action in actions:
        if isinstance(action, list) and (offsets := arena.allocate(action)):
            live.append((offsets, action))
        elif isinstance(action, int) and live:
            arena.release(*live.pop(action % len(live)))
        cells = [at + i for item in live for at, n in zip(*item, strict=True) for i in range(n)]
        assert len(cells) == len(set(cells)) and all(0 <= cell < 4096 for cell in cells)
    for item in live:
        arena.release(*item)
    assert arena.allocate([4096]) == [0]


def test_an_adapter_fits_scattered_gaps():
    arena = Arena(256)
    offsets = arena.allocate([64] * 4)
    arena.release(offsets[::2], [64, 64])
    assert arena.allocate([64, 64]) == [0, 128]


def test_a_small_adapter_costs_its_own_size_beside_a_large_one(base, adapters):
    driver = Driver(base)
    driver.ask(TEXT, driver.add(adapters["rank65"]))
    large = driver.engine.adapters.used_bytes
    driver.ask(TEXT, driver.add(adapters["plain"]))
    matrices = models.load_file(adapters["plain"] / models.WEIGHTS).values()
    spare = driver.engine.adapters.used_bytes - large - sum(matrix.nbytes for matrix in matrices)
    assert 0 <= spare < len(matrices) * PAGE * 4  # less than a page for each matrix
    driver.engine.remove_adapter(driver.digests["plain"])
    assert driver.engine.adapters.used_bytes == large


def test_the_least_recently_used_goes_first_and_comes_back_right(base, triplets):
    driver = with_room_for(2, base, triplets[0])
    for folder in triplets:
        driver.add(folder)
    for name in "abac":
        driver.ask(TEXT, name)
    assert set(driver.engine.adapters.residents) == {driver.digests[name] for name in "ac"}
    assert driver.ask(TEXT, "b").distance(models.oracle(base, triplets[1])) < EXACT


def test_an_adapter_in_use_stays_and_cannot_starve_one_that_waits(base, triplets):
    driver = with_room_for(1, base, triplets[0])
    for name in map(driver.add, triplets[:2]):
        eventually(lambda name=name: driver.engine.adapters.is_measured(driver.digests[name]))
    first = driver.submit(TEXT, "a", max_tokens=10)
    waiting, later = driver.submit(TEXT, "b"), driver.submit(TEXT, "a")
    plain = driver.submit(TEXT)
    while not waiting.tokens:
        driver.step()
    assert (len(first.tokens), len(plain.tokens), len(later.tokens)) == (10, 6, 0)
    driver.finish()
    for answer, folder in ((first, 0), (waiting, 1), (later, 0)):
        assert answer.distance(models.oracle(base, triplets[folder])) < EXACT


def test_a_probe_that_finds_no_room_holds_up_no_request(base, triplets):
    driver = with_room_for(1, base, triplets[0])
    driver.ask(TEXT, driver.add(triplets[0]))
    long = driver.submit(TEXT, "a", max_tokens=50)
    driver.step()
    probe = driver.submit(TEXT, driver.add(triplets[1]), is_probe=True)
    eventually(lambda: driver.engine.adapters.is_measured(driver.digests["b"]))
    short = driver.submit(TEXT, "a")
    for _ in range(6):
        driver.step()
    assert (len(short.tokens), len(probe.tokens)) == (6, 0)
    driver.finish()
    assert (len(long.tokens), len(probe.tokens)) == (50, 6)


def test_a_probe_does_not_wait_for_a_full_batch(base, triplets):
    driver = Driver(base, max_num_seqs=1)
    for folder in triplets[:2]:
        driver.ask(TEXT, driver.add(folder))
    driver.submit(TEXT, "a", max_tokens=50)
    driver.step()
    probe = driver.submit(TEXT, "b", is_probe=True)
    driver.step()
    assert len(probe.tokens) == 1


def test_a_slow_load_does_not_stall_running_requests(base, adapters, oracles, monkeypatch):
    gate, fill = threading.Event(), binding.fill
    monkeypatch.setattr(binding, "fill", lambda *arguments: gate.wait(20) and fill(*arguments))
    driver = Driver(base)
    cold, plain = driver.submit(TEXT, driver.add(adapters["plain"])), driver.submit(TEXT)
    for _ in range(6):
        driver.step()
    assert (len(cold.tokens), len(plain.tokens)) == (0, 6)
    gate.set()
    driver.finish()
    assert cold.distance(oracles["plain"]) < EXACT


def test_an_adapter_larger_than_the_arena_is_refused_with_the_setting(base, adapters):
    driver = Driver(base, adapter_memory_bytes=10_000)
    error = driver.ask(TEXT, driver.add(adapters["plain"])).error
    assert error.reason == Reason.TOO_LARGE and "--adapter-memory-bytes" in error.message


def test_an_adapter_that_overflows_fails_only_its_own_requests(base, adapters, oracles, tmp_path):
    def huge(tensors):
        return {key: value * 1e30 for key, value in tensors.items()}

    driver = Driver(base)
    names = driver.add(models.edited(adapters["plain"], tmp_path / "huge", tensors=huge))
    bad, good = driver.submit(TEXT, names), driver.submit(TEXT, driver.add(adapters["plain"]))
    driver.finish()
    assert isinstance(bad.error, EngineError) and not bad.tokens
    assert good.distance(oracles["plain"]) < EXACT and driver.holds_nothing()

    half = Driver(base, dtype="float16")
    assert "too large for float16" in half.ask(TEXT, half.add(tmp_path / "huge")).error.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_saved_copy_of_the_bases_own_weights_costs_no_memory(base, adapters, tmp_path, dtype):
    def used(name, change):
        driver = Driver(base)
        driver.ask(
            TEXT, driver.add(models.edited(adapters["head"], tmp_path / name, tensors=change))
        )
        return driver.engine.adapters.used_bytes

    def lora(tensors):
        return {key: value for key, value in tensors.items() if "lora_" in key}

    copies = {k: v.to(dtype) for k, v in models.load_file(base / "model.safetensors").items()}
    assert used("all", lambda tensors: lora(tensors) | copies) == used("none", lora) > 0


def test_a_saved_head_costs_only_the_rows_that_differ(base, adapters, tmp_path):
    def retrained(tensors):
        tensors["base_model.model.lm_head.base_layer.weight"][200] += 1
        return tensors

    driver = Driver(base)
    driver.ask(TEXT, driver.add(adapters["head"]))
    before = driver.engine.adapters.used_bytes
    folder = models.edited(adapters["head"], tmp_path / "a", tensors=retrained)
    assert driver.ask(TEXT, driver.add(folder)).distance(models.oracle(base, folder)) < EXACT
    assert 0 < driver.engine.adapters.used_bytes - 2 * before < models.VOCAB * 72 * 4 / 6


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"low_rank.a": (2, 72), "low_rank.b": (73, 2)}, Reason.BASE_MODEL_MISMATCH),
        ({"low_rank.a": (2, 72)}, Reason.BASE_MODEL_MISMATCH),
        ({"low_rank.a": (2, 72), "low_rank.b": (72, 3)}, Reason.BASE_MODEL_MISMATCH),
        ({"magnitude": (72,)}, Reason.BASE_MODEL_MISMATCH),
        ({"bias": (71,)}, Reason.BASE_MODEL_MISMATCH),
        (
            {"low_rank.a": (2, 72), "low_rank.b": (72, 2), "novel": (72,)},
            Reason.UNSUPPORTED_FEATURE,
        ),
    ],
)
def test_an_artifact_that_cannot_be_applied_whole_is_not_applied(base, tmp_path, parts, reason):
    module, driver = "layers.0.self_attn.q_proj", Driver(base)
    tensors = {module: {part: np.ones(shape, np.float32) for part, shape in parts.items()}}
    artifact.write(artifact.Contents(tensors, {module: 1.0}), tmp_path / "artifact")
    driver.add_artifact("odd", tmp_path / "artifact")
    assert driver.ask(TEXT, "odd").error.reason == reason


def test_a_missing_file_or_an_unload_fails_its_requests_and_not_the_engine(base, triplets, oracles):
    driver = Driver(base)
    lost, unloaded = (driver.submit(TEXT, driver.add(f), max_tokens=99) for f in triplets[:2])
    triplets[0].with_suffix(".artifact").unlink()
    while not unloaded.tokens:
        driver.step()
    driver.engine.remove_adapter(driver.digests["b"])
    assert driver.ask(TEXT).distance(oracles[None]) < EXACT
    assert (lost.error.reason, unloaded.error.reason) == (
        Reason.DIGEST_MISMATCH,
        Reason.LOAD_FAILED,
    )
    assert driver.holds_nothing() and driver.engine.adapters.used_bytes == 0


@pytest.mark.parametrize("added_again", [False, True])
def test_a_file_that_was_verified_once_is_checked_at_later_loads(base, triplets, added_again):
    driver = with_room_for(1, base, triplets[0])
    first, second = map(driver.add, triplets[:2])
    path = triplets[0].with_suffix(".artifact")
    for _ in range(1 + added_again):
        driver.engine.add_adapter(driver.digests[first], path, None, verified=True)
        assert driver.ask(TEXT, first).error is None
    driver.ask(TEXT, second)
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert driver.ask(TEXT, first).error.reason == Reason.DIGEST_MISMATCH


def test_a_step_that_runs_out_of_memory_fails_its_requests_and_not_the_engine(base, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("out of memory")

    driver = Driver(base)
    with monkeypatch.context() as patch:
        patch.setattr(driver.engine.model, "forward", exhausted)
        assert isinstance(driver.ask(TEXT).error, EngineError)
    assert len(driver.ask(TEXT).tokens) == 6 and driver.holds_nothing()
