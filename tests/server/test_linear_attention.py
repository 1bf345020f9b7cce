"""What only Qwen3.5's kind of base has, against PEFT, with a state that fades slowly."""

import shutil

import pytest

from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from support import models
from support.engines import Driver, driver_on, prompt
from support.models import TOLERANCE
from support.quantisers import FILE, SHAPES, by_hand
from support.ranks import Ranks, stop_followers

pytestmark = pytest.mark.slow

EXACT = TOLERANCE["float32"]
HYBRID = SHAPES | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 16,
}
FAMILIES = {"qwen3_5_text": {}, "qwen3_next": {"num_experts": 0}}
ADAPTERS = {
    "all-five": {"use_dora": True},
    "conv-and-norm": {"target_modules": ["out_proj"], "modules_to_save": ["conv1d", "norm"]},
    "whole-mixer": {"target_modules": ["q_proj"], "modules_to_save": ["0.linear_attn"]},
}


@pytest.fixture(scope="module", params=FAMILIES)
def hybrid(request, tmp_path_factory):
    """A base, and the oracle of each of its adapters."""
    folder, family = tmp_path_factory.mktemp("hybrid"), request.param
    base = models.make_base(folder / "base", family=family, **HYBRID | FAMILIES[family])
    tensors = models.load_file(base / FILE)
    slowed = {key: t - 4 if key.endswith("A_log") else t.clone() for key, t in tensors.items()}
    models.save_file(slowed, base / FILE, {"format": "pt"})
    adapters = [models.make_adapter(base, folder / name, **one) for name, one in ADAPTERS.items()]
    return base, {adapter: models.oracle(base, adapter) for adapter in (*adapters, None)}


def worst_distance(driver, oracles):
    """Of a request for each adapter, all at once."""
    names = {folder: folder and driver.add(folder) for folder in oracles}
    for name in filter(None, names.values()):
        driver.bring_in(name)
    asked = [driver.submit(prompt(0, 25 + 9 * n), name) for n, name in enumerate(names.values())]
    driver.finish()
    return max(map(lambda answer, oracle: answer.distance(oracle), asked, oracles.values()))


@pytest.mark.parametrize("backend", ["native-float32", "reference-float32"])
def test_adapters_with_their_own_convolution_and_decay_share_a_chunked_batch(hybrid, backend):
    base, oracles = hybrid
    assert worst_distance(driver_on(backend, base, max_num_batched_tokens=64), oracles) < EXACT


def test_two_ranks_share_the_key_heads(hybrid):
    base, oracles = hybrid
    try:
        assert worst_distance(Ranks(base, 2), oracles) < EXACT
    finally:
        stop_followers()
    with pytest.raises(ModelError, match=r"2 key heads of linear attention .* may be 1, 2\."):
        Ranks(base, 6)


def test_a_4_bit_base_may_leave_the_input_projections_in_16_bits(hybrid, tmp_path):
    packed, dense = by_hand(hybrid[0], tmp_path, {"quant_method": "gptq", "group_size": 32})
    adapter = models.make_adapter(dense, tmp_path / "adapter")
    assert worst_distance(Driver(packed), {adapter: models.oracle(dense, adapter)}) < EXACT


def test_configs_that_the_kernels_cannot_honour_are_not_native(hybrid, tmp_path):
    base = shutil.copytree(hybrid[0], tmp_path / "base")
    models.set_config(base, hidden_act="gelu_new")
    assert "needs SiLU" in locate(str(base)).why_not_native
    models.set_config(base, linear_num_value_heads=3)
    with pytest.raises(ModelError, match="not a multiple of linear_num_key_heads"):
        locate(str(base))
