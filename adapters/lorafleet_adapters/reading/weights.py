"""`adapter_model.safetensors`: each tensor is checked, and named by its module and primitive."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # gives numpy the bfloat16 that safetensors asks it for
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE
from lorafleet_adapters.reading.text import refuse_lfs_pointer
from lorafleet_adapters.refusal import invalid, unsupported

_PREFIX = "base_model.model."
_DTYPES = ("F32", "BF16", "F16", "F64")
_ZERO_3 = "DeepSpeed ZeRO-3 and FSDP save such files unless the weights are gathered first."
_UNSUPPORTED_PARTS = {
    ".lora_magnitude_vector": "a DoRA magnitude",
    ".lora_embedding_": "LoRA on the embedding",
    ".trainable_tokens_delta": "a set of trainable tokens",
    ".modules_to_save.": "a whole saved module",
    ".original_module.": "a whole saved module",
    ".bias": "a trained bias",
}
# The first match wins. PEFT saves the head and the embedding whole when it adapts either.
_PARTS = {
    ".lora_A.weight": LOW_RANK_A,
    ".lora_B.weight": LOW_RANK_B,
    ".base_layer.weight": REPLACE,
    ".weight": REPLACE,
}


def read(path: Path) -> dict[tuple[str, str], NDArray[Any]]:
    """Tensors by (the module's path in transformers, part)."""
    refuse_lfs_pointer(path)
    tensors: dict[tuple[str, str], NDArray[Any]] = {}
    try:
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118
                name = _parse_key(key)
                if name in tensors:
                    raise invalid(f"{key} is the second copy of that weight in {path.name}.")
                if (dtype := file.get_slice(key).get_dtype()) not in _DTYPES:
                    raise unsupported(f"{key} has dtype {dtype}", "Save it in fp32, bf16 or fp16.")
                tensors[name] = _checked(key, file.get_tensor(key))
    except SafetensorError as error:
        message = f"{path.name} is damaged or cut short ({error}). Upload it again."
        raise invalid(message) from error
    if not tensors:
        raise invalid(f"{path.name} holds no tensors. {_ZERO_3}")
    return tensors


def _parse_key(key: str) -> tuple[str, str]:
    for marker, what in _UNSUPPORTED_PARTS.items():
        if marker in key:
            raise unsupported(f"{key} is {what}")
    for ending, part in _PARTS.items():
        module = key.removeprefix(_PREFIX).removesuffix(ending)
        if key == f"{_PREFIX}{module}{ending}" and ".lora_" not in module:
            return module, part
    raise invalid(
        f"{key} is not a key that PEFT loads; they look like {_PREFIX}<module>.lora_A.weight. "
        "Save the adapter with PEFT's save_pretrained."
    )


def _checked(key: str, tensor: NDArray[Any]) -> NDArray[Any]:
    if tensor.size == 0:
        raise invalid(f"{key} is empty, of shape {list(tensor.shape)}. {_ZERO_3}")
    if tensor.dtype == np.float64:
        tensor = tensor.astype(np.float32)
    if not np.isfinite(tensor).all():
        raise invalid(f"{key} holds NaN or infinity: training diverged. Use an earlier checkpoint.")
    return tensor
