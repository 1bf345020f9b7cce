"""Experts and attention's variants in the Triton kernels, replayed as graphs, against PEFT."""

import copy

import pytest
import torch

pytest.importorskip("triton")

from lorafleet_adapters import artifact
from lorafleet_kernels import slow_paths
from lorafleet_kernels.experts.selftest import ExpertsSelfTest
from lorafleet_server.engine.execution import cuda_graphs
from lorafleet_server.engine.execution.cuda_graphs import Adapted, Key, StepGraphs
from lorafleet_server.engine.execution.warmup import WarmUp
from support import graphs, models, modern_models
from support.engines import Driver, model_on, prompt

# The interpreter's numpy warns of places that nothing has written or will read.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SIZES = {"max_num_seqs": 3, "max_model_len": 64, "max_num_batched_tokens": 16}


def with_other_sinks(base):
    """An artifact that replaces the first layer's sinks, and the model that it stands for."""
    oracle, path = copy.deepcopy(base.model), base.folder.with_name("sinks.artifact")
    sinks = oracle.model.layers[0].self_attn.sinks.data
    sinks += torch.linspace(1, 4, len(sinks))
    parts = {"layers.0.self_attn.sinks": {artifact.REPLACE: sinks.numpy()}}
    artifact.write(artifact.Contents(parts, {}, None), path)
    return path, oracle


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4-edge", "gemma4-moe"])
def test_every_step_is_replayed_and_answers_as_peft(tmp_path, monkeypatch, family):
    adapted = Adapted.BY_OWN_WEIGHTS if family == "gpt-oss" else Adapted.BY_LORA
    key, taken, key_for = Key(16, True, adapted), [], StepGraphs.key_for
    monkeypatch.setattr(cuda_graphs, "graph_keys", lambda *_: [key])
    monkeypatch.setattr(StepGraphs, "key_for", lambda *a: taken.append(key_for(*a)) or taken[-1])
    monkeypatch.setattr(slow_paths, "_given_up", set())
    # The interpreter is slow, and other tests run these.
    for owner, name in ((WarmUp, "compile"), (WarmUp, "check"), (ExpertsSelfTest, "run")):
        monkeypatch.setattr(owner, name, lambda *_: None)
    monkeypatch.setattr("lorafleet_kernels.triton.lora._RANK_PROGRAMS", 1)
    base = modern_models.make_base(tmp_path, family)
    model = model_on("triton-float32", base.folder)
    model.kernels.capture = model.kernels.capture or graphs.capture
    driver = Driver(base.folder, model, overlap=False, **SIZES)
    if family == "gemma4-edge":  # LoRA on its second table would run eagerly
        folder, oracle = base.adapter("lora", target_modules=r"(?!.*vis).*\.[qkvo]_proj")
    else:
        folder, oracle = base.lora_on_every_matrix()
    oracles = {driver.add(folder): oracle}
    if family == "gpt-oss":
        path, oracle = with_other_sinks(base)
        oracles[driver.add_artifact("sinks", path)] = oracle
    for name in oracles:
        driver.bring_in(name)
    answers = [
        driver.submit(prompt(length, length), name, max_tokens=2)
        for name, length in zip(oracles, (12, 3), strict=False)
    ]
    driver.finish()
    assert set(taken) == {key} and not slow_paths.reported()
    for answer, oracle in zip(answers, oracles.values(), strict=True):
        assert answer.distance(oracle) < models.TOLERANCE["float32"]
