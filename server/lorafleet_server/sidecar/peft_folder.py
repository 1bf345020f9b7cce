"""Writes an adapter as the plainest of PEFT's folders: one rank, and a scale of 1.

So it does not matter which of rsLoRA, `rank_pattern` and `alpha_pattern` a release of vLLM reads.
"""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # gives numpy bfloat16
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, read_header
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.shapes import check_artifact
from lorafleet_adapters.validation import vllm

Pairs = Mapping[str, tuple[NDArray[Any], NDArray[Any]]]  # A, and B times the scale, by module


def pairs_in(artifact: Path, base: BaseDescription) -> Pairs:
    """Reads an artifact's matrices. It refuses one that this vLLM would misapply."""
    assert base.vllm
    header = read_header(artifact)
    vllm.check_parts(header.shapes)
    check_artifact(header, base.shapes(), base.name)
    ranks = {module: parts[LOW_RANK_A][0] for module, parts in header.shapes.items()}
    vllm.check_limits(ranks, header.text, base.vllm)
    with safe_open(artifact, "numpy") as file:
        return {
            module: (
                file.get_tensor(header.key(module, LOW_RANK_A)),
                file.get_tensor(header.key(module, LOW_RANK_B)).astype(np.float32) * scale,
            )
            for module, scale in header.scales.items()
        }


def write(folder: Path, pairs: Pairs, paths: Mapping[str, str], least_rank: int = 1) -> None:
    """Writes the matrices as a PEFT folder, padded to one rank. `paths` has the modules' keys."""
    rank, tensors = max([least_rank, *(len(a) for a, _ in pairs.values())]), {}
    for module, (a, b) in pairs.items():
        key, padding = f"base_model.model.{paths[module]}", (0, rank - len(a))
        tensors[f"{key}.lora_A.weight"] = np.pad(a, (padding, (0, 0)))
        tensors[f"{key}.lora_B.weight"] = np.pad(b, ((0, 0), padding))
    targets = [paths[module] for module in pairs]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    _put(folder / "adapter_model.safetensors", save(tensors))
    _put(folder / "adapter_config.json", json.dumps(config).encode())


def _put(path: Path, data: bytes) -> None:
    """Writes a file atomically: vLLM may reread it at any time, and half a file would stop it."""
    unfinished = path.with_name(f"incoming-{uuid.uuid4().hex}")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
