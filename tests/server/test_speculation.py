"""Speculation changes how many steps an answer takes, and never the answer."""

import itertools
import random
from array import array

import pytest

from lorafleet_server.engine.settings import NgramSettings
from lorafleet_server.engine.speculation.drafter import Drafter
from lorafleet_server.models.spec import ModelError
from support import models
from support.caches import WithState, poison_freed_blocks
from support.engines import Driver, model_on
from support.ranks import Ranks, stop_followers

EXACT = models.TOLERANCE["float32"]
ON = {"speculation": NgramSettings()}
ONE_TOKEN = {"logit_bias": {7: 100}}  # so that every draft of 7s is right
SHAPES = {
    "windows": {"family": "ministral"},
    "regimes": {
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 44,
            "short_factor": [1.0] * 6,
            "long_factor": [2.0] * 6,
        }
    },
}


def drafted(driver):
    """How many draft tokens its steps have verified, and how many of them were right."""
    stats = driver.engine.stats().speculation
    return stats.draft_tokens, sum(stats.accepted)


def masks(tokens, draft=()):
    """A grammar that allows all but every fifth token, and a different fifth at each position."""
    found = []
    for position, token in enumerate((*draft, None), len(tokens)):
        allowed = {one for one in range(256) if (one + position) % 5}
        found.append(sum(1 << one for one in allowed).to_bytes(36, "little"))
        if token not in allowed:
            break
    return found


def repetitive_request(chance):
    """It has few tokens to choose from, so its drafts are often right and often wrong."""
    few = [7, 8, 9][: chance.randint(2, 3)]
    options = {"logit_bias": dict.fromkeys(few, 50), "max_tokens": chance.randint(1, 40)}
    if chance.random() < 0.6:
        options |= {"temperature": 1.5, "seed": chance.randrange(99), "top_p": 0.9}
    options |= chance.choice(
        [
            {},
            {"first_mask": masks([])[0]},
            {"stop_tokens": frozenset([9]), "min_tokens": options["max_tokens"] // 2},
            {"frequency_penalty": 0.1, "logprobs": 2, "prompt_logprobs": 1},
        ]
    )
    given = random.Random(chance.randrange(2)).choices(few, k=chance.randint(1, 50))
    return given, chance.choice([None, "a"]), options


def serve(driver, requests, chance=None):
    """With `chance`, requests are paused and aborted at random, and their masks come late."""
    engine, left, answers, sent, paused = driver.engine, requests[::-1], [], {}, []

    def happens(probability):
        return chance and chance.random() < probability

    while left or engine.scheduler.sequences:
        if left and len(engine.scheduler.sequences) < 3:
            given, name, options = left.pop()
            answers.append(driver.submit(given, name, **options))
        driver.step()
        for answer in answers:
            sequence, count = engine.scheduler.sequences.get(answer.id), len(answer.outputs)
            if not sequence:
                continue
            is_owed = sequence.request.sampling.first_mask and count > sent.get(answer.id, 0)
            if is_owed and not happens(0.4):
                sent[answer.id] = count
                engine.set_mask(answer.id, *masks(answer.tokens, answer.outputs[-1].draft))
            if happens(0.02):
                engine.pause([answer.id])
                paused.append(answer.id)
            elif happens(0.01):
                engine.abort(answer.id)
                answer.error = "aborted"
        if paused and happens(0.5):
            engine.resume([paused.pop()])
    return answers


def assert_same(answers, expected):
    for ours, theirs in zip(answers, expected, strict=True):
        wanted = theirs.outputs[: len(ours.outputs) if ours.error == "aborted" else None]
        for one, other in zip(ours.outputs, wanted, strict=True):
            assert (one.token.id, one.finish_reason) == (other.token.id, other.finish_reason)
            assert scores(one) == pytest.approx(scores(other), abs=EXACT)


def scores(output):
    alternatives = [logprob for _, logprob in output.token.alternatives]
    return [output.token.logprob, *alternatives, *(t.logprob for t in output.prompt_logprobs[1:])]


@pytest.fixture(scope="module", params=SHAPES)
def case(request, tmp_path_factory):
    """A base with an adapter, some requests, and their answers with no speculation."""
    folder, chance = tmp_path_factory.mktemp(request.param), random.Random(0)
    base = models.make_base(folder / "base", **SHAPES[request.param])
    adapter, model = models.make_adapter(base, folder / "a"), model_on("native-float32", base)
    requests, plain = [repetitive_request(chance) for _ in range(24)], Driver(base, model)
    plain.add(adapter)
    return base, model, adapter, requests, serve(plain, requests)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_answers_are_the_same_through_pre_emptions_late_masks_and_aborts(case, overlap):
    base, model, adapter, requests, expected = case
    sizes = {"kv_cache_memory_bytes": 7 * 16 * 384, "max_num_batched_tokens": 19}
    driver = Driver(base, model, overlap, **sizes, **ON)
    poison_freed_blocks(driver.engine)
    driver.bring_in(driver.add(adapter))
    answers = serve(driver, requests, random.Random(1))
    assert_same(answers, expected)
    verified, right = drafted(driver)
    assert 40 < right < verified - 40
    assert any(answer.error for answer in answers) and driver.engine.scheduler.preemptions
    assert driver.holds_nothing()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["transformers", "ranks"])
def test_answers_are_the_same_on_transformers_class_and_on_two_ranks(case, way):
    base, _, adapter, requests, expected = case
    try:
        driver = Ranks(base, 2, **ON) if way == "ranks" else Driver(base, model_impl=way, **ON)
        driver.add(adapter)
        assert_same(serve(driver, requests[:5]), expected[:5])
    finally:
        stop_followers()
    verified, right = drafted(driver)
    assert 0 < right < verified


@pytest.fixture(scope="module")
def model(base):
    return model_on("native-float32", base)


def test_answers_are_pefts_and_so_are_those_that_reuse_their_blocks(base, model, adapters, oracles):
    """Most tokens are in the prompt, so most have a draft after them, which is mostly wrong."""
    driver = Driver(base, model, speculation=NgramSettings(prompt_lookup_min=1))
    for name in ("plain", "head", None):
        given = [*range(256)][: 100 if name else 200]
        first = driver.ask(given, name and driver.add(adapters[name]), max_tokens=50)
        second = driver.ask(given + first.tokens, name)
        assert second.outputs[0].cached_tokens > len(given) + 32
        assert max(first.distance(oracles[name]), second.distance(oracles[name])) < EXACT
    verified, right = drafted(driver)
    assert 0 < right < verified


@pytest.mark.parametrize("overlap", [False, True])
def test_right_drafts_save_steps_up_to_the_contexts_end(base, model, overlap, monkeypatch):
    driver, steps = Driver(base, model, overlap, max_model_len=96, **ON), []
    runner, run = driver.engine.model_runner, driver.engine.model_runner.run
    monkeypatch.setattr(runner, "run", lambda *given: steps.append(given[0]) or run(*given))
    answer = driver.ask([7] * 6, max_tokens=90, **ONE_TOKEN)
    assert answer.tokens == [7] * 90 and answer.outputs[-1].finish_reason == "length"
    assert len(steps) < 12 and max(span.length for [span] in steps) == 95
    assert drafted(driver) == (90 - len(steps), 90 - len(steps))


def test_a_draft_never_passes_a_stop_token(base, model):
    driver = Driver(base, model, **ON)
    options = {"logit_bias": {7: 50, 9: 100}, "stop_tokens": frozenset([9]), "min_tokens": 2}
    answer = driver.ask([7, 7, 9, 9, 9, 9], max_tokens=20, **options)
    assert answer.tokens == [7, 7, 9] and answer.outputs[-1].finish_reason == "stop"


def test_a_full_batch_gets_no_drafts_until_it_has_emptied(base, model):
    driver = Driver(base, model, **ON)
    answer = driver.submit([7] * 4, max_tokens=200, **ONE_TOKEN)
    others = [driver.submit([7] * 4, max_tokens=150, **ONE_TOKEN) for _ in range(15)]
    while len(others[-1].tokens) < 149:
        driver.step()
    assert drafted(driver) == (0, 0)
    driver.finish()
    assert answer.tokens == [7] * 200 and drafted(driver)[1] > 40


def test_a_late_mask_after_a_draft_keeps_no_new_request_waiting(base, model):
    driver = Driver(base, model, True, **ON)
    slow = driver.submit([7] * 6, first_mask=masks([])[0], **ONE_TOKEN)
    while not slow.outputs:
        driver.step()
    assert slow.outputs[0].draft
    other = driver.submit([5, 6])
    driver.step()
    while driver.engine.scheduler.can_run:  # or else the engine's process sleeps
        driver.step()
    assert (len(slow.tokens), len(other.tokens)) == (1, 6)


def test_a_base_with_state_is_refused(base, model):
    with pytest.raises(ModelError, match=r"--speculative-config .* wound back"):
        Driver(base, WithState(model), **ON)


def guesses(given, answer, settings=ON["speculation"]):
    """What a drafter guesses after each token of an answer."""
    tokens, drafter = array("q", given), None
    for token in answer:
        tokens.append(token)
        drafter = drafter or Drafter(tokens, settings)
        yield drafter.guess()


def test_drafts_grow_with_a_quote_and_find_it_again_after_an_edit():
    found = list(guesses(range(100), [*range(30), 999, *range(31, 60)]))
    assert found[:2] == [[], [2, 3, 4]] and found[29] == [*range(30, 45)]
    assert found[30:32] == [[], []] and found[32][:3] == [33, 34, 35]
    assert found[-1] == [*range(60, 75)]


def test_a_request_whose_guesses_miss_backs_off_until_it_quotes():
    pairs = [[number, number + 1] for number in range(0, 200, 10)]  # and never a third token
    found = list(guesses(range(300), [*itertools.chain(*pairs), *range(250, 270)]))
    assert found[1] and not any(found[12:42]) and found[-1] == [*range(270, 285)]


def test_the_longest_n_gram_decides_and_none_below_the_shortest_counts():
    given, answer = [1, 2, 3, 4, 50, 9, 3, 4, 60, 1, 2, 3], [4]
    for least, most, expected in ((2, 4, [50]), (1, 2, [60]), (5, 9, [])):
        settings = NgramSettings(prompt_lookup_min=least, prompt_lookup_max=most)
        assert next(guesses(given, answer, settings))[:1] == expected


def test_a_long_prompt_is_indexed_whole_and_an_index_outgrows_its_first_table():
    given = random.Random(0).sample(range(1 << 20), 100_000)
    for earlier, answer in ((given, given[5:25]), ([1], given[:5000] + given[5:25])):
        assert list(guesses(earlier, answer))[-1] == given[25:40]
