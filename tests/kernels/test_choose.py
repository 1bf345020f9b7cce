import logging
import sys

import pytest
import torch

from lorafleet_kernels import choose
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.selftest import KernelMismatch, SelfTest
from lorafleet_kernels.tables import LoraWeights, group_by_adapter

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def chosen(caplog):
    with caplog.at_level(logging.INFO):
        return choose.choose_kernels(CPU, torch.bfloat16, 2, heads=4, kv_heads=2, head_dim=32).name


def test_the_widest_native_variant_is_the_default_and_is_logged(caplog):
    assert chosen(caplog) == f"native-{variants()[0]}"
    assert f"Using the native-{variants()[0]} kernels" in caplog.text


def test_a_variant_that_gives_wrong_numbers_yields_to_the_next(caplog, monkeypatch):
    real, first = CpuKernels.add_lora, f"native-{variants()[0]}"
    monkeypatch.setattr(
        CpuKernels, "add_lora", lambda self, *rest: self.name == first or real(self, *rest)
    )
    assert chosen(caplog) == [*(f"native-{name}" for name in variants()), "reference"][1]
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
        SelfTest(kernels).run(4, 2, 32)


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
    batch = group_by_adapter(weights, [(1, 3), (20, 3), (2, None), (1, 3), (1, 0)], max_rank=4)
    assert batch.chunks.tolist() == [[0, 16, 3], [16, 5, 3], [23, 1, 3], [24, 1, 0]]
    assert group_by_adapter(weights, [(5, None)], max_rank=0) is None
