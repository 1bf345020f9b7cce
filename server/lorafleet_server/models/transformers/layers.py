"""Puts our layers in place of the class's linears, embedding, head and experts.

Each weight is packed and its original dropped in turn, so the model is never held twice.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.weights import PackedWeight
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.layers.embedding import Embedding
from lorafleet_server.models.layers.experts_linear import StackedLinear
from lorafleet_server.models.layers.head import Head
from lorafleet_server.models.layers.linear import Linear, pack
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights
from lorafleet_server.models.transformers.experts import matrices_of, run_experts, stacked_linear
from lorafleet_server.models.transformers.parameters import (
    AdaptedParameter,
    Holder,
    compute_on_read,
)
from lorafleet_server.models.transformers.rows import Context, wrap_forward
from lorafleet_server.models.transformers.splitting import ByAdapter, divisible_caller
from lorafleet_server.models.transformers.trace import Trace

_LARGE = 1 << 22  # elements; a larger tensor is not held in a wider dtype than the model's


class Layers:
    """Makes every weight of a model adaptable, and finds the modules that must run by adapter."""

    def __init__(
        self,
        model: Any,
        holders: Sequence[Holder],
        trace: Trace,
        modules: Modules,
        context: Context,
    ) -> None:
        self.head: Head | None = None  # unless the class's own computes more than a product
        self.by_adapter: dict[nn.Module, ByAdapter] = {}
        self._modules = modules
        self._kernels = modules.kernels
        self._trace = trace
        self._context = context
        self._packed: dict[int, PackedWeight] = {}  # by the original's id, for tied weights
        self._ids = {holder.name: id(holder.held()) for holder in holders}
        self._owners: dict[int, set[nn.Module]] = defaultdict(set)
        for holder in holders:
            self._owners[id(holder.held())].add(holder.module)
        self._stacked: dict[tuple[nn.Module, str], StackedLinear] = {}
        for holder in sorted(holders, key=lambda holder: holder.name != EMBEDDING):
            if not self._replace(holder):
                self._keep(holder)
        for tensor in (*model.parameters(), *model.buffers()):
            if not is_placeholder(tensor):
                widen = tensor.dtype == self._kernels.dtype and tensor.numel() <= _LARGE
                dtype = self._kernels.activation_dtype if widen else tensor.dtype
                # A copy, since any view of a checkpoint's file would keep all of it mapped.
                tensor.data = tensor.data.to(dtype, copy=True)

    def _replace(self, holder: Holder) -> bool:
        """Packs the weight if nothing reads it but the product or lookup that we can do."""
        module, tensor = holder.module, self._ids[holder.name]
        others = self._trace.readers[tensor] - self._owners[tensor]
        others |= self._trace.readers[id(holder.held("bias"))] - {module}
        if others or holder.held().dtype != self._kernels.dtype:
            return False
        if holder.name == EMBEDDING and isinstance(module, nn.Embedding):
            self._replace_embedding(holder)
            return True
        if holder.is_linear and (dtype := _output_dtype(holder)):
            self._replace_linear(holder, None if dtype == self._kernels.dtype else dtype)
        elif holder.attribute in matrices_of(module):
            self._replace_experts(holder)
        else:
            return False
        self._drop(holder)
        if not self._trace.modules[module].has_row_for_each_token:
            self._split(module).always = True
        return True

    def _replace_linear(self, holder: Holder, dtype: torch.dtype | None) -> None:
        weight, bias = holder.oriented(holder.held().data).contiguous(), holder.held("bias")
        tied = self._packed.get(self._ids[holder.name]) if bias is None else None
        weights: dict[str, LinearWeights | PackedWeight] = {}
        end = 0
        for name, count in holder.parts.items():
            rows = slice(end, end := end + count)
            own = LinearWeights(
                DenseWeight(weight[rows]), None if bias is None else bias.data[rows]
            )
            weights[name] = tied or own
        if holder.name == HEAD:
            # Some heads, such as GPT-2's, take inputs so large that int8 would drown the logits.
            self.head = Head(self._modules, tied or pack(self._modules, own, exact=True))
            layer: Any = self.head.project
        else:
            layer = Linear(self._modules, weights)
        context, activations = self._context, self._kernels.activation_dtype

        def forward(x: Tensor) -> Tensor:
            rows = x.reshape(-1, x.shape[-1]).to(activations).contiguous()
            y: Tensor = layer(rows, context.rows.adapters(rows.shape[0]))
            return y.view(*x.shape[:-1], y.shape[1]).to(dtype or x.dtype)

        holder.module.forward = forward

    def _replace_embedding(self, holder: Holder) -> None:
        """A subclass may scale or norm its rows, so it still runs, on a table of just those."""
        layer = Embedding(self._modules, EMBEDDING, holder.held().data, exact=True)
        self._packed[self._ids[EMBEDDING]] = layer.weight
        module, context, dtype = holder.module, self._context, self._kernels.activation_dtype
        module.padding_idx = None
        self._drop(holder)

        def look_up(forward: Any, ids: Tensor) -> Any:
            rows = layer(ids.flatten(), context.rows.adapters(ids.numel())).to(dtype)
            compute_on_read(module, "weight", lambda: rows)
            try:
                return forward(torch.arange(len(rows), device=ids.device).view(ids.shape))
            finally:
                compute_on_read(module, "weight", None)

        wrap_forward(module, look_up)

    def _replace_experts(self, holder: Holder) -> None:
        module, weight = holder.module, holder.oriented(holder.held().data)
        layer = stacked_linear(self._modules, holder.name, module, weight)
        self._stacked[module, holder.attribute] = layer
        up, down = (self._stacked.get((module, attribute)) for attribute in matrices_of(module))
        if up and down:
            module.forward = functools.partial(run_experts, module, up, down, self._context)

    def _drop(self, holder: Holder) -> None:
        """Leaves a placeholder of the weight's shape. It is NaN, so that any use of it shows."""
        nan = holder.held().new_full((), torch.nan, dtype=self._kernels.activation_dtype)
        placeholder = nn.Parameter(nan.expand(holder.held().shape), requires_grad=False)
        holder.module._parameters[holder.attribute] = placeholder

    def _keep(self, holder: Holder) -> None:
        """Leaves the weight to the class. Whatever reads it must then run adapter by adapter."""
        module, tensor, dtype = holder.module, self._ids[holder.name], holder.held().dtype
        if dtype == self._kernels.dtype:
            dtype = self._kernels.activation_dtype
        if isinstance(module, nn.Embedding) and holder.held().numel() > _LARGE:
            # Only the rows that are looked up are widened.
            wrap_forward(module, functools.partial(_with_result_as, dtype))
            dtype = holder.held().dtype
        parameter = AdaptedParameter(holder, dtype, self._context, self._kernels)
        self._modules.by_name[holder.name] = parameter
        lookers = self._trace.lookers[tensor] - self._owners[tensor]
        for reader in (module, *lookers, *self._trace.lookers[id(holder.held("bias"))]):
            self._split(reader).reads.add(holder.name)

    def _split(self, module: nn.Module) -> ByAdapter:
        caller = divisible_caller(self._trace, module)
        split = ByAdapter(self._context, self._trace.modules[caller])
        return self.by_adapter.setdefault(caller, split)


def is_placeholder(tensor: Tensor) -> bool:
    """Whether it is what `Layers` left of a packed weight: one value, repeated without memory."""
    return 0 in tensor.stride()


def _with_result_as(dtype: torch.dtype, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs).to(dtype)


def _output_dtype(holder: Holder) -> torch.dtype | None:
    """The dtype that a linear gives, or None for a subclass that computes more than its product."""
    module, weight = holder.module, holder.held()
    if type(module) in (nn.Linear, Conv1D):
        return weight.dtype  # type: ignore[no-any-return]
    x = torch.randn(1, 2, weight.shape[1], generator=torch.Generator().manual_seed(0))
    x = (100 * x).to(weight)
    expected = functional.linear(x, weight, module.bias).float()
    try:
        y = module(x)
        is_same = y.shape == expected.shape and (y - expected).norm() < 0.01 * expected.norm()
    except Exception:  # it takes or gives something else
        return None
    return y.dtype if is_same else None
