"""A model and its adapters on several ranks, against PEFT. The ranks are threads here."""

import contextlib
import random
import threading

import pytest
import torch

from lorafleet_adapters.refusal import Refusal
from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.parallel.group import Rank, visible_devices
from lorafleet_server.engine.parallel.watchdog import STEP
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.load import load_decoder
from lorafleet_server.models.spec import ModelError
from support import models
from support.caches import WithState
from support.engines import Driver, prompt
from support.models import FEATURES, TOLERANCE, VOCAB
from support.processes import eventually
from support.quantisers import SHAPES, by_hand
from support.ranks import Ranks, stop_followers

pytestmark = pytest.mark.slow

EXACT = TOLERANCE["float32"]
BIASED = {"attention_bias": True, "mlp_bias": True}
SUMMED = ["o_proj", "down_proj"]
ON_CUT_LAYERS = {
    "dora-and-biases": {"use_dora": True, "bias": "all"},
    "lora-bias-everywhere": {"lora_bias": True},
    "saved-summed": {"modules_to_save": SUMMED, "target_modules": ["v_proj"]},
}
AWQ = {"quant_method": "awq", "group_size": 32}


@pytest.fixture(autouse=True)
def followers():
    yield
    stop_followers()


def oracles_of(base, adapter):
    return {folder: models.oracle(base, folder) for folder in (None, adapter)}


def worst_distance(driver, oracles):
    """Of requests for all the adapters at once. Each prompt ends on its model's last token."""
    asked = []
    for folder, oracle in oracles.items():
        given = [*prompt(0, 18), 5, oracle.config.vocab_size - 1]
        asked.append((driver.submit(given, folder and driver.add(folder), max_tokens=3), oracle))
    driver.finish()
    return max(answer.distance(oracle) for answer, oracle in asked)


def test_every_feature_answers_as_peft_on_two_ranks_and_on_more_ranks_than_kv_heads(tmp_path):
    base = models.make_base(tmp_path / "base", vocab_size=VOCAB + 13, **BIASED)
    oracles = {None: models.oracle(base)}
    for name, lora in (FEATURES | ON_CUT_LAYERS).items():
        adapter = models.make_adapter(base, tmp_path / name, **lora)
        oracles[adapter] = models.oracle(base, adapter, lora.get("vocab_size"))
    for ranks in (2, 6):
        assert worst_distance(Ranks(base, ranks), oracles) < EXACT


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gemma3_text", "phi3", "glm4"])
def test_families_with_fused_layers_or_more_norms_answer_as_peft(family, tmp_path):
    base = models.make_base(tmp_path / "base", family=family)
    saved = ["q_norm", "post_attention_layernorm", "embed_tokens"]
    adapter = models.make_adapter(base, tmp_path / "a", use_dora=True, modules_to_save=saved)
    assert worst_distance(Ranks(base, 2), oracles_of(base, adapter)) < EXACT


def test_a_saved_weight_that_differs_from_the_base_on_one_rank_only_is_served(base, tmp_path):
    held = models.load_file(base / "model.safetensors")

    def change_the_last_rank(tensors):
        for key in [key for key in tensors if "lora" not in key]:
            tensors[key] = held[key.removeprefix("base_model.model.")].clone()
            tensors[key][-3:, -20:] += 0.5
        return tensors

    saved = {"modules_to_save": ["k_proj", *SUMMED], "target_modules": ["q_proj"]}
    whole = models.make_adapter(base, tmp_path / "whole", **saved)
    adapter = models.edited(whole, tmp_path / "part", tensors=change_the_last_rank)
    driver = Ranks(base, 2)
    assert worst_distance(driver, oracles_of(base, adapter)) < EXACT
    leaders = driver.engine.adapters.find(driver.digests["part"])[1]
    assert leaders.replaces_rows and not leaders.overrides  # so that no rank takes a graph


@pytest.mark.parametrize("settings", [AWQ, {"quant_method": "gptq", "group_size": -1}])
def test_a_4_bit_base_is_cut_within_its_groups(settings, tmp_path):
    fused = models.make_base(tmp_path / "phi3", family="phi3", **SHAPES)
    packed, dense = by_hand(fused, tmp_path, settings)
    adapter = models.make_adapter(dense, tmp_path / "a", use_dora=True)
    assert worst_distance(Ranks(packed, 2), oracles_of(dense, adapter)) < EXACT


@pytest.mark.parametrize(
    ("shapes", "settings", "words"),
    [
        ({}, {"quant_method": "gptq", "group_size": 32, "desc_act": True}, "activation order"),
        ({"num_attention_heads": 4, "head_dim": 12}, AWQ | {"group_size": 16}, "at input 24"),
    ],
)
def test_a_4_bit_base_that_cannot_be_cut_is_refused(shapes, settings, words, tmp_path):
    packed, _ = by_hand(models.make_base(tmp_path / "b", **SHAPES | shapes), tmp_path, settings)
    with pytest.raises(ModelError, match=words):
        Ranks(packed, 2)


@pytest.mark.parametrize("ranks", [3, 4])
def test_ranks_that_cannot_share_the_heads_are_told_which_can(base, ranks):
    with pytest.raises(ModelError, match="may be 1, 2, 6"):
        Ranks(base, ranks)


def test_a_rank_holds_its_part_and_an_adapter_adds_no_all_reduce(base, adapters):
    one, two = Driver(base), Ranks(base, 2)
    two.sums.count = 0
    for driver in (one, two):
        driver.ask([1], driver.add(adapters["rank65"]), max_tokens=1)
    assert two.sums.count == 2 * len(one.engine.model.blocks)
    assert two.engine.model.nbytes < one.engine.model.nbytes
    assert two.engine.stats().adapter_bytes_used < one.engine.stats().adapter_bytes_used
    assert two.engine.stats().kv_blocks >= 2 * one.engine.stats().kv_blocks


def test_ranks_stay_in_step_through_evictions_pre_emptions_aborts_and_the_least_budget(
    base, adapters, oracles
):
    tight = {"kv_cache_memory_bytes": 8 * 16 * 192, "adapter_memory_bytes": 120_000}
    driver = Ranks(base, 2, tight, max_num_seqs=4, max_num_batched_tokens=19)
    names = [None, *(driver.add(adapters[n]) for n in adapters if n != "rank65")]
    chance, asked = random.Random(0), []
    for number in range(24):
        name = chance.choice(names)
        scored = {"prompt_logprobs": 0} if number % 5 == 0 else {}
        answer = driver.submit(prompt(number % 3, 20 + number), name, max_tokens=18, **scored)
        for _ in range(chance.randrange(4)):
            driver.step()
        if number % 4 == 3:
            driver.engine.abort(answer.id)
        else:
            asked.append((answer, name))
    driver.finish()
    assert max(answer.distance(oracles[name]) for answer, name in asked) < EXACT
    stats, theirs = driver.engine.stats(), driver.followers[0]._adapters.residents
    assert (stats.kv_blocks, stats.adapter_bytes) == (8, 120_000)
    assert stats.evictions and stats.preemptions and driver.holds_nothing()
    eventually(lambda: theirs.keys() == driver.engine.adapters.residents.keys(), seconds=10)


def test_every_rank_follows_the_windows_and_drops_state_with_a_step_in_flight(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "support.ranks.load_decoder", lambda *given: WithState(load_decoder(*given))
    )
    base = models.make_base(tmp_path, family="ministral")
    driver = Ranks(base, 2, overlap=True, max_num_batched_tokens=19)
    answers = [driver.submit(prompt(n, 40)) for n in range(2)]
    while not answers[0].tokens:
        driver.step()
    driver.engine.pause([answers[0].id])
    driver.engine.resume([answers[0].id])
    driver.finish()
    last = driver.ask([1])
    assert max(answer.distance(models.oracle(base)) for answer in answers) < EXACT
    assert [*driver.followers[0]._model_runner.cache[-1]] == [last.id]


def test_the_leader_goes_on_while_the_gpu_runs_and_a_step_stays_guarded_until_it_ends(
    base, monkeypatch
):
    driver, ended, guarded = Ranks(base, 2), threading.Event(), []

    @contextlib.contextmanager
    def guard(task):
        guarded.append(task)
        yield
        guarded.pop()

    monkeypatch.setattr(Rank, "fence", lambda self: lambda: ended.wait(20))
    monkeypatch.setattr(driver.engine.model_runner, "_guard", guard)
    assert driver.ask([1], max_tokens=1).tokens
    eventually(lambda: guarded == [STEP])
    ended.set()
    eventually(lambda: not guarded)


def test_an_adapter_comes_back_to_a_slot_that_another_has_used(base, adapters, oracles):
    driver = Ranks(base, 2)
    first, second = driver.add(adapters["plain"]), driver.add(adapters["rslora"])
    for seed, name in enumerate([first, second, first]):
        assert driver.ask(prompt(seed, 9), name).distance(oracles[name]) < EXACT


def test_a_load_that_is_slow_on_one_rank_holds_up_only_its_own_requests(base, adapters, oracles):
    driver, go = Ranks(base, 2), threading.Event()
    theirs = driver.followers[0]._adapters
    fill = theirs.fill
    theirs.fill = lambda *arguments: go.wait(20) and fill(*arguments)
    late = driver.submit(prompt(0, 9), driver.add(adapters["plain"]))
    while not driver.engine.adapters.residents:
        driver.engine.step()
    free = driver.submit(prompt(1, 9), max_tokens=30)
    for _ in range(30):
        driver.step()
    assert free.distance(oracles[None]) < EXACT and not late.outputs
    go.set()
    driver.finish()
    assert late.distance(oracles["plain"]) < EXACT


@pytest.mark.parametrize("row", [0, -1], ids=["leader", "follower"])
def test_an_adapter_that_one_rank_refuses_fails_alone(base, adapters, oracles, row, tmp_path):
    def overflow(tensors):
        tensors[next(key for key in tensors if "q_proj.lora_B" in key)][row] = 1e6
        return tensors

    driver = Ranks(base, 2, dtype="float16")
    large = models.edited(adapters["plain"], tmp_path / "large", tensors=overflow)
    error = driver.ask([1], driver.add(large)).error
    assert isinstance(error, Refusal) and "too large for float16" in error.message
    answer = driver.ask(prompt(0, 9), driver.add(adapters["plain"]))
    assert answer.distance(oracles["plain"]) < TOLERANCE["float16"]


def test_a_rank_may_warm_up_alone_while_it_starts(base, oracles, monkeypatch):
    def warm_up_and_plan(decoder, settings, plan=budget.plan):
        if threading.current_thread() is not threading.main_thread():  # a follower
            x = torch.zeros(3, decoder.spec.linears["lm_head"][1])
            decoder.blocks[0].mlp(x, AdapterBatch())
        return plan(decoder, settings)

    monkeypatch.setattr(budget, "plan", warm_up_and_plan)
    assert Ranks(base, 2).ask(prompt(0, 9)).distance(oracles[None]) < EXACT


def test_a_rank_that_cannot_join_does_not_leave_the_leader_waiting(base, monkeypatch):
    def join(rank):
        if rank.number:
            raise RuntimeError("no shared memory")
        eventually(lambda: rank.sums.barrier.broken, seconds=10)

    monkeypatch.setattr("support.ranks._Thread.join", join)
    with pytest.raises(RuntimeError, match="no shared memory"):
        Ranks(base, 2)


def test_only_the_leader_needs_a_mask_or_a_random_stream(base, oracles):
    driver, given = Ranks(base, 2), prompt(5, 15)
    guided = driver.submit(given, first_mask=(1 << 9).to_bytes(36, "little"), max_tokens=2)
    free = driver.submit(given, temperature=5.0, max_tokens=8)
    for _ in range(4):
        driver.step()
    driver.engine.set_mask(guided.id, (1 << 200).to_bytes(36, "little"))
    driver.finish()
    assert guided.tokens == [9, 200]
    for answer in (guided, free):
        logits = oracles[None](torch.tensor([given + answer.tokens[:-1]])).logits[0, 14:]
        expected = logits.log_softmax(-1)[range(len(logits)), answer.tokens]
        assert answer.logprobs == pytest.approx(expected.tolist(), abs=EXACT)


def test_each_rank_sees_its_own_gpu_first_and_the_others_after():
    assert visible_devices(None, 4, 1) == "1,2,3,0"
    assert visible_devices("GPU-b,GPU-a,-1,5", 2, 1) == "GPU-a,GPU-b"
