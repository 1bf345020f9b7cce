"""The class's routed experts on our stacked layers, with each token's own adapter."""

from typing import Any

import torch
from torch import Tensor

from lorafleet_kernels.experts.reference import weighted_sum
from lorafleet_server.lora.expert_pairs import is_interleaved
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.layers.experts_linear import StackedLinear
from lorafleet_server.models.loading.weights import DenseWeight
from lorafleet_server.models.transformers.rows import Context


def matrices_of(module: Any) -> tuple[str, ...]:
    """The stacked weights of a module that follows transformers' experts interface, if it does."""
    if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def stacked_linear(modules: Modules, name: str, module: Any, weight: Tensor) -> StackedLinear:
    """The layer for one of `matrices_of`, given as [experts, outputs, inputs]."""
    gated = name.endswith("gate_up_proj")
    interleaved = gated and is_interleaved(module)
    weights = map(DenseWeight, weight)
    return StackedLinear(modules, name, weights, len(weight), gated=gated, interleaved=interleaved)


def run_experts(
    module: Any,
    up: StackedLinear,
    down: StackedLinear,
    context: Context,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The module's forward pass, as transformers' experts interface defines it.

    The products are ours. What lies between them is the class's own, so it may be anything.
    """
    adapters, chosen = context.rows.adapters(len(hidden_states)), top_k_index.flatten()
    experts = top_k_index.to(torch.int32).contiguous()

    def product(layer: StackedLinear, x: Tensor) -> Tensor:
        rows = x.to(layer.kernels.kernels.activation_dtype).contiguous()
        return layer(rows, experts, adapters).to(x.dtype)

    x = product(up, hidden_states)
    if module.has_gate and is_interleaved(module):
        x = x.unflatten(1, (2, -1)).mT.flatten(1)
    if module.has_bias:
        x += getattr(module, f"{matrices_of(module)[0]}_bias")[chosen]
    x = product(down, module._apply_gate(x) if module.has_gate else module.act_fn(x))
    if module.has_bias:
        x += module.down_proj_bias[chosen]
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, chosen)
    return weighted_sum(x, top_k_weights).to(hidden_states.dtype)
