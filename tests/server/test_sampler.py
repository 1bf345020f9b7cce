import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lorafleet_server.engine.request import SamplingParams
from lorafleet_server.engine.sampling import device_sampler, sampler

LOGITS = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) * 2


def on_device(logits, rules, draws):
    logits = logits.cuda() if torch.cuda.is_available() else logits
    return device_sampler.sample_on_device(logits, logits, rules, draws)


@pytest.fixture(params=[sampler.sample, on_device])
def sample(request):
    return request.param


def rule(**settings):
    return SamplingParams(max_tokens=1, **settings)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.5, 5, 1, 0),
        (0.7, 0, 0.6, 0),
        (1.3, 40, 0.8, 0),
        (5, 0, 0.95, 0),
        (4, 400, 1, 0),
        (1, 0, 1e-9, 0),
        (2, 0, 1, 0.2),
        (2, 90, 0.8, 0.3),
    ],
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_gives(
    sample, temperature, top_k, top_p, min_p
):
    scores = TemperatureLogitsWarper(float(temperature))(None, LOGITS)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 700)(None, scores))
    expected, count = MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0], 4000
    draws = [(n + 0.5) / count for n in range(count)]  # even steps, so shares are exact to 1/count
    rules = [rule(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)] * count
    ids = torch.tensor([token.id for token in sample(LOGITS.repeat(count, 1), rules, draws)])
    assert (ids.bincount(minlength=700) / count - expected).abs().max() < 1.1 / count
    assert expected[ids].min() > 0


def test_each_row_follows_its_own_rule_and_a_nan_row_gives_nothing(sample):
    logits = LOGITS.repeat(5, 1)
    logits[3, 9] = torch.nan
    rules = [rule(), rule(temperature=9, top_k=2), rule(temperature=1e-30), rule(temperature=1)]
    tokens = sample(logits, [*rules, rule(temperature=9)], [1 - 1e-12] * 5)
    best, second = LOGITS[0].topk(2).indices.tolist()
    assert [token and token.id for token in tokens] == [best, second, best, None, 699]


def test_logprobs_are_the_models_own_whatever_the_temperature(sample):
    rules = [rule(temperature=3, top_k=9, logprobs=2), rule(), rule(logprobs=0)]
    drawn, silent, bare = sample(LOGITS.repeat(3, 1), rules, [0.9] * 3)
    expected = LOGITS[0].log_softmax(-1)
    assert drawn.logprob == pytest.approx(expected[drawn.id].item())
    assert [token for token, _ in drawn.alternatives] == expected.topk(2).indices.tolist()
    assert (silent.logprob, bare.alternatives) == (None, [])


def test_the_gpus_sampler_reads_the_device_once(monkeypatch):
    """A tensor on the meta device has no values, so any other read would raise."""
    reads = []
    monkeypatch.setattr(
        device_sampler, "upload", lambda v, d, t=None: torch.tensor(v, dtype=t).to(d)
    )
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t) or [[0, 0]] * len(t))
    rules = [rule(), rule(temperature=1, logprobs=2), rule(temperature=1, top_p=0.5, min_p=0.1)]
    sampler.sample(LOGITS.repeat(3, 1).to("meta"), rules, [0.5] * 3)
    assert len(reads) == 1
