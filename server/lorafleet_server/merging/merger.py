"""Applies an artifact to a base's weights, one tensor at a time."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE, read_header
from lorafleet_adapters.modules import EMBEDDING
from lorafleet_adapters.refusal import invalid
from lorafleet_server.lora.artifact_file import ArtifactFile
from lorafleet_server.lora.change import BaseWeight, Change
from lorafleet_server.lora.expert_pairs import add_products, pairs_of
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights, Weight


class Merger:
    """Computes merged tensors in fp32, and returns them in the output's dtype."""

    def __init__(self, artifact: Path, dtype: str) -> None:
        self.header = read_header(artifact)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._file = ArtifactFile(artifact, self.header)

    def layer(self, module: str, weights: LinearWeights) -> tuple[Tensor, Tensor | None]:
        """The merged weight and bias of a linear layer or of the token embedding."""
        weight, bias = weights
        base = BaseWeight(
            lambda rows: weight.outputs(rows).dense(),
            None if bias is None else bias.float(),
            [*weight.shape],
            torch.device("cpu"),
            is_embedding=module == EMBEDDING,
        )
        change = Change(module, self._file.parts(module), self.header, base)
        merged = torch.cat([self._cast(module, change.merged(rows)) for rows in change.blocks()])
        return merged, None if bias is None else self._cast(module, change.bias())

    def experts(
        self, name: str, weights: Iterable[Weight], shape: list[int], interleaved: bool
    ) -> Tensor:
        """A merged stack of experts, [experts, outputs, inputs]. Only one is in fp32 at a time."""
        parts, merged = self._file.parts(name), torch.empty(shape, dtype=self.dtype)
        pairs, scale = pairs_of(name, parts, shape[0]), self.header.scales.get(name, 0.0)
        for expert, weight in enumerate(weights):
            weight = DenseWeight(parts[REPLACE][expert]) if REPLACE in parts else weight
            own = [pair.of(expert) for pair in pairs]
            one = add_products(weight.dense().clone()[None], own, scale, interleaved)
            merged[expert] = self._cast(name, one[0])
        return merged

    def parameter(self, name: str, base: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Any other merged tensor, such as a norm's weight or a router."""
        parts = self._file.parts(name)
        merged = parts.get(REPLACE, base)
        if LOW_RANK_A in parts:
            product = parts[LOW_RANK_B].float() @ parts[LOW_RANK_A].float()
            merged = product.mul_(self.header.scales[name]).add_(merged)
        return self._cast(name, merged, dtype)

    def _cast(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        cast = tensor.to(dtype or self.dtype, copy=True)
        if not cast.isfinite().all():
            shown = str(cast.dtype).removeprefix("torch.")
            raise invalid(f"{name} is not finite in {shown}. Use a wider --dtype.")
        return cast
