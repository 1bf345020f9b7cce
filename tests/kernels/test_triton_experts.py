"""The Triton kernels for experts against the reference, in the interpreter or on a GPU."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from lorafleet_kernels import slow_paths
from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.experts import triton_products, triton_routing
from lorafleet_kernels.experts.choose import choose_expert_kernels
from lorafleet_kernels.experts.interface import Choice, Gating, Routing
from lorafleet_kernels.experts.reference import ReferenceExperts
from lorafleet_kernels.experts.selftest import GATINGS, ExpertsSelfTest
from lorafleet_kernels.experts.triton_backend import JoinedStack, TritonExperts
from lorafleet_kernels.selftest import compare
from lorafleet_kernels.tables import Projection
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_kernels.weights import FourBit, pack_nibbles

# The interpreter's numpy warns of NaN, and of rows that nothing has written or will read.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def experts_in(dtype):
    return TritonExperts(TritonKernels(DEVICE, dtype))


def coded(coding, outputs, inputs):
    codes = torch.randint(127, (outputs, inputs // coding.per_byte)).byte()
    scales = torch.randint(110, 127, (outputs, inputs // 32)).byte()
    in_bytes = coding in (Coding.MXFP4, Coding.NVFP4)
    more = {
        Coding.INT8: {"zeros": scales},
        Coding.NVFP4: {"output_scales": torch.rand(outputs, 1)},
    }.get(coding, {})
    return Coded(coding, codes, scales if in_bytes else scales / 999, 32, inputs, **more)


def four_bit(outputs, inputs, order):
    nibbles, groups = torch.randint(16, (inputs, outputs)).byte(), -(-inputs // 32)
    scales = torch.rand(groups, outputs) / 32
    return FourBit(pack_nibbles(nibbles), scales, nibbles[:groups], 32, inputs, order)


@pytest.mark.slow
def test_a_gpu_takes_them_once_they_pass_the_start_up_self_test():
    assert choose_expert_kernels(TritonKernels(DEVICE, torch.float32)).name == "triton"


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float16, 5), (torch.bfloat16, 18)])
def test_half_types_agree_in_both_tilings(dtype, tokens):
    ExpertsSelfTest(experts_in(dtype)).mix(tokens, 2, 2, hidden=136, inner=8, gating=GATINGS[2])


@pytest.mark.parametrize(
    ("experts", "rule"),
    [
        (128, Routing(8)),
        (40, Routing(40)),
        (160, Routing(8, sigmoid=True, groups=8, top_groups=3, scale=2.5)),
    ],
)
def test_many_experts_are_chosen_as_the_reference_does(experts, rule):
    ExpertsSelfTest(experts_in(torch.float32)).route(33, experts, rule)


def test_equal_or_unknown_scores_choose_distinct_experts():
    logits = torch.tensor([[0.0], [torch.nan], [torch.inf]], device=DEVICE).repeat(1, 12)
    for rule in (Routing(4), Routing(4, sigmoid=True, groups=4, top_groups=2)):
        assert triton_routing.route(logits, rule, None).experts.tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize(
    "chosen",
    [
        [2] * 600,
        [0, 1, 2] * 17,  # the most tiles that 51 rows can take
        [-1, 3, 7],
        [1],
        [(n * n) % 5 - 1 for n in range(530)],
    ],
    ids=["one expert", "worst case", "none here", "one row", "some here"],
)
def test_each_row_is_in_one_tile_of_its_expert_and_keeps_its_order(chosen):
    table = torch.tensor(chosen, dtype=torch.int32, device=DEVICE)[:, None]
    order, tiles, *_ = triton_routing.group(table, experts=3, tile_rows=16)
    listed = [(e, row) for e, at, count in tiles.tolist() for row in order[at:][:count].tolist()]
    assert listed == sorted((e, row) for row, e in enumerate(chosen) if e in range(3))
    assert tiles[:, 2].max() <= 16


def test_a_token_of_nan_or_an_adapter_changes_no_bit_of_another_token():
    ours = experts_in(torch.float32)
    gate_up, down = (
        ours.stack([ours.kernels.pack(torch.randn(sum(modules.widths), 8))], modules)
        for modules in (Projection(0, (8, 8)), Projection(2, (8,)))
    )
    x, lora = torch.randn(3, 8, device=DEVICE), ExpertsSelfTest(ours).lora(3, 1, [(8, 8)] * 3)
    choice = Choice(x.new_zeros(3, 1).int(), x.new_ones(3, 1))
    alone = ours.mix(x, gate_up, down, Gating(), choice, None)
    x[0] = torch.nan
    beside = ours.mix(x, gate_up, down, Gating(), choice, lora)
    assert beside[0].isnan().all() and beside[1].equal(alone[1])
    assert beside[2].isfinite().all() and not beside[2].equal(alone[2])


@pytest.mark.parametrize("coding", Coding, ids=lambda coding: coding.name)
def test_experts_in_every_format_answer_as_their_dequantised_weights(coding):
    ours = experts_in(torch.float32)
    weights = [coded(coding, 10, 160) for _ in range(2)]
    stack = ours.stack([ours.kernels.pack(weight) for weight in weights], Projection(0, (5, 5)))
    x, chosen = torch.randn(1, 160), torch.tensor([[1, 0]], dtype=torch.int32, device=DEVICE)
    plain = torch.cat([x @ weight.dense().T for weight in reversed(weights)])
    assert isinstance(stack, JoinedStack)
    compare("they differ", ours.project(x.to(DEVICE), stack, chosen, None).cpu(), plain, x.dtype)


@pytest.mark.parametrize("fault", [None, "reordered", "wrong"])
def test_small_weights_are_grouped_or_else_left_to_the_reference(monkeypatch, fault):
    reported, ours = [], experts_in(torch.float16)
    monkeypatch.setattr(slow_paths, "report", lambda name, cause: reported.append(name))
    if fault == "wrong":
        monkeypatch.setattr(triton_products, "multiply", lambda *_, **__: None)
    ours.kernels.capture, modules = print, Projection(0, (10, 10))
    order = torch.randperm(40) if fault == "reordered" else None
    weights = [ours.kernels.pack(four_bit(20, 40, order)) for _ in range(2)]
    weights = [replace(one, bias=torch.randn(20, device=DEVICE).half()) for one in weights]
    x = torch.randn(2, 40, device=DEVICE).half()
    chosen = torch.tensor([[1, 0], [2, 1]], dtype=torch.int32, device=DEVICE)
    answers = (
        one.project(x, one.stack(weights, modules), chosen, None)
        for one in (ours, ReferenceExperts(ours.kernels))
    )
    compare("they differ", *answers, torch.float16)
    assert reported == ["the experts' grouped product"] * bool(fault)
    assert (ours.kernels.capture is None) == bool(fault)
