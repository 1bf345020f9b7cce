"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from lorafleet_server.models.config import ModelConfig


def rotary_table(config: ModelConfig, positions: int) -> Tensor:
    """fp32 [positions, head_dim]: the cosines, then the sines."""
    settings = config.rotary
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    frequencies = 1.0 / settings["rope_theta"] ** exponents
    if settings["rope_type"] == "linear":
        frequencies /= settings["factor"]
    elif settings["rope_type"] == "llama3":
        # Slow waves are stretched, fast ones are kept, and those between are blended.
        turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * kept + frequencies / settings["factor"] * (1 - kept)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
