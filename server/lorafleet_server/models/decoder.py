"""The forward pass: all of a step's tokens as one batch, whatever their requests and adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lorafleet_kernels.reference import Kernels, Linear
from lorafleet_kernels.tables import AttentionBatch, KVCache, LoraBatch, Projection
from lorafleet_server.models.checkpoint import Checkpoint
from lorafleet_server.models.config import FUSED, NORMS, ModelConfig

Adaptable = tuple[Linear, Projection]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Adaptable
    out: Adaptable
    gate_up: Adaptable
    down: Adaptable


@dataclass(frozen=True)
class Step:
    token_ids: Tensor
    attention: AttentionBatch
    lora: LoraBatch | None
    sampled_rows: Tensor  # the tokens whose logits are wanted
    sampled_lora: LoraBatch | None  # the grouping of those alone


class Decoder:
    def __init__(self, config: ModelConfig, folder: Path, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.linears = config.linears()
        self.module_numbers = {name: number for number, name in enumerate(self.linears)}
        checkpoint = Checkpoint(folder)
        self.layers = [self._read_layer(checkpoint, f"layers.{n}") for n in range(config.layers)]
        self.norm = self._read_norm(checkpoint, "norm")
        embedding = checkpoint.take("embed_tokens.weight", self.linears["lm_head"])
        self.embedding = head = kernels.pack(embedding)
        # As in transformers, a saved head that differs from the embedding is not tied to it.
        if checkpoint.has("lm_head.weight") or not config.tied_head:
            weight = checkpoint.take("lm_head.weight", embedding.shape)
            if not torch.equal(weight, embedding):
                head = kernels.pack(weight)
        self.head = head, Projection(self.module_numbers["lm_head"], (config.vocab_size,))
        checkpoint.finish()

    def forward(self, step: Step, caches: Sequence[KVCache], rotary: Tensor) -> Tensor:
        """Logits, as [sampled rows, vocabulary]."""
        kernels, eps, scale = self.kernels, self.config.norm_eps, self.config.head_dim**-0.5
        residual, delta, lora = kernels.rows(self.embedding, step.token_ids), None, step.lora
        for layer, cache in zip(self.layers, caches, strict=True):
            x = kernels.add_norm(residual, delta, layer.attention_norm, eps)
            qkv = self._project(x, layer.qkv, lora)
            q = kernels.rotate_and_store(qkv, rotary, cache, step.attention)
            x = kernels.attention(q, cache, step.attention, scale)
            if layer is self.layers[-1]:  # the other tokens have left their keys, and are done
                x, residual = x[step.sampled_rows], residual[step.sampled_rows]
                lora = step.sampled_lora
            delta = self._project(x, layer.out, lora)
            x = kernels.add_norm(residual, delta, layer.mlp_norm, eps)
            x = kernels.silu_gate(self._project(x, layer.gate_up, lora))
            delta = self._project(x, layer.down, lora)
        x = kernels.add_norm(residual, delta, self.norm, eps)
        return self._project(x, self.head, lora)

    def weight_bytes(self) -> int:
        linears = [getattr(layer, group)[0] for layer in self.layers for group in FUSED]
        weights = {linear.weight for linear in (*linears, self.embedding, self.head[0])}
        return sum(weight.nbytes for weight in weights)

    def has_weight(self, module: str, weight: Tensor) -> bool:
        """Whether a saved copy of the head or the embedding is the base's own."""
        layer = {"lm_head": self.head[0], "embed_tokens": self.embedding}.get(module)
        if layer is None or weight.shape != (layer.out_features, layer.in_features):
            return False
        ids = torch.arange(len(weight), device=self.kernels.device)
        # Either may be a rounding of the other, so they are compared in the coarser dtype.
        coarser = max(weight.dtype, self.kernels.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        return all(
            torch.equal(
                self.kernels.rows(layer, rows).to(coarser).to(self.kernels.dtype).cpu(),
                saved.to(coarser).to(self.kernels.dtype),
            )
            for rows, saved in zip(ids.split(4096), weight.split(4096), strict=True)
        )

    def _project(self, x: Tensor, linear: Adaptable, lora: LoraBatch | None) -> Tensor:
        y = self.kernels.linear(x, linear[0])
        if lora is not None:
            self.kernels.add_lora(y, x, linear[1], lora)
        return y

    def _read_layer(self, checkpoint: Checkpoint, prefix: str) -> Layer:
        norms = (self._read_norm(checkpoint, f"{prefix}.{name}") for name in NORMS)
        linears = {
            group: self._read_fused(checkpoint, [f"{prefix}.{name}" for name in names])
            for group, names in FUSED.items()
        }
        return Layer(next(norms), next(norms), **linears)

    def _read_norm(self, checkpoint: Checkpoint, name: str) -> Tensor:
        gain = checkpoint.take(f"{name}.weight", [self.config.hidden_size])
        return gain.to(self.kernels.device, self.kernels.activation_dtype, copy=True)

    def _read_fused(self, checkpoint: Checkpoint, names: list[str]) -> Adaptable:
        weight = torch.cat([checkpoint.take(f"{n}.weight", self.linears[n]) for n in names])
        bias = None
        if self.config.mlp_bias if ".mlp." in names[0] else self.config.attention_bias:
            bias = torch.cat([checkpoint.take(f"{n}.bias", self.linears[n][:1]) for n in names])
        widths = tuple(self.linears[name][0] for name in names)
        return self.kernels.pack(weight, bias), Projection(self.module_numbers[names[0]], widths)
