"""The native kernels for experts, against the reference."""

import pytest
import torch

from lorafleet_kernels import slow_paths
from lorafleet_kernels.choose import DTYPES, use_integer_products
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.experts.choose import choose_expert_kernels
from lorafleet_kernels.experts.cpu import CpuExperts
from lorafleet_kernels.experts.interface import Choice, Gating, Routing
from lorafleet_kernels.experts.selftest import ExpertsSelfTest
from lorafleet_kernels.tables import Projection
from lorafleet_kernels.weights import FourBit, Int8, pack_nibbles


def native(variant=None, dtype="float32"):
    return CpuExperts(CpuKernels(variant or variants()[0], DTYPES[dtype], threads=2))


def reordered_four_bit(values):
    outputs, inputs = values.shape
    nibbles, groups = torch.randint(16, (inputs, outputs)).byte(), -(-inputs // 16)
    scales, zeros = torch.rand(groups, outputs) / 50, torch.full((groups, outputs), 8).byte()
    return FourBit(pack_nibbles(nibbles), scales, zeros, 16, inputs, torch.randperm(inputs))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", variants())
def test_start_up_self_test_passes(variant, dtype):
    ExpertsSelfTest(native(variant, dtype)).run()


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 9, 8), (20, 40, 3), (150, 3, 3)])
def test_experts_are_right_on_one_thread_each_and_on_all_together(tokens, experts, top_k):
    ExpertsSelfTest(native()).mix(tokens, experts, top_k, hidden=300, inner=203)


@pytest.mark.parametrize("stored", [Int8.of, reordered_four_bit])
def test_quantised_experts_take_adapters(stored):
    ours = native()
    use_integer_products(ours.kernels)
    ExpertsSelfTest(ours).mix(12, 9, 4, hidden=72, inner=40, stored=stored)


@pytest.mark.parametrize("rule", [Routing(10), Routing(8, True, False, groups=8, top_groups=3)])
def test_routing_among_hundreds_of_experts(rule):
    ExpertsSelfTest(native()).route(9, 128, rule)


def test_token_has_the_same_bits_alone_and_beside_one_that_is_nan():
    ours, x = native(), torch.randn(30, 48)
    stacks = [
        ours.stack([ours.kernels.pack(torch.randn(48, inputs)) for _ in range(12)], projection)
        for inputs, projection in ((48, Projection(0, (24, 24))), (24, Projection(2, (48,))))
    ]
    x[0] = torch.nan
    choice = ours.route(x[:, :12].contiguous(), Routing(4))
    together = ours.mix(x, *stacks, Gating(), choice, None)
    alone = ours.mix(x[7:8], *stacks, Gating(), Choice(*(part[7:8] for part in choice)), None)
    assert together[0].isnan().all() and together[7].equal(alone[0])


def test_kernel_that_fails_gives_way_to_the_reference_and_is_reported(monkeypatch):
    kernels = native().kernels
    monkeypatch.setattr(slow_paths, "_given_up", set())
    assert choose_expert_kernels(kernels).name == kernels.name and not slow_paths.reported()
    monkeypatch.setattr(CpuExperts, "mix", lambda self, x, *_: x)
    assert choose_expert_kernels(kernels).name == "reference"
    assert slow_paths.reported() == ("the experts' kernels",)
