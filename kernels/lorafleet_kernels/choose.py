"""Picks the device, the dtype, and the fastest backend that passes its self-test."""

import functools
import logging
from collections.abc import Callable, Sequence

import torch

from lorafleet_kernels import slow_paths
from lorafleet_kernels.cpu import backend as cpu
from lorafleet_kernels.fallback import replace_failing
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.selftest import AttentionShape, KernelMismatch, SelfTest

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class UnusableDevice(Exception):
    """The device or dtype that was asked for cannot be used. The message says what to do."""


def choose_device(wanted: str) -> torch.device:
    """Resolves `--device`, and checks that this build of torch can run on it."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnusableDevice(
            f"torch {torch.__version__} sees no GPU. Check nvidia-smi, and that torch is a CUDA "
            "build that the driver supports (drivers older than 580 need a CUDA 12.6 build)."
        )
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability()
        build = "13.0 (cu130)" if major >= 10 else "12.6 (cu126)"
        raise UnusableDevice(
            f"torch {torch.__version__} cannot run on this GPU (sm_{major}{minor}): {error}. "
            f"Install a build of torch for CUDA {build}."
        ) from error
    return torch.device("cuda")


def choose_dtype(wanted: str, checkpoint: str, device: torch.device) -> torch.dtype:
    """Resolves `--dtype`. "auto" is the checkpoint's, or float16 on a GPU without bfloat16."""
    dtype = DTYPES.get(checkpoint, torch.float32) if wanted == "auto" else DTYPES[wanted]
    if dtype == torch.bfloat16 and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability()
        if major < 8 and wanted != "auto":
            raise UnusableDevice(f"this GPU (sm_{major}{minor}) has no bfloat16: use float16")
        if major < 8:
            log.warning("This GPU (sm_%d%d) has no bfloat16: using float16.", major, minor)
            return torch.float16
    return dtype


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    shapes: Sequence[AttentionShape],
    four_bit: bool = True,
) -> Kernels:
    """The fastest backend that passes its self-test, for a model with these attention layers.

    If none passes whole, it is the one with the fewest operations replaced by the reference's.
    Without `four_bit` the model has no such weights, so their products are not checked.
    """
    partly_usable = []
    for name, build in _candidates(device, dtype, threads, shapes, four_bit).items():
        try:
            kernels = build()
            replaced = replace_failing(kernels, shapes, four_bit)
        except Exception as error:  # compilers and drivers raise anything
            log.warning("The %s kernels cannot be used: %s: %s", name, type(error).__name__, error)
            continue
        if not replaced:
            log.info("Using the %s kernels, which passed their self-test.", name)
            return kernels
        partly_usable.append((replaced, name, kernels))
    if partly_usable:
        replaced, name, kernels = min(partly_usable, key=lambda candidate: len(candidate[0]))
        for operation in replaced:
            slow_paths.report(f"the {name} {operation} kernel", "The reference stands in for it.")
        return kernels
    slow_paths.report("tuned kernels", "The reference kernels take several times as long.")
    return ReferenceKernels(device, dtype)


def use_integer_products(kernels: Kernels) -> None:
    """Has the kernels multiply the base in integers, the fastest way that passes its self-test.

    If none does, their products stay exact.
    """
    if not isinstance(kernels, cpu.CpuKernels) or not kernels.has_thread_pool:
        raise UnusableDevice(
            f"integer products need the native CPU kernels, and these are: {kernels.name}. The log "
            "says why. Mend that, or leave out --quantization and --activation-dtype."
        )
    for variant in cpu.integer_variants():
        try:
            kernels.use_integers(variant)
            SelfTest(kernels).integer_products()
        except (ImportError, KernelMismatch) as error:
            slow_paths.report(f"integer products ({variant})", error)
            continue
        log.info("Using the %s integer products, which passed their self-test.", variant)
        kernels.name += f" (integers: {variant})"
        return
    kernels.use_integers(None)
    slow_paths.report("integer products", "The base is multiplied as it is stored.")


def _candidates(
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    shapes: Sequence[AttentionShape],
    four_bit: bool,
) -> dict[str, Callable[[], Kernels]]:
    if device.type == "cuda":
        return {"triton": functools.partial(_triton, device, dtype, shapes, four_bit)}
    try:
        variants = cpu.variants()
    except ImportError as error:
        log.warning(
            "The native CPU kernels were not built (%s). Install a C++17 compiler and Python's "
            "headers, then install lorafleet again.",
            error,
        )
        return {}
    return {f"native-{v}": functools.partial(cpu.CpuKernels, v, dtype, threads) for v in variants}


def _triton(
    device: torch.device, dtype: torch.dtype, shapes: Sequence[AttentionShape], four_bit: bool
) -> Kernels:
    # Triton exists only on Linux.
    from lorafleet_kernels.triton.backend import FOUR_BIT_MECHANISMS, TritonKernels
    from lorafleet_kernels.triton.mechanisms import drop_failing

    kernels = TritonKernels(device, dtype)
    if not four_bit:
        kernels.mechanisms -= FOUR_BIT_MECHANISMS
    drop_failing(kernels, shapes)
    return kernels
