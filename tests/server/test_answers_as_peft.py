"""The engine's answers, against transformers and PEFT."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from support.engines import BACKENDS, Driver, driver_on, prompt
from support.models import TOLERANCE

EXACT = TOLERANCE["float32"]
LLAMA_3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_forward_pass_holds_eight_adapters_in_prefill_and_decode(
    backend, base, adapters, oracles
):
    driver = driver_on(backend, base)
    for folder in adapters.values():
        driver.bring_in(driver.add(folder))
    steps, forward = [], driver.engine.model.forward
    driver.engine.model.forward = lambda step, *rest: steps.append(step) or forward(step, *rest)

    answers = {
        name: driver.submit(prompt(n, 10 + 3 * n), name, max_tokens=3)
        for n, name in enumerate([None, *adapters])
    }
    driver.finish()

    assert [len(step.token_ids) for step in steps] == [198, 9, 9]
    for lora in (step.adapters.lora for step in steps):
        tables = lora.chunks, getattr(lora, "prompt_chunks", lora.chunks)  # Triton has two
        assert len({slot for table in tables for slot in table[:, 2].tolist()}) == 8
    for name, answer in answers.items():
        assert answer.distance(oracles[name]) < TOLERANCE[backend.split("-")[1]], name
        if name:  # or the adapter is too weak for this test to mean anything
            assert answer.distance(oracles[None]) > 2 * max(TOLERANCE.values()), name


@pytest.mark.parametrize(
    "variation",
    [
        {"tie_word_embeddings": True, "rope_parameters": LLAMA_3_ROTARY},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "num_key_value_heads": 6},
        {"vocab_size": 301, "shard_size": "100KB"},
    ],
    ids=["llama-3.2-tied", "linear-rotary", "biases-and-head-dim", "padded-and-sharded"],
)
def test_llama_variations_start_and_answer_with_an_adapter_on_the_head(variation, tmp_path):
    base = models.make_base(tmp_path / "base", **variation)
    adapter = models.make_adapter(base, tmp_path / "a", target_modules=["lm_head", "k_proj"])
    driver = Driver(base)
    adapted, plain = driver.ask(prompt(0, 200), driver.add(adapter)), driver.ask(prompt(0, 200))
    assert adapted.distance(models.oracle(base, adapter)) < EXACT
    assert plain.distance(models.oracle(base)) < EXACT


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data())
def test_requests_that_join_and_leave_a_cramped_engine_all_match(base, adapters, oracles, data):
    driver = Driver(
        base,
        max_num_seqs=data.draw(st.integers(1, 6)),
        max_num_batched_tokens=data.draw(st.integers(5, 60)),
        kv_cache_memory_bytes=384 * 16 * data.draw(st.integers(5, 12)),  # that many blocks
        adapter_memory_bytes=650_000,  # rank65 nearly fills it
    )
    names, asked, aborted = [None, *map(driver.add, adapters.values())], [], set()
    for _ in range(data.draw(st.integers(4, 12))):
        name = data.draw(st.sampled_from(names))
        text = prompt(data.draw(st.integers(0, 1)), data.draw(st.integers(1, 50)))
        asked.append((name, driver.submit(text, name, max_tokens=data.draw(st.integers(1, 30)))))
        for _ in range(data.draw(st.integers(0, 3))):
            driver.step()
        if data.draw(st.integers(0, 4)) == 4:
            aborted.add(victim := data.draw(st.sampled_from([answer.id for _, answer in asked])))
            driver.engine.abort(victim)
    driver.finish()
    assert driver.holds_nothing()
    for name, answer in asked:
        assert answer.id in aborted or answer.distance(oracles[name]) < EXACT


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode(base, oracles):
    driver = Driver(base, max_num_batched_tokens=32)
    short = driver.submit(prompt(0, 4), max_tokens=20)
    driver.step()
    long = driver.submit(prompt(1, 200))
    for _ in range(6):
        driver.step()
    assert (len(short.tokens), len(long.tokens)) == (7, 0)
    driver.finish()
    assert max(short.distance(oracles[None]), long.distance(oracles[None])) < EXACT


def test_a_full_cache_preempts_and_no_request_fails(base, adapters, oracles):
    driver = Driver(base, kv_cache_memory_bytes=384 * 16 * 6)
    name = driver.add(adapters["plain"])
    answers = [driver.submit(prompt(n, 14), name, max_tokens=60) for n in range(4)]
    driver.finish()
    assert driver.engine.scheduler.preemptions > 0
    assert all(len(a.tokens) == 60 and a.distance(oracles[name]) < EXACT for a in answers)


def test_a_prefix_is_shared_only_under_the_same_digest(base, adapters, oracles):
    driver, text = Driver(base), prompt(0, 48)
    names = [driver.add(adapters["plain"]), driver.add(adapters["rslora"]), None]
    for cached in (0, 32):  # the last block is computed again, for its logits
        for name in names:
            answer = driver.ask(text, name)
            assert answer.outputs[0].cached_tokens == cached
            assert answer.distance(oracles[name]) < EXACT


def test_the_same_batch_repeats_bit_for_bit(base, adapters):
    def run():
        driver = Driver(base, dtype="bfloat16")
        names = [driver.add(folder) for folder in adapters.values()]
        for name in names:
            driver.ask([1], name)
        answers = [driver.submit(prompt(n, 40), name) for n, name in enumerate(names)]
        driver.finish()
        return [answer.logprobs for answer in answers]

    assert run() == run()


def test_a_seeded_request_draws_the_same_tokens_alone_and_in_a_crowd(base):
    driver, rule = Driver(base), {"temperature": 1.0, "top_p": 0.9, "max_tokens": 20}
    alone = driver.ask(prompt(0, 9), seed=7, **rule)
    crowd = [driver.submit(prompt(0, 9), seed=seed, **rule) for seed in (1, 7, 2)]
    driver.finish()
    assert [answer.tokens == alone.tokens for answer in crowd] == [False, True, False]
