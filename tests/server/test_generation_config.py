"""A generation config's fields, from the file to the tokens, against transformers' `generate`."""

import asyncio
import copy
import json
import pickle
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from lorafleet_adapters.text.generation_config import FIELDS, not_applied
from lorafleet_adapters.validation.validate import validate
from lorafleet_server.engine.ipc import messages
from lorafleet_server.engine.request import Request
from lorafleet_server.engine.sampling import (
    config_processors,
    device_sampler,
    logits_processors,
    sampler,
    warpers,
)
from lorafleet_server.engine.sampling.logits_processors import ProcessorRow
from lorafleet_server.text.choices import generate
from lorafleet_server.text.preparation import prepare
from lorafleet_server.text.request import Chat, Constraint, GenerationRequest
from lorafleet_server.text.sampling import defaults_of
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from support import models
from support.engines import Driver, prompt

pytestmark = pytest.mark.slow

PROMPT, LENGTH = prompt(1, 9) * 2, 12
HELLO = Chat(messages=[{"role": "user", "content": "Hello"}])


class Pod:
    """The real engine behind the real preparation, in this process."""

    def __init__(self, base, adapter):
        self.driver, self.tokenizer = Driver(base), Tokenizer(base, None)
        self.driver.add(adapter)
        self.limits = self.driver.engine.limits

    def configured(self, config):
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.defaults = config
        tokenizer.stop_tokens = frozenset({config.get("eos_token_id", models.EOS)})
        return tokenizer

    def set_mask(self, request, mask):
        self.driver.engine.set_mask(request, mask)

    async def generate(self, prompt, sampling, adapter):
        answer, read = self.driver.submit(prompt, "plain", **vars(sampling)), 0
        try:
            while True:
                while len(answer.outputs) == read:
                    assert answer.error is None
                    self.driver.step()
                read += 1
                yield answer.outputs[read - 1]
                if answer.outputs[read - 1].finish_reason:
                    return
        finally:
            self.driver.engine.abort(answer.id)

    def ask(self, config, given=PROMPT, **options):
        async def outputs():
            request = GenerationRequest(prompts=[given], **{"max_tokens": LENGTH} | options)
            choices = await prepare(request, self.configured(config), None, self.limits)
            return [output async for output in generate(self, choices)]

        found = asyncio.run(outputs())
        return SimpleNamespace(
            tokens=[output.token.id for output in found if output.token],
            text="".join(output.text for output in found),
            reason=found[-1].finish_reason,
        )


@pytest.fixture(scope="module")
def pod(base, adapters):
    return Pod(base, adapters["plain"])


@pytest.fixture(scope="module")
def theirs(oracles):
    def answer(config, given=PROMPT, **options):
        settings = {"eos_token_id": models.EOS, "max_new_tokens": LENGTH} | config | options
        return (
            oracles["plain"].generate(torch.tensor([given]), **settings)[0, len(given) :].tolist()
        )

    return answer


def cases(plain):
    """Each changes the greedy answer `plain`."""
    repeating = {"sequence_bias": [[[token], 6.0] for token in PROMPT[:3]]}
    return [
        {"suppress_tokens": [plain[0], plain[3], 10**6]},
        {"begin_suppress_tokens": [plain[0]]},
        {"bad_words_ids": [plain[2:5], [7] * 40]},
        {"bad_words_ids": [[PROMPT[-1], plain[0]], [plain[5]]]},
        {"bad_words_ids": [[plain[2]], [5, 6]], "eos_token_id": plain[2]},
        {"sequence_bias": [[[plain[1], 9], 30.0], [[9], 1.0], [[plain[4]], float("-inf")]]},
        repeating,
        repeating | {"repetition_penalty": 1.4},
        *(repeating | {"no_repeat_ngram_size": size} for size in (1, 2, 3)),
        {"sequence_bias": [[[PROMPT[0]], 30.0], [[7], 9.0]], "encoder_no_repeat_ngram_size": 1},
        {"sequence_bias": [[[PROMPT[0]], 30.0], [[7], 9.0]], "encoder_no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 3.0},
        {"forced_eos_token_id": [models.EOS, 7]},
        {"eos_token_id": plain[2], "min_new_tokens": 3},
        {"eos_token_id": plain[2], "min_length": len(PROMPT) + 3},
        {"eos_token_id": plain[2], "min_length": len(PROMPT) + 2},
        {"eos_token_id": plain[2], "min_length": 99, "min_new_tokens": 1},
        {"exponential_decay_length_penalty": [3, 2.5]},
        {"watermarking_config": {"bias": 4.0, "hashing_key": 7}},
    ]


def test_each_field_changes_a_greedy_answer_as_it_does_generates(pod, theirs):
    plain = theirs({})
    for config in cases(plain):
        expected = theirs(as_object(config))
        assert pod.ask(config | {"do_sample": False}).tokens == expected != plain, config
        assert not not_applied(config)


def as_object(config):
    if mark := config.get("watermarking_config"):
        return config | {"watermarking_config": transformers.WatermarkingConfig(**mark)}
    return config


def test_fields_apply_in_generates_order_in_a_mixed_batch(pod, theirs):
    chance, some = random.Random(0), [*cases(theirs({})), {"remove_invalid_values": True}]
    configs = [{k: v for c in chance.sample(some, 4) for k, v in c.items()} for _ in range(16)]
    request, answers = GenerationRequest(prompts=[], temperature=0), []
    for config in [{}, *configs]:
        rule = defaults_of(pod.configured(config), models.VOCAB).sampling_for(request)
        answers.append(pod.driver.submit(PROMPT, "plain", **vars(rule) | {"max_tokens": LENGTH}))
    pod.driver.finish()
    assert [a.tokens for a in answers] == [theirs(as_object(c)) for c in [{}, *configs]]


def test_a_forced_first_token_follows_a_prompt_of_one(pod, theirs):
    second = theirs({"forced_bos_token_id": 9}, [4])[1]
    config = {"forced_bos_token_id": 9, "begin_suppress_tokens": [9, second]}
    for given in ([4], [4, 5]):
        assert pod.ask(config, given, temperature=0).tokens == theirs(config, given)


def on_device(logits, rules, draws, rows):
    logits = logits.cuda() if torch.cuda.is_available() else logits
    return sampler.sample(logits, rules, draws, rows, device_sampler.pick_by_sort)


EVERY_FILTER = {
    **{"temperature": 1.5, "top_h": 0.95, "top_k": 70, "top_p": 0.97, "min_p": 0.02},
    **{"typical_p": 0.8, "epsilon_cutoff": 0.012, "eta_cutoff": 0.5, "no_repeat_ngram_size": 1},
}


@pytest.mark.parametrize("sample", [sampler.sample, on_device])
@pytest.mark.parametrize(
    "config",
    [
        {"top_p": 0.0},
        {"top_h": 0.4, "temperature": 0.6},
        {"typical_p": 0.3},
        {"typical_p": 0.2, "epsilon_cutoff": 0.9},
        {"epsilon_cutoff": 0.008},
        {"eta_cutoff": 0.1, "top_k": 200},
        {"watermarking_config": {"bias": 2.0}, "temperature": 0.5, "top_p": 0.8},
        EVERY_FILTER,
    ],
    ids=lambda config: "+".join(config)[:40],
)
def test_tokens_are_drawn_from_generates_distribution(pod, oracles, sample, config):
    if sample is on_device and "watermarking_config" in config and torch.cuda.is_available():
        pytest.skip("a GPU has other green lists than the oracle's CPU")
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    options |= {"do_sample": True, "max_new_tokens": 1, "top_k": 0} | as_object(config)
    step = oracles["plain"].generate(torch.tensor([PROMPT]), **options)
    expected, count = step.scores[0][0].softmax(-1), 1000
    rule = defaults_of(pod.configured(config), models.VOCAB).sampling_for(
        GenerationRequest(prompts=[])
    )
    rows = [ProcessorRow(row, rule, PROMPT, len(PROMPT)) for row in range(count)]
    draws = [(n + 0.5) / count for n in range(count)]  # even steps, so shares are exact to 1/count
    tokens = sample(step.logits[0].repeat(count, 1), [rule] * count, draws, rows)
    ids = torch.tensor([token.id for token in tokens])
    assert (ids.bincount(minlength=models.VOCAB) / count - expected).abs().max() < 1.1 / count
    assert expected[ids].min() > 0


def test_no_field_makes_the_gpus_sampler_read_the_device(pod, monkeypatch):
    """A tensor on the meta device has no values, so a read would raise."""
    config = EVERY_FILTER | {k: v for case in cases(PROMPT) for k, v in case.items()}
    config |= {"watermarking_config": None, "remove_invalid_values": True}
    rule = defaults_of(pod.configured(config), models.VOCAB).sampling_for(
        GenerationRequest(prompts=[])
    )
    for module in (device_sampler, logits_processors, config_processors, warpers):
        monkeypatch.setattr(module, "upload", lambda v, d, t=None: torch.tensor(v, dtype=t).to(d))
    monkeypatch.setattr(device_sampler, "download", lambda tensor: tensor)
    logits = torch.empty(1, models.VOCAB, device="meta")
    rows = [ProcessorRow(0, rule, PROMPT, 4, b"\xff")]
    sampled = sampler.start_sampling(device_sampler.pick_by_sort, logits, [rule], [0.5], rows)
    assert sampled.picks.ids.is_meta


def test_a_config_that_asks_for_nothing_costs_a_step_nothing(pod):
    saved = transformers.GenerationConfig._get_default_generation_params()
    rule = defaults_of(pod.configured(saved), models.VOCAB).sampling_for(
        GenerationRequest(prompts=[])
    )
    assert not rule.has_processors and not not_applied(saved)
    assert defaults_of(pod.configured(saved), models.VOCAB).max_tokens(len(PROMPT)) is None


def test_a_configs_token_lists_cross_to_the_engine_once_for_all_choices(pod):
    config = pod.configured({"bad_words_ids": [[i // 200, i % 200] for i in range(9999)]})
    sampling = defaults_of(config, models.VOCAB).sampling
    requests = [Request(id=i, prompt=PROMPT, sampling=sampling) for i in range(3)]
    api, engine = messages.SharedProcessors(), messages.SharedProcessors()
    for _ in range(2):  # and again, once the engine has forgotten them
        first, *later = sent = [pickle.dumps(api.pack(request)) for request in requests]
        assert len(first) > 20 * sum(map(len, later))
        (own,) = {engine.unpack(pickle.loads(data)).sampling.processors for data in sent}
        assert (own.bad_words[0] == sampling.processors.bad_words[0]).all()
        *early, last = map(api.release, requests)
        assert early == [None, None]
        engine.forget(last)


def test_a_request_overrides_the_config(pod, theirs):
    plain, greedy = theirs({}), {"do_sample": False, "temperature": 2.0}
    assert pod.ask(greedy).tokens == plain != pod.ask(greedy, temperature=2, seed=0).tokens
    long = greedy | {"eos_token_id": plain[2], "min_new_tokens": 5}
    assert pod.ask(long, min_tokens=0).tokens == plain[:3]


def test_an_adapters_own_config_goes_on_top_of_its_bases(pod, theirs, adapters, tmp_path):
    plain, folder = theirs({}), shutil.copytree(adapters["plain"], tmp_path / "own")
    own = {"do_sample": False, "suppress_tokens": [plain[1]], "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(own))
    text = validate(folder, pod.driver.description)[0].text
    bases = {"do_sample": True, "begin_suppress_tokens": [plain[0]], "suppress_tokens": [7]}
    both = pod.configured(bases).for_adapter(text).defaults
    assert pod.ask(both, max_tokens=None).tokens == theirs(bases | own) != plain[:5]


def test_the_config_ends_an_answer_where_generate_does(pod, theirs, base):
    letters = {"suppress_tokens": [t for t in range(models.VOCAB) if not 97 <= t <= 122]}
    letters |= {"do_sample": False}
    stop = bytes(theirs(letters)[4:6]).decode()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    expected = theirs(letters, stop_strings=stop, tokenizer=tokenizer)
    stopped = pod.ask(letters | {"stop_strings": stop}, stop=["other"])
    assert (stopped.tokens, stopped.text + stop) == (expected, bytes(expected).decode())
    for config in ({"max_length": len(PROMPT) + 5}, {"max_time": 0.0, "max_length": 99}):
        answer = pod.ask(letters | config, max_tokens=None)
        assert answer.tokens == theirs(letters | config, max_new_tokens=None)
        assert answer.reason == "length"
    for most, usual in ((5, 7), (7, 5)):  # a completion has a default length of its own
        config = letters | {"max_new_tokens": most}
        assert len(pod.ask(config, max_tokens=None, default_max_tokens=usual).tokens) == 5
    assert pod.ask(letters | {"forced_eos_token_id": models.EOS}).reason == "length"


@pytest.mark.parametrize("name", sorted(FIELDS))
def test_no_value_makes_a_plain_request_fail(pod, name):
    odd = [0, -1, 0.5, 1e-300, 3, 10**40, float("nan"), True, "", "a", [], [10**6], [[]], {}]
    odd += [[-1, 1e300], [[10**6]], [[[5], float("inf")]], list(range(models.VOCAB))]
    for value in odd:
        answer = pod.ask({name: value}, max_tokens=None, default_max_tokens=2, seed=0)
        assert answer.tokens and max(answer.tokens) < models.VOCAB, value


def test_a_constraint_holds_whatever_the_config_bans(pod):
    config = {"no_repeat_ngram_size": 1, "min_new_tokens": 9, "stop_strings": "aa", "max_time": 0}
    answer = pod.ask(config, constraint=Constraint("regex", "a{4}b?", "regex"), seed=0)
    assert (answer.text[:4], answer.reason) == ("aaaa", "stop")


def test_what_is_not_applied_is_said():
    config = {"num_beams": 4, "temperature": -1, "watermarking_config": {"ngram_len": 5}}
    beams, temperature, watermark = not_applied(config | {"top_p": 0, "guidance_scale": 1.0})
    assert "num_beams of 4 is NOT applied" in beams and "no beam search" in beams
    assert "temperature of -1" in temperature and "lefthash" in watermark


def test_every_field_of_transformers_is_known():
    """A new one fails here, to be applied, reported, or listed as leaving the tokens alone."""
    harmless = (
        *("_", "output_", "return_", "cache_", "assistant_", "num_assistant_", "transformers_"),
        *("use_", "max_cache_", "compile_", "disable_", "continuous_", "prefill_", "low_memory"),
        *("is_assistant", "prompt_lookup_", "max_matching_", "target_look", "speculation_"),
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),  # of beams
        *("pad_", "bos_", "eos_", "decoder_start_", "num_return_", "renormalize_"),
    )
    unknown = vars(transformers.GenerationConfig()).keys() - FIELDS
    assert not [name for name in unknown if not name.startswith(harmless)]


def test_a_seed_of_minus_one_is_no_seed(pod):
    for seed, answers in ((-1, 3), (-2, 1), (0, 1)):
        assert len({tuple(pod.ask({}, seed=seed).tokens) for _ in range(3)}) == answers


def test_a_chat_may_ask_for_no_tokens(pod):
    answer = pod.ask({}, HELLO, max_tokens=0, n=2)
    assert (answer.tokens, answer.text, answer.reason) == ([], "", "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<s>", "ab"), ("b<s>c", "a"), ("<s", "ab"), ("s>cd", "ab"), ("<s>x", "abcd"), ("bc", "a")],
)
def test_a_stop_string_may_hold_a_special_token_which_stays_hidden(pod, stop, text):
    said = [PROMPT[-1], *pod.tokenizer.encode("ab<s>cd</s>", False)]
    script = [[said[: end + 1], 99.0] for end in range(1, len(said))]
    assert pod.ask({"sequence_bias": script}, stop=[stop], temperature=0).text == text
