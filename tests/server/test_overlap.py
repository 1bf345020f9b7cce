"""A step in flight while the next is planned changes no answer, whatever happens meanwhile."""

import functools
import random

import pytest
import torch

from lorafleet_adapters.refusal import Reason
from lorafleet_kernels import slow_paths
from lorafleet_kernels.download import Fence
from lorafleet_server.engine.execution.model_runner import ModelRunner
from lorafleet_server.engine.request import EngineError
from support import models
from support.caches import WithState, poison_freed_blocks
from support.engines import Driver, model_on, prompt

pytestmark = pytest.mark.slow

EXACT = models.TOLERANCE["float32"]
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 6,
    "long_factor": [3.0] * 6,
    "original_max_position_embeddings": 40,
}


def mask_after(count):
    """Allows a third of the tokens, and another third each time."""
    return sum(1 << token for token in range(count % 3, 256, 3)).to_bytes(36, "little")


def random_request(chance):
    options = {"max_tokens": chance.randint(1, 24), "seed": chance.randrange(99)}
    for some in (
        {"temperature": 1.0},
        {"frequency_penalty": 1.0},
        {"stop_tokens": frozenset(range(0, 256, 9))},
        {"first_mask": mask_after(0)},
        {"prompt_logprobs": 0},
    ):
        options |= some if chance.random() < 0.35 else {}
    return prompt(chance.randrange(2), chance.randint(1, 70)), chance.choice([None, "a"]), options


def send_masks(driver, asked, sent, is_due=lambda: True):
    for answer, (_, _, options) in asked:
        count = len(answer.tokens)
        if "first_mask" in options and count > sent.get(answer.id, 0) and is_due():
            sent[answer.id] = count
            driver.engine.set_mask(answer.id, mask_after(count))


@pytest.fixture(scope="module", params=["windows", "state", "regimes"])
def case(request, tmp_path_factory):
    """A way to make engines, some requests, and each one's answer when it runs alone."""
    folder = tmp_path_factory.mktemp(request.param)
    shape = (
        {"rope_parameters": LONG_ROPE} if request.param == "regimes" else {"family": "ministral"}
    )
    base = models.make_base(folder / "base", **shape)
    adapter, model = models.make_adapter(base, folder / "a"), model_on("native-float32", base)
    new = functools.partial(Driver, base, WithState(model) if request.param == "state" else model)
    quiet, chance, alone = new(), random.Random(0), []
    quiet.add(adapter)
    for given, name, options in (requests := [random_request(chance) for _ in range(40)]):
        alone.append(quiet.submit(given, name, **options))
        while quiet.engine.scheduler.sequences:
            quiet.step()
            if "first_mask" in options:
                quiet.engine.set_mask(alone[-1].id, mask_after(len(alone[-1].tokens)))
    return new, adapter, requests, alone


@pytest.mark.parametrize("overlap", [False, True])
def test_answers_survive_pre_emptions_late_masks_pauses_and_aborts(case, overlap):
    new, adapter, requests, alone = case
    driver = new(overlap, kv_cache_memory_bytes=10 * 16 * 384, max_num_batched_tokens=19)
    engine, chance = driver.engine, random.Random(1)
    poison_freed_blocks(engine)
    driver.bring_in(driver.add(adapter))
    left, asked, aborted, paused, sent = requests[::-1], [], set(), [], {}
    while left or engine.scheduler.sequences:
        if left and chance.random() < 0.3:
            given, name, options = request = left.pop()
            asked.append((driver.submit(given, name, **options), request))
        if engine.scheduler.running and (roll := chance.random()) < 0.08:
            victim = chance.choice(engine.scheduler.running).request.id
            if roll < 0.02:
                engine.abort(victim)
                aborted.add(victim)
            else:
                engine.pause([victim])
                paused.append(victim)
        if paused and chance.random() < 0.5:
            engine.resume([paused.pop()])
        send_masks(driver, asked, sent, lambda: chance.random() < 0.5)
        driver.step()
    assert aborted and engine.scheduler.preemptions and driver.holds_nothing()
    for (answer, _), expected in zip(asked, alone, strict=True):
        count = len(answer.tokens) if answer.id in aborted else None
        assert (answer.error, answer.tokens) == (None, expected.tokens[:count])
        assert answer.logprobs == pytest.approx(expected.logprobs[:count], abs=EXACT)
        for ours, theirs in zip(answer.outputs, expected.outputs, strict=False):
            assert ours.finish_reason == theirs.finish_reason
            scores = [[t.logprob for t in one.prompt_logprobs[1:]] for one in (ours, theirs)]
            assert scores[0] == pytest.approx(scores[1], abs=EXACT)


@pytest.fixture
def driver(base):
    driver = Driver(base, WithState(model_on("native-float32", base)), overlap=True)
    yield driver
    assert driver.holds_nothing()


def test_a_step_is_planned_and_started_before_the_last_one_is_recorded(driver, oracles):
    answer, progress = driver.submit(prompt(0, 9), max_tokens=3), []
    for _ in range(4):
        driver.step()
        computed = driver.engine.model_runner.cache[-1].get(answer.id, [])
        progress.append((len(computed), len(answer.tokens)))
    assert progress == [(9, 0), (10, 1), (11, 2), (0, 3)]
    assert answer.distance(oracles[None]) < EXACT


def test_the_host_waits_once_a_step_for_tokens_that_the_next_has_taken_already(driver, monkeypatch):
    runner, events = driver.engine.model_runner, []

    def run(spans, sampled, run=runner.run):
        events.append([token < 0 for span in spans for token in span.tokens[:1]])
        return run(spans, sampled)

    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(Fence, "wait", lambda _: events.append("wait"))
    for options in ({"prompt_logprobs": 1}, {"repetition_penalty": 2, "temperature": 1}):
        driver.submit(prompt(0, 5), max_tokens=3, **options)
    driver.finish()
    assert events == [[False, False], [True, True], "wait", [True, True], "wait", "wait"]


def test_the_host_is_never_more_than_one_chunk_of_a_prompt_ahead(base, monkeypatch):
    model, waits = model_on("native-float32", base), []
    driver = Driver(base, model, overlap=True, max_num_batched_tokens=19)
    monkeypatch.setattr(Fence, "wait", lambda _: waits.append(True))
    answer = driver.submit(prompt(0, 70))
    for _ in range(4):
        driver.step()
    assert (len(waits), answer.tokens) == (3, [])


def test_steps_take_turns_if_tokens_reach_the_next_one_wrongly(base, oracles, monkeypatch):
    def run(runner, spans, sampled, run=ModelRunner.run):
        return run(runner, spans, None if sampled is None else sampled.flip(0))

    monkeypatch.setattr(slow_paths, "_given_up", set())
    monkeypatch.setattr(ModelRunner, "run", run)
    driver = Driver(base, model_on("native-float32", base), overlap=True)
    answers = [driver.submit(prompt(seed, 5)) for seed in range(2)]
    driver.finish()
    assert driver.engine.stats().slow_paths == ("overlapped steps",)
    assert max(answer.distance(oracles[None]) for answer in answers) < EXACT


def test_a_cpu_runs_no_step_ahead_by_default(base):
    driver = Driver(base, model_on("native-float32", base))
    answer = driver.submit([1])
    driver.step()
    assert len(answer.tokens) == 1


def test_a_mask_that_comes_within_a_step_costs_its_request_no_step(driver):
    answer = driver.submit([1], first_mask=mask_after(0))
    driver.step()
    for count in range(1, 7):
        driver.step()
        driver.engine.set_mask(answer.id, mask_after(count))
    assert [token % 3 for token in answer.tokens] == [0, 1, 2, 0, 1, 2]


def test_an_adapter_may_be_unloaded_and_replaced_under_a_step(driver, adapters, oracles):
    driver.bring_in(driver.add(adapters["plain"]))
    lost, beside = driver.submit([1], "plain"), driver.submit([1])
    driver.step()
    driver.step()
    driver.engine.remove_adapter(driver.digests["plain"])
    driver.bring_in(driver.add(adapters["rslora"]))
    later = driver.ask([1], "rslora")
    assert (len(lost.tokens), lost.error.reason) == (1, Reason.LOAD_FAILED)
    assert max(beside.distance(oracles[None]), later.distance(oracles["rslora"])) < EXACT


@pytest.mark.parametrize("stage", ["forward", "sampler"])
def test_a_step_that_runs_out_of_memory_leaves_no_block_to_reuse_unwritten(
    base, oracles, monkeypatch, stage
):
    def exhausted(*_):
        raise torch.OutOfMemoryError("out of memory")

    driver = Driver(base, model_on("native-float32", base), overlap=True)
    poison_freed_blocks(driver.engine)
    earlier = driver.submit([1])
    driver.step()
    with monkeypatch.context() as patch:
        if stage == "forward":
            patch.setattr(driver.engine.model, "forward", exhausted)
        else:
            patch.setattr("lorafleet_server.engine.sampling.step_sampler.start_sampling", exhausted)
        failed = driver.ask(prompt(0, 40))
    assert isinstance(earlier.error, EngineError) and isinstance(failed.error, EngineError)
    assert driver.ask(prompt(0, 40)).distance(oracles[None]) < EXACT and driver.holds_nothing()
