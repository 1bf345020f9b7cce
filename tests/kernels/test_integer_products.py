"""The integer and bfloat16 products of each instruction set that this machine has."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_kernels import choose, slow_paths
from lorafleet_kernels.cpu import bfloat16_dots
from lorafleet_kernels.cpu.backend import CpuKernels, has_bfloat16_dots, integer_variants, variants
from lorafleet_kernels.cpu.integers import IntegerProducts
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.selftest import SelfTest
from lorafleet_kernels.weights import ROTATION_BLOCK, FourBit, Int8, pack_nibbles


def native(dtype=torch.float32):
    return CpuKernels(variants()[0], dtype, threads=2)


@pytest.fixture(params=integer_variants(), scope="module")
def kernels(request):
    kernels = native()
    kernels.use_integers(request.param)
    return kernels


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def four_bit(nibbles):
    scales = torch.ones(len(nibbles) // 32, nibbles.shape[1])
    return FourBit(pack_nibbles(nibbles), scales, scales.byte(), 32, len(nibbles), int8_inputs=True)


def both_kinds(outputs, inputs):
    return Int8.of(random(outputs, inputs)), four_bit((random(inputs, outputs) * 99).int() % 16)


@settings(max_examples=12)
@given(st.integers(1, 70), st.integers(1, 150), st.integers(1, 200), st.sampled_from([16, 48, 64]))
def test_any_shape_matches_the_reference(kernels, tokens, outputs, inputs, group_size):
    SelfTest(kernels).linear(tokens, outputs, inputs, bias=bool(tokens % 2), int8=True)
    SelfTest(kernels).four_bit(tokens, outputs, inputs, group_size, int8_inputs=True)


def test_several_blocks_of_rows_match_the_reference(kernels):
    SelfTest(kernels).linear(200, 40, 2050, bias=False, int8=True)
    SelfTest(kernels).four_bit(200, 40, 256, group_size=128, int8_inputs=True)


@pytest.mark.parametrize("inputs", [64, 1 << 17])
def test_no_sum_overflows_when_every_product_is_the_largest(kernels, inputs):
    sizes = torch.tensor([1.0, -1.0, 1e20, 1e-20])[:, None]
    spikes = (torch.arange(inputs) % ROTATION_BLOCK == 0).float()  # which rotate to all ones
    int8 = Int8.scaled(torch.stack([spikes, -spikes]), torch.ones(inputs))
    assert int8.values.abs().min() == 127
    for weight, row in ((int8, spikes), (four_bit(torch.full((inputs, 2), 15)), spikes * 0 + 1)):
        x = sizes * row
        y = kernels.linear(x, kernels.pack(weight))
        torch.testing.assert_close(y, x @ weight.dense().T, rtol=0.01, atol=0)


@pytest.mark.parametrize("fault", ["large input", "large column", "inputs alike"])
def test_outliers_cost_int8_little_precision(kernels, fault):
    x, weight = random(5, 576), random(64, 576)
    if fault == "large input":
        x[:, 7] = 300
    elif fault == "large column":
        x[:, 9], weight[:, 9] = x[:, 9] / 20, weight[:, 9] * 20
    else:
        x += 10
    error = kernels.linear(x, kernels.pack(Int8.of(weight))) - x @ weight.T
    assert error.norm() < 0.013 * (x @ weight.T).norm()


def test_a_token_gets_the_same_bits_in_any_batch_and_keeps_its_nan_to_itself(kernels):
    x = random(20, 96)
    x[1, 3], x[2, 40], x[3] = torch.nan, torch.inf, 0
    for layer in map(kernels.pack, both_kinds(40, 96)):
        y = kernels.linear(x, layer)
        assert y[1:3].isnan().all() and not y[3].any()
        assert torch.equal(y[19:], kernels.linear(x[19:], layer))
        assert torch.equal(y[4:9], kernels.linear(x[4:9], layer))


def test_a_row_of_zeros_stays_zeros():
    weight = random(4, 8)
    weight[1], weight[:, 2] = 0, 0
    assert torch.equal(Int8.of(weight).dense().any(1), weight.any(1))
    assert not Int8.of(weight * 0).dense().any()


@pytest.mark.parametrize("kind", [Int8, FourBit])
@pytest.mark.parametrize("faulty", [1, len(integer_variants())])
def test_a_product_that_fails_its_self_test_is_dropped_alone(monkeypatch, kind, faulty):
    real, names, reported = IntegerProducts.pack, integer_variants(), []

    def pack(self, weight, bias):
        return real(self, weight, bias + (isinstance(weight, kind) and len(reported) < faulty))

    monkeypatch.setattr(IntegerProducts, "pack", pack)
    monkeypatch.setattr(slow_paths, "report", lambda mechanism, _: reported.append(mechanism))
    choose.use_integer_products(kernels := native())
    left = "".join(f" (integers: {name})" for name in names[faulty:][:1])
    assert kernels.name == native().name + left
    assert kernels.integer_products == bool(left)
    assert reported[0] == f"integer products ({names[0]})"
    assert (reported[-1] == "integer products") == (not left)


def test_without_native_kernels_integer_products_are_refused():
    with pytest.raises(choose.UnusableDevice, match="need the native CPU kernels"):
        choose.use_integer_products(ReferenceKernels(torch.device("cpu"), torch.float32))


@pytest.mark.skipif(not has_bfloat16_dots(), reason="needs a CPU with AVX512-BF16")
@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 200))
def test_bfloat16_dots_multiply_the_rounded_inputs(tokens, outputs, inputs):
    bfloat16_dots.use_bfloat16_dots(kernels := native(torch.bfloat16))
    bfloat16_dots.check_bfloat16_dots(kernels, tokens, outputs, inputs)


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_without_sound_bfloat16_dots_inputs_stay_in_fp32(monkeypatch, fault):
    reported, real = [], CpuKernels.linear
    monkeypatch.setattr(slow_paths, "report", lambda mechanism, _: reported.append(mechanism))
    with monkeypatch.context() as patch:
        if fault == "missing":
            patch.setattr(bfloat16_dots, "has_bfloat16_dots", lambda: False)
        else:
            patch.setattr(CpuKernels, "linear", lambda *given: real(*given) * 1.001)
        bfloat16_dots.use_bfloat16_dots(kernels := native(torch.bfloat16))
    assert reported == ["bfloat16 dot products"] and kernels.name == native().name
    SelfTest(kernels).linear(5, 40, 50, bias=True)
