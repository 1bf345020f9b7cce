"""The gated delta rule's backends, against the reference."""

import itertools
import sys

import pytest
import torch

from lorafleet_kernels import slow_paths
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.delta_rule.choose import (
    check_delta_rule,
    choose_delta_rule,
    tuned_delta_rule,
)
from lorafleet_kernels.delta_rule.cpu import CpuDeltaRule
from lorafleet_kernels.delta_rule.interface import DeltaShape, DeltaWeights
from lorafleet_kernels.delta_rule.reference import ReferenceDeltaRule
from lorafleet_kernels.recurrent import ZEROS, Segment
from lorafleet_kernels.selftest import compare

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
AWKWARD = DeltaShape(2, 6, 13, 43, 4)
SHAPES = [
    AWKWARD,
    DeltaShape(3, 6, 24, 5, 2, interleaved=True),
    DeltaShape(1, 1, 7, 16, 6),
    DeltaShape(2, 4, 128, 128, 4, interleaved=True),
]
# Longer than the native kernel's block, and then two segments that go on from one copy.
LONG = (
    (Segment(0, 131, ZEROS, 1),),
    (Segment(131, 2, 1, 0), Segment(133, 70, 1, 2)),
    (Segment(203, 1, 2, 2), Segment(204, 3, 0, 0), Segment(207, 1, 1, 1)),
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="no Triton")


def backend(name, dtype=torch.float32):
    if name != "triton":
        return CpuKernels(name, dtype, threads=2)
    from lorafleet_kernels.triton.backend import TritonKernels

    return TritonKernels(DEVICE, dtype)


def run(rule, device, pieces, a_log=-3.0, a=0.0):
    """One sequence's outputs, if its tokens come in pieces of those lengths."""
    shape, tokens, draws = rule.shape, sum(pieces), torch.Generator().manual_seed(1)
    heads = shape.value_heads
    qkvz, ba, conv = (
        torch.randn(size, generator=draws).to(device)
        for size in (
            (tokens, shape.channels + shape.value_width),
            (tokens, 2 * heads),
            (shape.taps, shape.channels),
        )
    )
    weights = DeltaWeights(conv, *(torch.full([heads], x, device=device) for x in (a_log, a)))
    starts = itertools.accumulate(pieces, initial=0)
    rows = [Segment(first := next(starts), n, 0 if first else ZEROS, 0) for n in pieces]
    rounds = [(torch.tensor([row], dtype=torch.int32, device=device), weights) for row in rows]
    state = tuple(torch.empty(1, *size, device=device) for size in shape.state_shapes)
    return rule(qkvz, ba, state, rounds, torch.ones(shape.value_dim, device=device), 1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("variant", variants())
def test_native_kernel_equals_the_reference(variant, shape):
    kernels = backend(variant)
    check_delta_rule(tuned_delta_rule(kernels, shape), kernels)
    check_delta_rule(tuned_delta_rule(kernels, shape), kernels, LONG, own_gains=True)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, dtype",
    [(SHAPES[0], torch.float32), (SHAPES[1], torch.float32), (SHAPES[2], torch.float16)],
)
def test_triton_kernels_equal_the_reference(shape, dtype):
    kernels = backend("triton", dtype)
    check_delta_rule(tuned_delta_rule(kernels, shape), kernels, own_gains=shape.interleaved)


@pytest.mark.parametrize("a_log, a", [(3.0, 40.0), (12.0, -14.0), (-30.0, 0.0)])
@pytest.mark.parametrize("name", [*variants(), pytest.param("triton", marks=on_linux)])
def test_decays_are_right_at_both_ends_of_the_softplus(name, a_log, a):
    kernels, shape = backend(name), DeltaShape(1, 1, 8, 8, 4)
    rules = tuned_delta_rule(kernels, shape), ReferenceDeltaRule(shape)
    ours, plain = (run(rule, kernels.device, [8], a_log, a) for rule in rules)
    compare("the decays differ", ours, plain, torch.float32)


@pytest.mark.parametrize("variant", variants())
def test_native_answers_do_not_depend_on_how_a_prompt_is_chunked(variant):
    rule = tuned_delta_rule(backend(variant), AWKWARD)
    assert run(rule, "cpu", [140]).equal(run(rule, "cpu", [1, 2, 70, 1, 66]))


def test_kernel_that_forgets_its_state_falls_back_alone(monkeypatch):
    kernels, tuned = backend(variants()[0]), CpuDeltaRule.__call__
    assert isinstance(choose_delta_rule(kernels, SHAPES[1]), CpuDeltaRule)

    def forgetful(rule, qkvz, ba, state, rounds, *norm):
        afresh = [(table.index_fill(1, torch.tensor([2]), ZEROS), own) for table, own in rounds]
        return tuned(rule, qkvz, ba, state, afresh, *norm)

    monkeypatch.setattr(CpuDeltaRule, "__call__", forgetful)
    monkeypatch.setattr(slow_paths, "_given_up", set())
    kernels.capture = object()
    assert isinstance(choose_delta_rule(kernels, AWKWARD), ReferenceDeltaRule)
    assert slow_paths.reported() == ("the delta rule's kernel",)
    assert kernels.capture is None and kernels.has_thread_pool
