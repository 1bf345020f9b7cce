"""An adapter's weights file, as arrays by key. Each holds finite floating-point numbers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lorafleet_adapters import limits
from lorafleet_adapters.reading.text import refuse_stand_ins
from lorafleet_adapters.refusal import Refusal, invalid, unsupported

_ZERO_3 = "DeepSpeed ZeRO-3 and FSDP save such files unless the weights are gathered first."
# Tinker saves an empty pair for the third projection of experts that have only two.
_PLACEHOLDER = re.compile(r"\.experts\.w3\.lora_[AB]\.weight$")


def read(path: Path) -> dict[str, NDArray[Any]]:
    """Reads a whole weights file, and refuses empty or non-finite tensors."""
    tensors = {
        key: _checked(key, tensor)
        for key, tensor in iterate(path)
        if tensor.size or not _PLACEHOLDER.search(key)
    }
    if not tensors:
        raise invalid(f"{path.name} holds no tensors. {_ZERO_3}")
    return tensors


def bfloat16() -> Any:
    """Returns numpy's bfloat16. safetensors can read such a tensor only after this was called."""
    import ml_dtypes  # only here, since it takes a second

    return ml_dtypes.bfloat16


def iterate(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields each key and tensor of a safetensors file or a pickle."""
    refuse_stand_ins(path)
    return _safetensors(path) if path.suffix.lower() == ".safetensors" else _pickled(path)


def _safetensors(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    with path.open("rb") as start:
        header = int.from_bytes(start.read(8), "little")
    if header < path.stat().st_size:  # or else it is damaged, as the library will say
        limits.check("header_bytes", header, f"{path.name} has a header of more than {{}} bytes")
    try:
        with safe_open(path, "numpy") as file:
            _check_count(len(file.keys()), path)
            for key in file.keys():  # noqa: SIM118
                if (dtype := file.get_slice(key).get_dtype()) not in ("F32", "BF16", "F16", "F64"):
                    raise _wrong_dtype(key, dtype)
                if dtype == "BF16":
                    bfloat16()
                yield key, file.get_tensor(key)
    except (SafetensorError, ValueError) as error:  # numpy's, for a shape that it cannot have
        message = f"{path.name} is damaged or cut short ({error}). Upload it again."
        raise invalid(message) from error


def _pickled(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    import torch  # only here, since it takes seconds

    remedy = "Save the adapter again with PEFT's save_pretrained."
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's own message advises turning weights_only off
            raise invalid(
                f"{path.name} is damaged, or is a pickle of more than tensors, which is never run "
                f"({type(error).__name__}). {remedy}"
            ) from error
    if not isinstance(saved, dict):
        raise invalid(f"{path.name} holds a {type(saved).__name__}, not tensors by name. {remedy}")
    _check_count(len(saved), path)
    size = 0
    for key, tensor in saved.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise invalid(f"{key} in {path.name} is not a dense tensor. {remedy}")
        if tensor.is_meta:
            raise invalid(f"{key} in {path.name} has no values. {_ZERO_3}")
        size += tensor.nbytes  # views let a small file stand for any amount
        limits.check("weights_bytes", size, f"{path.name} stands for more than {{}} bytes")
        if tensor.dtype == torch.bfloat16:
            yield str(key), tensor.detach().view(torch.int16).numpy().view(bfloat16())
        elif tensor.dtype in (torch.float32, torch.float16, torch.float64):
            yield str(key), tensor.numpy(force=True)
        else:
            raise _wrong_dtype(key, tensor.dtype)


def _check_count(count: int, path: Path) -> None:
    limits.check("tensors", count, f"{path.name} has more than {{}} tensors")


def _wrong_dtype(key: str, dtype: object) -> Refusal:
    return unsupported(
        f"{key} has dtype {dtype}",
        "Save the adapter alone, without quantised base weights, in fp32, bf16 or fp16.",
    )


def _checked(key: str, tensor: NDArray[Any]) -> NDArray[Any]:
    if tensor.size == 0:
        raise invalid(f"{key} is empty, of shape {list(tensor.shape)}. {_ZERO_3}")
    if tensor.dtype == np.float64:
        tensor = tensor.astype(np.float32)
    if not np.isfinite(tensor).all():
        raise invalid(f"{key} holds NaN or infinity: training diverged. Use an earlier checkpoint.")
    return tensor
