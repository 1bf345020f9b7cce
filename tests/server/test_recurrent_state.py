"""Slots of recurrent state, and the copies from which prefixes are reused."""

import random

import pytest
import torch

from lorafleet_server.engine.request import EngineError
from lorafleet_server.engine.settings import NgramSettings
from lorafleet_server.models.spec import ModelError
from support import models, modern_models, ranks
from support.caches import WithSlots, poison_freed_blocks
from support.engines import Driver, model_on, prompt

EXACT = models.TOLERANCE["float32"]
SLOT, BLOCK = WithSlots.SLOT_BYTES, 16 * 384  # bytes
SYSTEM = prompt(0, 70)


@pytest.fixture(scope="module")
def model(base):
    return model_on("native-float32", base)


@pytest.fixture
def start(base, model):
    def start(slots=40, overlap=False, **settings):
        """An engine with so many slots, and about as many blocks unless they are given."""
        settings = {"kv_cache_memory_bytes": 2 * slots * SLOT} | settings
        driver = Driver(base, WithSlots(model), overlap, **settings)
        driver.engine.model.sequences = driver.engine.scheduler.sequences
        return driver

    return start


def cached(answer):
    assert answer.error is None
    return answer.outputs[0].cached_tokens


@pytest.mark.parametrize(
    ("settings", "slots", "blocks"),
    [
        ({}, 20, 19),
        ({"max_num_seqs": 2}, 9, 30),
        ({"max_num_seqs": 2, "max_model_len": 64}, 20, 19),
        ({"max_model_len": 500}, 7, 32),
    ],
    ids=["half", "few requests", "short context", "long context"],
)
def test_slots_and_blocks_share_the_budget(start, settings, slots, blocks):
    engine = start(20, **settings).engine
    assert (engine.budget.state_slots, engine.budget.kv_blocks) == (slots, blocks)
    [state] = engine.model_runner.cache[-1]
    assert state.nbytes == slots * SLOT <= 40 * SLOT - blocks * BLOCK


@pytest.mark.parametrize("overlap", [False, True])
def test_a_shared_prefix_gets_hits_although_the_first_copy_lay_past_it(start, oracles, overlap):
    driver = start(overlap=overlap)
    answers = [driver.ask(SYSTEM + prompt(n + 1, 40)) for n in range(4)]
    assert [cached(answer) for answer in answers] == [0, 0, 64, 64]
    assert max(answer.distance(oracles[None]) for answer in answers) < EXACT


def test_the_second_question_about_a_long_text_computes_only_its_last_chunks(start):
    driver, text = start(max_num_batched_tokens=64), prompt(0, 300)
    assert [cached(driver.ask(text + prompt(n + 1, 30))) for n in range(3)] == [0, 256, 288]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("reply", [26, 27, 40])
def test_a_turn_that_repeats_the_reply_goes_on_from_within_it(start, oracles, overlap, reply):
    driver = start(overlap=overlap)
    first = driver.ask(SYSTEM, max_tokens=reply + 1)
    second = driver.ask(SYSTEM + first.tokens + prompt(1, 9))
    assert cached(second) == (70 + reply - 1) // 16 * 16
    assert second.distance(oracles[None]) < EXACT


def test_a_turn_without_the_last_ones_thinking_goes_on_from_before_it(start):
    driver, history, found = start(), prompt(0, 62), []
    for turn in range(3):
        found.append(cached(driver.ask([*history, 1, 2, 3, 4], max_tokens=20)))
        history += prompt(turn + 1, 48)
    assert found == [0, 48, 96]


def test_a_prompts_other_choices_go_on_from_one_copy_together(start, oracles):
    driver = start()
    choices = [driver.submit(SYSTEM, temperature=1, seed=0, max_tokens=20)]
    driver.step()
    choices += [driver.submit(SYSTEM, temperature=1, seed=n, max_tokens=20) for n in (1, 2, 0)]
    driver.finish()
    assert [cached(choice) for choice in choices] == [0, 48, 48, 48]
    assert choices[1].tokens != choices[0].tokens == choices[3].tokens


def test_a_hit_never_reads_the_state_of_another_adapter_or_salt(start, adapters):
    driver = start()
    callers = [(None, None), (None, "salt"), (driver.add(adapters["plain"]), None)]
    answers = [driver.ask(SYSTEM, name, cache_salt=salt) for name, salt in callers * 2]
    assert [cached(answer) for answer in answers] == [0, 0, 0, 48, 48, 48]


def test_a_hit_never_reads_the_state_of_another_regime(start, model, monkeypatch):
    monkeypatch.setattr(model, "regime", lambda _, length: str(length > 80))
    driver = start()
    lengths = (70, 90, 90, 70)
    assert [cached(driver.ask(prompt(0, length))) for length in lengths] == [0, 0, 80, 48]


def test_speculation_is_refused_since_a_wrong_draft_would_corrupt_a_copy(start):
    with pytest.raises(ModelError, match=r"--speculative-config.*cannot be wound back"):
        start(speculation=NgramSettings())


def test_a_copy_costs_an_unrelated_prompt_no_step_and_a_reply_only_one_slot(start):
    driver = start()
    driver.ask(prompt(0, 100), max_tokens=70)
    assert [len(rounds) for rounds in driver.engine.model.steps] == [2] + [1] * 69
    assert len(driver.engine.scheduler.cache.slots.pool._users) == 3


def test_the_least_recently_used_copy_goes_first(start):
    driver = start(9, max_num_seqs=1, kv_cache_memory_bytes=60 * BLOCK)
    assert driver.engine.budget.state_slots == 6

    def ask(*seeds):
        return [cached(driver.ask(prompt(seed, 25), max_tokens=1)) for seed in seeds]

    assert ask(0, 1, 2, 3, 4, 0, 5) == [0] * 5 + [16, 0]
    assert ask(0, 2, 1) == [16, 16, 0]


def test_copies_leave_room_for_a_full_batch_which_keeps_its_system_prompts(start):
    driver = start(max_num_seqs=40, max_model_len=1600, kv_cache_memory_bytes=110 * BLOCK)
    assert driver.engine.budget.state_slots == 10
    for n in range(12):
        driver.ask(SYSTEM + prompt(n + 1, 40))
    answers = [driver.submit(SYSTEM + prompt(n + 20, 30), max_tokens=20) for n in range(20)]
    driver.step()
    assert driver.engine.stats().running == 9
    driver.finish()
    assert {cached(answer) for answer in answers} == {64} and driver.holds_nothing()


def test_a_paused_request_goes_on_from_its_last_copy(start, oracles):
    driver = start()
    answer = driver.submit(SYSTEM, max_tokens=40)
    for _ in range(30):
        driver.step()
    driver.engine.pause([answer.id])
    assert driver.holds_nothing()
    driver.engine.resume([answer.id])
    driver.finish()
    [[(_, recomputed, _, _)]] = driver.engine.model.steps[30]
    assert recomputed == 4 and answer.distance(oracles[None]) < EXACT


def test_a_step_that_runs_out_of_memory_leaves_no_copy_unwritten(start, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("out of memory")

    driver = start()
    driver.ask(SYSTEM + prompt(1, 40))
    with monkeypatch.context() as patch:
        patch.setattr(WithSlots, "forward", exhausted)
        assert isinstance(driver.ask(SYSTEM + prompt(2, 40)).error, EngineError)
    assert [cached(driver.ask(SYSTEM + prompt(n, 40))) for n in (3, 4)] == [0, 64]


@pytest.mark.slow
def test_qwen3_5_answers_as_peft_from_copies_on_two_ranks_with_a_step_in_flight(tmp_path):
    base = modern_models.make_base(tmp_path, "qwen3.5")
    folder, tuned = base.lora_on_every_matrix()
    driver = ranks.Ranks(base.folder, 2, overlap=True, max_num_batched_tokens=50)
    oracles, answers = {None: base.model, driver.add(folder): tuned}, []
    for n in range(3):
        answers += [driver.submit(SYSTEM + prompt(n + 1, 25), name) for name in oracles]
        driver.finish()
    assert [cached(answer) for answer in answers[-2:]] == [64, 64]
    for answer, oracle in zip(answers, [*oracles.values()] * 3, strict=True):
        assert answer.distance(oracle) < EXACT


def random_request(chance, earlier):
    """A prompt that often begins as an earlier prompt and its reply did."""
    start = chance.choice(earlier or [None])
    start = (start.prompt + start.tokens)[: chance.randint(0, 80)] if start else []
    options = {"max_tokens": chance.randint(1, 36), "temperature": 1, "seed": chance.randrange(3)}
    for some in (
        {"stop_tokens": frozenset(range(0, 256, 19))},
        {"first_mask": b"\xff" * 36},
        {"prompt_logprobs": 0},
        {"cache_salt": "salt"},
    ):
        options |= some if chance.random() < 0.25 else {}
    given = start + prompt(chance.randrange(9), chance.randint(1, 24))
    return given, chance.choice([None, None, "plain"]), options


@pytest.mark.parametrize("seed", range(4))
def test_no_step_reads_a_wrong_state_whatever_happens(start, model, adapters, monkeypatch, seed):
    monkeypatch.setattr(model, "regime", lambda _, length: str(length > 90))
    chance = random.Random(seed)
    sizes = {"max_num_batched_tokens": chance.choice([7, 19, 64]), "max_model_len": 144}
    room = chance.choice([11, 14, 24, 60]) * BLOCK
    driver = start(overlap=seed % 2 == 1, kv_cache_memory_bytes=room, **sizes)
    engine, answers, paused = driver.engine, [], []
    driver.bring_in(driver.add(adapters["plain"]))
    if room > 11 * BLOCK:  # it takes a block
        poison_freed_blocks(engine)
    while len(answers) < 40 or engine.scheduler.sequences:
        if len(answers) < 40 and chance.random() < 0.2:
            given, name, options = random_request(chance, answers)
            answers.append(driver.submit(given, name, **options))
        if engine.scheduler.running and (roll := chance.random()) < 0.05:
            victim = chance.choice(engine.scheduler.running).request.id
            if roll < 0.01:
                engine.abort(victim)
            else:
                engine.pause([victim])
                paused.append(victim)
        if paused and chance.random() < 0.3:
            engine.resume([paused.pop()])
        for sequence in engine.scheduler.sequences.values():
            if sequence.lacks_mask and chance.random() < 0.4:
                engine.set_mask(sequence.request.id, b"\xff" * 36)
        driver.step()
    assert driver.holds_nothing() and not any(answer.error for answer in answers)
