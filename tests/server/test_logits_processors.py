"""Penalties, biases, masks and a prompt's log-probabilities, against transformers and PEFT."""

from collections import Counter

import pytest
import torch

from support import models
from support.engines import Driver, prompt

PROMPT, LENGTH = prompt(1, 21), 20


@pytest.fixture(scope="module")
def grown(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processors") / "grown"
    return models.make_adapter(base, folder, **models.FEATURES["grown"])


@pytest.fixture
def driver(base, adapters):
    driver = Driver(base, max_num_batched_tokens=24, kv_cache_memory_bytes=12 * 16 * 384)
    driver.add(adapters["plain"])
    yield driver
    assert driver.holds_nothing()


def generated(oracle, **options):
    options = {"max_new_tokens": LENGTH, "do_sample": False, "eos_token_id": 258} | options
    return oracle.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


def openais_penalties(presence, frequency):
    def process(ids, scores):
        for token, count in Counter(ids[0, len(PROMPT) :].tolist()).items():
            scores[0, token] -= presence + frequency * count
        return scores

    return [process]


def mask_of(*tokens):
    return sum(1 << token for token in tokens).to_bytes(36, "little")


def test_each_request_in_a_batch_is_processed_as_transformers_would(driver, oracles):
    plain = generated(oracles["plain"])
    bias, end = {plain[0]: -4.0, 7: 2.5}, plain[2]
    theirs_bias = [[[token], value] for token, value in bias.items()]
    cases = [
        ({}, {}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
        ({"logit_bias": bias}, {"sequence_bias": theirs_bias}),
        (
            {"logit_bias": bias, "repetition_penalty": 1.5},
            {"sequence_bias": theirs_bias, "repetition_penalty": 1.5},
        ),
        ({"presence_penalty": -0.7}, {"logits_processor": openais_penalties(-0.7, 0)}),
        ({"frequency_penalty": -0.7}, {"logits_processor": openais_penalties(0, -0.7)}),
        ({"stop_tokens": {end}, "min_tokens": 2}, {"eos_token_id": end, "min_new_tokens": 2}),
        ({"stop_tokens": {end}, "min_tokens": 3}, {"eos_token_id": end, "min_new_tokens": 3}),
    ]
    answers = [driver.submit(PROMPT, "plain", max_tokens=LENGTH, **ours) for ours, _ in cases]
    driver.finish()
    expected = [generated(oracles["plain"], **theirs) for _, theirs in cases]
    assert [answer.tokens for answer in answers] == expected
    assert len(set(map(tuple, expected))) == len(cases)


def test_a_biased_tokens_logprob_is_still_the_models_own(driver, oracles):
    answer = driver.ask(PROMPT, "plain", max_tokens=1, logit_bias={7: 100})
    expected = oracles["plain"](torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)[7].item()
    assert (answer.tokens, answer.logprobs) == ([7], [pytest.approx(expected, abs=1e-4)])


def assert_scored_as(answer, oracle):
    first, *scored = answer.outputs[0].prompt_logprobs
    expected = oracle(torch.tensor([answer.prompt])).logits[0, :-1].log_softmax(-1).detach()
    assert [token.id for token in [first, *scored]] == answer.prompt and first.logprob is None
    for token, row in zip(scored, expected, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
        assert [p for _, p in token.alternatives] == pytest.approx(
            row.topk(2)[0].tolist(), abs=1e-4
        )
        assert (row > token.logprob + 2e-4).sum() < token.rank <= (row > token.logprob - 2e-4).sum()
    assert not any(output.prompt_logprobs for output in answer.outputs[1:])


def test_a_prompt_is_scored_in_chunks_though_its_prefix_is_cached(driver, oracles, base, grown):
    long, name = prompt(2, 70), driver.add(grown)
    driver.ask(long, "plain")
    assert driver.ask(long, "plain").outputs[0].cached_tokens == 64
    asked = [(long, "plain"), ([*long[:30], 299], name), (long[:1], None), (long[:17], None)]
    answers = [driver.submit(*request, prompt_logprobs=2) for request in asked]
    driver.finish()
    known = oracles | {name: models.oracle(base, grown, 300)}
    for answer, (_, adapter) in zip(answers, asked, strict=True):
        assert_scored_as(answer, known[adapter])
        assert answer.distance(known[adapter]) < 1e-4


def test_a_prompt_that_is_pre_empted_while_it_is_scored_loses_no_score(driver, oracles):
    growing = driver.submit(prompt(3, 14), max_tokens=9)
    driver.step()
    answer = driver.submit(prompt(4, 170), "plain", prompt_logprobs=2, max_tokens=0)
    driver.bring_in("plain")
    driver.finish()
    assert driver.engine.scheduler.preemptions == 1 and growing.distance(oracles[None]) < 1e-4
    assert_scored_as(answer, oracles["plain"])


def test_a_step_scores_a_bounded_number_of_tokens(base):
    driver = Driver(base, max_num_batched_tokens=2048)
    for seed in range(3):
        driver.submit(prompt(seed, 400), prompt_logprobs=0)
    assert sum(len(span.tokens) for span in driver.engine.scheduler.schedule().values()) == 256


def test_a_prefix_is_shared_only_under_the_same_salt(driver):
    salts = ["a", "a", "b", None, None]
    answers = [driver.ask(PROMPT, max_tokens=1, cache_salt=salt) for salt in salts]
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0, 16, 0, 0, 16]


@pytest.mark.parametrize("length", [14, 15, 16])  # around the end of a block
def test_a_late_mask_holds_up_only_its_own_request(driver, oracles, length):
    given = prompt(5, length)
    guided, free = driver.submit(given, first_mask=mask_of(9), max_tokens=3), driver.submit(PROMPT)
    for _ in range(8):
        driver.step()
    assert guided.tokens == [9] and free.distance(oracles[None]) < 1e-4
    assert not driver.engine.scheduler.can_run
    for token in (200, 31):
        driver.engine.set_mask(guided.id, mask_of(token))
        driver.step()
    expected = oracles[None](torch.tensor([[*given, 9, 200]])).logits[0, -3:].log_softmax(-1)
    assert guided.tokens == [9, 200, 31]
    assert guided.logprobs == pytest.approx(expected[range(3), guided.tokens].tolist(), abs=1e-4)


def test_a_mask_fits_logits_that_another_adapter_has_widened(driver, grown):
    driver.bring_in(name := driver.add(grown))
    narrow = driver.submit([1], first_mask=mask_of(9), max_tokens=1)
    wide = driver.submit([1], name, first_mask=(1 << 299).to_bytes(40, "little"), max_tokens=1)
    driver.finish()
    assert (narrow.tokens, wide.tokens) == ([9], [299])
