"""The examples of docs/contributing.md: a layer kind, a family and a weight format, added live."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafleet_server.models.cuts import Indivisible
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.table import FAMILIES
from lorafleet_server.models.interface import StateSpec
from lorafleet_server.models.load import check_ranks
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.loading.quantised import FORMATS
from lorafleet_server.models.loading.weights import DenseWeight, WeightFormat
from lorafleet_server.models.spec import ModelError
from support import models
from support.engines import Driver, prompt

EXACT = models.TOLERANCE["float32"]


class RunningMean:
    """A `Mixer` with a recurrent state: each token gets the mean of all tokens so far."""

    def __init__(self, out, hidden_size):
        self.out = out
        self.cache_spec = StateSpec(sequence_bytes=4 * hidden_size)

    def __call__(self, x, batch, cache, outputs_only):
        means, by_span = [], x.split([len(span.tokens) for span in batch.spans])
        for span, rows in zip(batch.spans, by_span, strict=True):
            sums = rows.cumsum(0) + (cache[span.request_id] if span.start else 0)
            cache[span.request_id] = sums[-1].clone()
            means.append(sums / (span.start + 1 + torch.arange(len(rows)))[:, None])
        x = torch.cat(means)
        if outputs_only:
            return self.out(x[batch.output_rows], batch.output_adapters)
        return self.out(x, batch.adapters)


@dataclasses.dataclass(frozen=True)
class RunningMeanPlan:
    """Its `Plan`. It stands in for attention, whose tensors the test's checkpoint has."""

    hidden_size: int

    def cuts(self, share):
        if share.size > 1:
            raise Indivisible("its running mean is not cut.")
        return {}

    def build(self, builder):
        builder.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        return RunningMean(builder.linear("self_attn.o_proj"), self.hidden_size)


def second_is_recurrent(config, depth, usual):
    mixer = RunningMeanPlan(config.hidden_size)
    return dataclasses.replace(usual, mixer=mixer) if depth == 1 else usual


def with_running_mean(oracle):
    layer = next(m for name, m in oracle.named_modules() if name.endswith("layers.1.self_attn"))

    def forward(hidden_states, **_):
        counts = torch.arange(1, hidden_states.shape[1] + 1)[:, None]
        return layer.o_proj(hidden_states.cumsum(1) / counts), None

    layer.forward = forward
    return oracle


def distances(driver, oracles):
    answers = {name: driver.submit(prompt(0, 40), name) for name in oracles}
    driver.finish()
    return [answer.distance(oracles[name]) for name, answer in answers.items()]


def test_a_new_layer_kind_gets_its_cache_and_adapters_features(tmp_path, monkeypatch):
    base = models.make_base(tmp_path / "base")
    family = Family(described_by_class=True, block=second_is_recurrent)
    monkeypatch.setitem(FAMILIES, "llama", family)
    driver = Driver(base, max_num_batched_tokens=13)
    adapter = models.make_adapter(base, tmp_path / "a", use_dora=True)
    oracles = {None: models.oracle(base), driver.add(adapter): models.oracle(base, adapter)}
    assert max(distances(driver, {k: with_running_mean(v) for k, v in oracles.items()})) < EXACT
    with pytest.raises(ModelError, match=r"running mean is not cut\. .* may be 1\."):
        check_ranks(locate(str(base)), 2)


def test_a_new_family_is_a_row(tmp_path, monkeypatch):
    linears = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    ernie = Family(biases=(("use_bias", linears),), interleaved_rotary=True)
    monkeypatch.setitem(FAMILIES, "ernie4_5", ernie)
    base = models.make_base(tmp_path / "base", family="ernie4_5", use_bias=True, head_dim=12)
    driver, adapter = Driver(base), models.make_adapter(base, tmp_path / "a")
    assert driver.engine.model.implementation == "native"
    assert max(distances(driver, {driver.add(adapter): models.oracle(base, adapter)})) < EXACT


def read_int8(tensors, outputs, inputs):
    values = tensors.take("weight", outputs, inputs, dtype=torch.int8)
    return DenseWeight(values * tensors.take("row_scale", outputs, 1))


def test_a_new_weight_format_serves_adapters(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "rows", WeightFormat("rows", "row_scale", lambda _: {}, read_int8))
    base = models.make_base(tmp_path / "base")
    adapter = models.make_adapter(base, tmp_path / "a", use_dora=True)
    saved, rounded, stored = load_file(base / "model.safetensors"), {}, {}
    for key in (key for key in saved if key.endswith("_proj.weight")):
        scale = saved[key].abs().amax(1, keepdim=True) / 127
        stored[key] = (saved[key] / scale).round().to(torch.int8)
        stored[key.replace("weight", "row_scale")], rounded[key] = scale, stored[key] * scale
    save_file(saved | rounded, base / "model.safetensors")
    oracle = models.oracle(base, adapter)
    (base / "model.safetensors").unlink()  # which the oracle may have mapped
    save_file(saved | stored, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "rows"}
    (base / "config.json").write_text(json.dumps(config))
    driver = Driver(base)
    assert max(distances(driver, {driver.add(adapter): oracle})) < EXACT
