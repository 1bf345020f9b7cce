"""The cache as each layer's spec asks for it: paged, in a sliding window, or as state."""

import pytest
import torch

from lorafleet_kernels.tables import NO_WINDOW
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.models.interface import PagedSpec, SharedSpec
from lorafleet_server.models.spec import ModelError
from support import models
from support.caches import WithState, poison_freed_blocks
from support.engines import BACKENDS, Driver, driver_on, model_on, prompt

EXACT = models.TOLERANCE["float32"]
LAYER_BLOCK = 16 * 192  # bytes: a block of one layer of the small bases, in float32
FULL, WINDOW = PagedSpec(1, 256), PagedSpec(1, 256, 512)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Three layers with a window of 20, and one without."""
    kinds = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
    shape = {"sliding_window": 20, "layer_types": kinds, "num_hidden_layers": 4}
    return models.make_base(tmp_path_factory.mktemp("hybrid"), family="ministral", **shape)


def windowed(base, blocks, backend="reference-float32", **settings):
    settings = {"max_num_batched_tokens": 24} | settings
    driver = driver_on(backend, base, kv_cache_memory_bytes=blocks * LAYER_BLOCK, **settings)
    poison_freed_blocks(driver.engine)
    return driver


@pytest.mark.parametrize(
    ("specs", "context", "windows", "tensors"),
    [
        ([FULL] * 30, 8192, [NO_WINDOW], 30),
        ([WINDOW] * 32, 8192, [512], 32),
        ([WINDOW, FULL] * 13, 8192, [NO_WINDOW, 512], 13),
        ([WINDOW] * 22 + [FULL] * 4, 32768, [NO_WINDOW, *[512] * 6], 4),
        ([WINDOW] * 52 + [FULL] * 10, 131072, [NO_WINDOW, *[512] * 5], 11),
        (
            ([PagedSpec(16, 256, 512)] * 5 + [PagedSpec(4, 512)]) * 10,
            32768,
            [NO_WINDOW, *[512] * 10],
            80,
        ),
        (
            ([WINDOW] * 4 + [PagedSpec(1, 512)]) * 3 + [SharedSpec(14)] * 20,
            32768,
            [NO_WINDOW, 512, 512],
            6,
        ),
        ([WINDOW, FULL] * 13, 600, [NO_WINDOW], 26),
        ([FULL] * 27 + [WINDOW], 32768, [NO_WINDOW], 28),
    ],
    ids=[
        "llama",
        "mistral",
        "gemma-2",
        "gemma-3",
        "gemma-3-27b",
        "gemma-4-31b",
        "gemma-4-edge",
        "short-context",
        "one-window",
    ],
)
def test_layers_are_split_into_groups_only_where_that_saves_memory(
    specs, context, windows, tensors
):
    layout = CacheLayout.best(specs, torch.bfloat16, 512, context)
    assert (layout.windows, layout.block_bytes) == (windows, tensors * 16 * 2 * 256 * 2)


@pytest.mark.parametrize("room", [1, 1024, 1600, 3072, 5000, 8000])
def test_every_layer_has_room_of_its_shape_that_no_other_of_its_group_uses(room):
    specs = [PagedSpec(2, 8, 16), PagedSpec(1, 32), PagedSpec(2, 8, 64), PagedSpec(2, 8)] * 3
    layout = CacheLayout([*specs, SharedSpec(2)], torch.float32, 16, room)
    blocks = len(layout.windows)
    *cache, shared = layout.allocate(blocks, torch.device("cpu"))
    assert shared is cache[2] and layout.group_of[-1] == layout.group_of[2]
    owners = list(enumerate(zip(specs, layout.group_of, cache, strict=False), 1))
    for number, (spec, group, one) in owners:
        assert one.values.shape == (blocks, spec.kv_heads, 16, spec.head_dim)
        assert layout.windows[group] >= spec.window
        one.keys[group], one.values[group] = number, -number
    for number, (_, group, one) in owners:
        assert (one.keys[group] == number).all() and (one.values[group] == -number).all()
    storages = [part.untyped_storage() for one in cache for part in (one.keys, one.values)]
    assert sum({s.data_ptr(): s.nbytes() for s in storages}.values()) == blocks * layout.block_bytes


@pytest.mark.parametrize("backend", [b for b in BACKENDS if str(b).endswith("-float32")])
def test_windows_fit_a_longer_context_and_no_kernel_reads_what_they_free(hybrid, backend):
    driver = windowed(hybrid, 32, backend)  # which is 128 tokens of all four layers
    assert driver.engine.limits.max_model_len == 320
    answer = driver.ask(prompt(0, 270), max_tokens=30)
    assert answer.distance(models.oracle(hybrid)) < EXACT
    assert driver.holds_nothing() and not driver.engine.scheduler.preemptions


def test_a_model_with_only_windows_needs_no_more_cache_for_any_context(tmp_path):
    base = models.make_base(tmp_path, family="mistral")
    driver = windowed(base, 2 * 5)
    assert driver.engine.limits.max_model_len == 4096
    assert driver.ask(prompt(0, 300), max_tokens=20).distance(models.oracle(base)) < EXACT


def test_windows_fit_more_requests(hybrid):
    driver = windowed(hybrid, 4 * 22)  # each request would take 40 blocks if none were freed
    answers = [driver.submit(prompt(n, 130), max_tokens=24) for n in range(4)]
    most = 0
    while driver.engine.scheduler.sequences:
        driver.step()
        most = max(most, driver.engine.stats().running)
    assert (most, driver.engine.scheduler.preemptions) == (4, 0)
    assert max(answer.distance(models.oracle(hybrid)) for answer in answers) < EXACT


@pytest.mark.parametrize(("blocks", "of_the_start"), [(200, 64), (26, 0)])
def test_a_prefix_is_reused_if_the_blocks_in_each_window_are_still_there(
    hybrid, blocks, of_the_start
):
    driver, text = windowed(hybrid, blocks), prompt(0, 170)
    answers = [driver.ask(given, max_tokens=2) for given in (text, text, text[:70])]
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0, 160, of_the_start]
    assert max(answer.distance(models.oracle(hybrid)) for answer in answers) < EXACT


def test_a_context_that_was_asked_for_and_does_not_fit_is_refused_with_what_does(hybrid):
    with pytest.raises(ModelError, match="room for 320 tokens, not for 321"):
        windowed(hybrid, 32, max_model_len=321)


def with_state(base, cache_bytes, *state, kind=WithState, **settings):
    model = kind(model_on("reference-float32", base), *state)
    return Driver(base, model, kv_cache_memory_bytes=cache_bytes, **settings)


@pytest.mark.parametrize(
    ("state", "settings", "slots", "blocks"),
    [
        ((10_000, 0), {}, 5, 8),
        ((10_000, 384), {}, 5, 4),
        ((10_000, 0), {"max_num_seqs": 2}, 3, 11),
        ((10_000, 0), {"max_model_len": 200}, 2, 13),
        ((10_000, 0), {"max_model_len": 16}, 6, 6),
        ((80_000, 0), {}, 1, 3),
        ((0, 384), {}, 0, 8),
    ],
)
def test_state_and_blocks_together_stay_within_the_budget(base, state, settings, slots, blocks):
    budget = with_state(base, 100_000, *state, **settings).engine.budget
    assert (budget.state_slots, budget.kv_blocks) == (slots, blocks)
    assert slots * state[0] + blocks * (2 * LAYER_BLOCK + 16 * state[1]) <= 100_000


def test_a_state_that_is_larger_than_the_cache_is_refused_with_the_setting(base):
    with pytest.raises(ModelError, match=r"state takes 200,000 bytes.*--kv-cache-memory-bytes"):
        with_state(base, 100_000, 200_000)


def test_state_is_never_shared_by_prefix_and_goes_with_its_request(base, oracles):
    driver = with_state(base, 100_000)
    answers = [driver.ask(prompt(0, 40)) for _ in range(2)]
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0, 0]
    assert answers[1].distance(oracles[None]) < EXACT and driver.holds_nothing()


class OnlyState(WithState):
    """No paged layer. Its next token is the sum of those before."""

    def cache_specs(self):
        return super().cache_specs()[-1:]

    def forward(self, batch, cache):
        sums = [sum(history) % 256 for history in self.histories(batch, cache[0])]
        return torch.eye(models.VOCAB)[sums]

    def head(self, hidden, batch):
        return hidden


def test_a_model_with_only_state_runs_as_many_as_fit_and_keeps_a_place_for_a_probe(base):
    driver = with_state(base, 4000, 1000, kind=OnlyState)
    answers = [driver.submit([n, 1], max_tokens=3) for n in range(5)]
    driver.step()
    probe = driver.submit([7], is_probe=True)
    driver.step()
    stats = driver.engine.stats()
    assert (stats.kv_blocks, stats.kv_blocks_used, stats.waiting, probe.tokens) == (4, 4, 2, [7])
    driver.finish()
    assert [a.tokens for a in answers] == [[n, 2 * n, 4 * n] for n in range(1, 6)]
    assert driver.engine.limits.max_model_len == 4096 and driver.holds_nothing()


def test_a_model_with_no_cache_at_all_still_reports_how_full_it_is(base):
    driver = with_state(base, 4000, 0, kind=OnlyState, max_num_seqs=4)
    driver.submit([1])
    driver.step()
    assert (driver.engine.stats().kv_blocks, driver.engine.stats().kv_blocks_used) == (5, 1)
