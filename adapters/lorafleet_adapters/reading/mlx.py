"""mlx-lm's `adapter_config.json`, which has PEFT's file name and a schema of its own."""

import re
from collections.abc import Mapping
from typing import Any

from lorafleet_adapters.modules import EMBEDDING
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG


def is_mlx(saved: Mapping[str, Any]) -> bool:
    """Whether a config is mlx-lm's, and not PEFT's."""
    return "peft_type" not in saved and bool({"lora_parameters", "fine_tune_type"} & set(saved))


def as_peft(saved: Mapping[str, Any], base_layers: int) -> dict[str, Any]:
    """Translates the config into PEFT's. The fields that are dropped only describe training."""
    kind = saved.get("fine_tune_type") or ("dora" if saved.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        what = f"{CONFIG} has fine_tune_type {kind!r}: it is no adapter but a whole fine-tune"
        raise unsupported(what, "Fuse it with mlx_lm.fuse, and serve that as a base.")
    try:
        lora = saved["lora_parameters"]
        rank, scale, names = lora["rank"], lora["scale"], lora.get("keys")
        # It adapts the last layers, or all of them if the count is not positive.
        count = saved.get("num_layers", saved.get("lora_layers")) or 0
        layers = range(max(0, base_layers - count) if count > 0 else 0, base_layers)
        inside = "|".join(map(re.escape, names)) if names else ".*"
        if not (type(rank) is int and rank > 0 and type(scale) in (int, float)):
            raise ValueError(f"rank {rank!r}, scale {scale!r}")
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise invalid(
            f"{CONFIG} is MLX's, and needs a number as num_layers and as rank and scale in "
            f"lora_parameters ({error!r})."
        ) from error
    if kind == "dora" and EMBEDDING in inside:
        raise unsupported("MLX's DoRA on the embedding norms each token, unlike PEFT's")
    targets = rf"(.*\.)?layers\.({'|'.join(map(str, layers))})\.({inside})"
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": scale * rank,  # its scale is not divided by the rank
        "use_dora": kind == "dora",
        "target_modules": f"{targets}|{inside}" if names else targets,
        "ensure_weight_tying": True,  # in MLX, a tied head is the embedding's layer itself
        "base_model_name_or_path": saved.get("model"),
    }
