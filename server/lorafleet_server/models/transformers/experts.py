"""Routed experts on packed weights, with each token's own adapter."""

import itertools
from typing import Any

import torch
from torch import Tensor

from lorafleet_adapters.artifact import REPLACE
from lorafleet_server.lora.modules import ModuleLayout, Modules, Room, SavedModule
from lorafleet_server.models.layers.linear import pack
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights
from lorafleet_server.models.transformers.parameters import (
    WeightOverride,
    bind_low_rank,
    measure_low_rank,
)
from lorafleet_server.models.transformers.rows import Context


def matrices_of(module: Any) -> tuple[str, ...]:
    """The stacked weights of a module that follows transformers' experts interface, if it does."""
    if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Routing:
    """Which expert each row goes to. A token has one row for each expert that it chose."""

    def __init__(self, chosen: Tensor) -> None:
        self.per_token = chosen.shape[1]
        self.experts = chosen.flatten()
        in_order, self.order = self.experts.sort()
        used, counts = in_order.unique_consecutive(return_counts=True)
        ends = [0, *itertools.accumulate(counts.tolist())]
        self.runs = dict(zip(used.tolist(), map(slice, ends, ends[1:]), strict=True))


class StackedLinear:
    """One matrix for each expert, given as [experts, outputs, inputs]."""

    def __init__(self, modules: Modules, name: str, weight: Tensor, context: Context) -> None:
        self._name = name
        self._kernels = modules.kernels
        self._context = context
        self._weights = [pack(modules, LinearWeights(DenseWeight(one))) for one in weight]
        modules.by_name[name] = self

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        in_order = x[routing.order].to(self._kernels.activation_dtype)
        products = [
            self._kernels.linear(in_order[rows], self._weights[expert])
            for expert, rows in routing.runs.items()
        ]
        y = x.new_empty(len(x), self._weights[0].out_features)
        y[routing.order] = torch.cat(products).to(x.dtype)
        adapters = self._context.rows.adapters(len(x) // routing.per_token)
        for tokens, override in adapters.overrides(self._name):
            rows = slice(tokens.start * routing.per_token, tokens.stop * routing.per_token)
            _apply(override, y[rows], x[rows], routing.experts[rows])
        return y

    def measure(self, saved: SavedModule) -> ModuleLayout:
        kernels, sizes = self._kernels, measure_low_rank(saved, self._kernels)
        if (replace := saved.parts.get(REPLACE)) is not None and not all(
            kernels.unpack(held, slice(None)).equal(new.to(kernels.device, kernels.dtype).float())
            for held, new in zip(self._weights, replace, strict=True)
        ):
            sizes[REPLACE] = replace.numel() * kernels.dtype.itemsize
        return ModuleLayout(sizes)

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> WeightOverride:
        override = WeightOverride(low_rank=bind_low_rank(saved, room, self._kernels))
        if REPLACE in layout.sizes:
            override.replace = room.put(REPLACE, saved.parts[REPLACE], self._kernels.dtype)
        return override


def _apply(override: WeightOverride, y: Tensor, x: Tensor, experts: Tensor) -> None:
    """Makes the base's outputs into one adapter's, in place."""
    used, places = experts.unique(return_inverse=True)
    if override.replace is not None:
        for expert in used.tolist():
            y[experts == expert] = x[experts == expert] @ override.replace[expert].to(x.dtype).T
    if override.low_rank:
        # Every row meets every expert that is in use, and all but its own are then zeroed.
        a, b, scale = override.low_rank
        low = (x @ a[used].flatten(0, 1).to(x.dtype).T).view(len(x), len(used), -1)
        is_own = places[:, None] == torch.arange(len(used), device=x.device)
        low = torch.where(is_own[..., None], low, 0).flatten(1)
        y.addmm_(low, b[used].mT.flatten(0, 1).to(x.dtype), alpha=scale)


def run_experts(
    module: Any,
    up: StackedLinear,
    down: StackedLinear,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The module's forward pass, as transformers' experts interface defines it."""
    routing = Routing(top_k_index)
    x = up(hidden_states.repeat_interleave(routing.per_token, dim=0), routing)
    if module.has_bias:
        x += getattr(module, f"{matrices_of(module)[0]}_bias")[routing.experts]
    x = down(module._apply_gate(x) if module.has_gate else module.act_fn(x), routing)
    if module.has_bias:
        x += module.down_proj_bias[routing.experts]
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, routing.experts)
    weighted = x.view(len(hidden_states), routing.per_token, -1) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
