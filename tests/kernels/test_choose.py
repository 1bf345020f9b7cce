import logging
import sys
from unittest import mock

import pytest
import torch

from lorafleet_kernels import choose
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.fallback import replace_failing
from lorafleet_kernels.selftest import KernelMismatch, SelfTest
from lorafleet_kernels.tables import LoraWeights, Projection, plan_lora

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def chosen(caplog):
    with caplog.at_level(logging.INFO):
        return choose.choose_kernels(CPU, torch.bfloat16, 2, [(4, 2, 32)]).name


def test_the_widest_native_variant_is_the_default_and_is_logged(caplog):
    assert chosen(caplog) == f"native-{variants()[0]}"
    assert f"Using the native-{variants()[0]} kernels" in caplog.text


def test_a_variant_that_gives_wrong_numbers_yields_to_the_next(caplog, monkeypatch):
    real, first = CpuKernels.add_lora, f"native-{variants()[0]}"
    monkeypatch.setattr(
        CpuKernels, "add_lora", lambda self, *rest: self.name == first or real(self, *rest)
    )
    assert (
        chosen(caplog)
        == [*(f"native-{name}" for name in variants()), f"{first} (reference: add_lora)"][1]
    )
    assert "add_lora differs from the reference" in caplog.text


def test_without_the_native_build_the_slow_path_is_used_and_says_so(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "lorafleet_kernels.cpu._portable", None)
    assert chosen(caplog) == "reference"
    assert "SLOW PATH" in caplog.text and "C++17 compiler" in caplog.text


@pytest.mark.parametrize(
    "operation",
    ["linear", "rows", "unpack", "norm", "add_norm", "gate", "rotate_and_store", "attention"],
)
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_the_self_test_notices_a_fault_in_any_operation(operation, factor):
    kernels = CpuKernels("portable", torch.float32, 1)
    real = getattr(kernels, operation)
    setattr(kernels, operation, lambda *arguments: real(*arguments) * factor)
    with pytest.raises(KernelMismatch):
        SelfTest(kernels).run([(4, 2, 32)])


def fail(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("method", "operation"),
    [
        *((name, name) for name in ("linear", "add_lora", "norm", "norm_heads", "gate")),
        *((name, name) for name in ("rotate_and_store", "attention", "stack")),
        ("pack", "linear"),
        ("project", "add_lora"),
        ("add_norm", "norm"),
    ],
)
def test_an_operation_that_fails_in_every_variant_falls_back_alone(
    caplog, monkeypatch, method, operation
):
    monkeypatch.setattr(CpuKernels, method, fail)
    kernels = choose.choose_kernels(CPU, torch.bfloat16, 1, [(4, 2, 32)])
    assert kernels.name == f"native-{variants()[0]} (reference: {operation})"
    assert "SLOW PATH" in caplog.text and "no kernel image" in caplog.text
    for other in {"linear", "add_lora", "norm", "gate", "attention"} - {operation}:
        assert getattr(kernels, other).__self__ is kernels
    assert kernels.stack(None) is None
    assert kernels.has_thread_pool == (operation != "linear")
    SelfTest(kernels).run([(4, 2, 32)])


@pytest.mark.parametrize(
    ("operation", "kept"),
    [("gate", True), ("add_lora", False), ("rotate_and_store", False), ("attention", False)],
)
def test_graph_capture_is_given_up_only_if_a_replacement_cannot_be_captured(operation, kept):
    kernels = CpuKernels("portable", torch.float32, 1)
    kernels.capture = print
    setattr(kernels, operation, fail)
    assert replace_failing(kernels, [(4, 2, 32)]) == [operation]
    assert (kernels.capture is print) == kept


def test_a_fault_that_outlasts_the_replacement_costs_the_backend(caplog, monkeypatch):
    real = CpuKernels.rotate_and_store  # its own check is too short to meet this fault
    monkeypatch.setattr(
        CpuKernels,
        "rotate_and_store",
        lambda self, qkv, *rest: real(self, qkv, *rest) * (1 + (len(qkv) > 50)),
    )
    assert chosen(caplog) == "reference"


@pytest.mark.parametrize(
    "fault",
    [
        lambda caches, angles, tables, lora: (caches, angles, tables, None),
        lambda caches, angles, tables, lora: (caches, angles[::-1], tables, lora),
        lambda caches, angles, tables, lora: (caches, angles, tables[:1] * len(tables), lora),
    ],
    ids=["adapters", "angles", "block tables"],
)
def test_the_self_test_notices_a_fault_in_the_stack(fault):
    kernels = CpuKernels("portable", torch.bfloat16, 1)
    real = kernels.stack
    kernels.stack = lambda stack: lambda residual, *rest: real(stack)(residual, *fault(*rest))
    assert replace_failing(kernels, [(4, 2, 32)]) == ["stack"]


@pytest.mark.parametrize(
    ("shapes", "replaced"), [([], []), ([(4, 2, 32)], []), ([(4, 2, 32), (2, 1, 8)], ["attention"])]
)
def test_attention_is_checked_on_each_of_the_models_shapes(shapes, replaced):
    kernels = CpuKernels("portable", torch.float32, 1)
    real = kernels.attention
    kernels.attention = lambda q, *rest: real(q, *rest) * (1 + (q.shape[2] == 8))
    assert replace_failing(kernels, shapes) == replaced


@pytest.mark.parametrize("four_bit", [False, True])
def test_a_fault_in_four_bit_products_costs_only_a_base_that_has_them(monkeypatch, four_bit):
    monkeypatch.setattr(SelfTest, "four_bit", mock.Mock(side_effect=[KernelMismatch, *[None] * 2]))
    monkeypatch.setattr(choose.cpu, "variants", lambda: ["portable"])
    kernels = choose.choose_kernels(CPU, torch.float32, 1, [], four_bit)
    assert kernels.name == "native-portable" + " (reference: linear)" * four_bit


@pytest.mark.parametrize("four_bit", [False, True])
def test_a_gpus_four_bit_speed_ups_are_tried_only_for_such_a_base(monkeypatch, four_bit):
    pytest.importorskip("triton")
    monkeypatch.setattr(SelfTest, "attention", lambda *_: None)
    monkeypatch.setattr(SelfTest, "four_bit", fail)
    monkeypatch.setattr(choose.slow_paths, "report", report := mock.Mock())
    choose._triton(CPU, torch.float16, [(1, 1, 16)], four_bit)
    assert report.call_count == 2 * four_bit  # torch's kernel is not for float16


def test_a_fourth_fused_module_is_refused():
    with pytest.raises(ValueError, match="at most 3 modules, not 4"):
        Projection(0, (8, 8, 8, 8))


def test_a_t4_gets_float16_for_a_bfloat16_checkpoint(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert choose.choose_dtype("auto", "bfloat16", GPU) == torch.float16
    with pytest.raises(choose.UnusableDevice, match="use float16"):
        choose.choose_dtype("bfloat16", "bfloat16", GPU)


def test_no_kernel_image_on_a_v100_names_the_torch_build_to_install(monkeypatch):
    def no_image(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch, "ones", no_image)
    with pytest.raises(choose.UnusableDevice, match=r"sm_70.*cu126"):
        choose.choose_device("auto")


def test_chunks_are_bounded_join_neighbours_and_never_cross_an_adapter():
    weights = LoraWeights(torch.zeros(1), torch.zeros(1), torch.zeros(1))
    batch = plan_lora(weights, [(1, 3), (20, 3), (2, None), (1, 3), (1, 0)], max_rank=4)
    assert batch.chunks.tolist() == [[0, 16, 3], [16, 5, 3], [23, 1, 3], [24, 1, 0]]
    assert plan_lora(weights, [(5, None)], max_rank=0) is None
