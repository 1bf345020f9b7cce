"""The forward pass: all of a step's tokens as one batch, whatever their requests and adapters."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.stack import LayerWeights, RunStack, Stack
from lorafleet_kernels.tables import KVCache
from lorafleet_server.models.families.config import (
    ATTENTION_NORM,
    FINAL_NORM,
    HEAD_NORMS,
    ModelConfig,
)
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.shard import Shard
from lorafleet_server.models.step import Adapters, OwnWeights, Step
from lorafleet_server.models.weights import BaseWeights, Product

_HEADROOM = 2.0**-6


class Decoder:
    shard: Shard | None = None  # on one rank of several, where `config` is that shard's

    def __init__(self, config: ModelConfig, folder: Path, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.weights = BaseWeights(config, self._open(folder), kernels)
        # An MLP that would overflow fp16 runs its last product on inputs made smaller by this.
        cramped = config.family.outgrows_float16 and kernels.activation_dtype == torch.float16
        self.down_factor = _HEADROOM if cramped else 1.0
        # transformers rounds the scale to the weights' dtype, and the models were trained so.
        self._embedding_scale = torch.tensor(config.hidden_size**0.5).to(kernels.dtype).item()
        self._stack = self._stack_layers()

    def forward(self, step: Step, caches: Sequence[KVCache]) -> Tensor:
        """Logits, as [sampled rows, vocabulary]. Tokens that a row's model lacks have -inf."""
        config, adapters = self.config, step.adapters
        residual, delta, done = self._embed(step.token_ids, adapters), None, 0
        if self._stack and not any(self._changes_layers(own) for _, own in adapters.own):
            done = config.layers - 1
            angles = [step.angles[kind] for kind in config.layer_types[:done]]
            delta = self._stack(residual, caches, angles, step.attention, adapters.lora)
        for number in range(done, config.layers):
            residual, delta = self._layer(number, residual, delta, step, caches[number])
        adapters = step.sampled_adapters
        return self._logits(self._add_norm(residual, delta, FINAL_NORM, adapters), adapters)

    def _layer(
        self, number: int, residual: Tensor, delta: Tensor | None, step: Step, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        config, kernels, adapters = self.config, self.kernels, step.adapters
        layer, name = self.weights.layers[number], f"layers.{number}."
        kind = config.layer_types[number]
        x = self._add_norm(residual, delta, name + ATTENTION_NORM, adapters)
        qkv = self._project(x, layer["qkv"], adapters)
        if config.family.head_norms:
            self._norm_heads(qkv, name, adapters)
        angles, interleaved = step.angles[kind], config.family.interleaved_rotary
        q = kernels.rotate_and_store(qkv, angles, interleaved, cache, step.attention)
        x = kernels.attention(q, cache, step.attention, config.attention[kind].scoring)
        if number == config.layers - 1:  # the other tokens have left their keys, and are done
            x, residual = x[step.sampled_rows], residual[step.sampled_rows]
            adapters = step.sampled_adapters
        delta = self._norm_output(self._project(x, layer["out"], adapters), name, 0, adapters)
        x = self._add_norm(residual, delta, name + config.family.mlp_norm, adapters)
        return residual, self._norm_output(self._mlp(x, layer, adapters), name, 1, adapters)

    def _stack_layers(self) -> RunStack | None:
        """All but the last, as one call. A shard cannot, since it sums with the others midway."""
        config, family, layers = self.config, self.config.family, self.weights.layers[:-1]
        split = any(len(product.layers) > 1 for layer in layers for product in layer.values())
        if self.shard or split or not layers:
            return None
        norms = (
            (ATTENTION_NORM, family.mlp_norm),
            family.output_norms,
            HEAD_NORMS if family.head_norms else (),
        )

        def weights_of(number: int) -> LayerWeights:
            gains, output_gains, head_gains = (
                [self.weights.gains[f"layers.{number}.{name}"] for name in names] for names in norms
            )
            products = [(one.layers[0], one.projection) for one in layers[number].values()]
            scoring = config.attention[config.layer_types[number]].scoring
            return LayerWeights(products, gains, output_gains, head_gains, scoring)

        shared = (config.heads, config.norm_eps, config.gelu, family.interleaved_rotary)
        return self.kernels.stack(Stack([*map(weights_of, range(len(layers)))], *shared))

    def _changes_layers(self, own: OwnWeights) -> bool:
        head = self.weights.head.projection.first_module
        return bool(own.gains.keys() - {FINAL_NORM} or own.rows.keys() - {head})

    def _open(self, folder: Path) -> Checkpoint:
        return Checkpoint(folder, self.config)

    def _embed(self, ids: Tensor, adapters: Adapters) -> Tensor:
        x = self.kernels.rows(self.weights.embedding, ids.clamp(max=self.config.vocab_size - 1))
        for tokens, own in adapters.own:
            if own.embedding:
                x[tokens] = own.embedding.apply(x[tokens], ids[tokens], self.kernels)
        return x.mul_(self._embedding_scale) if self.config.family.scaled_embedding else x

    def _mlp(self, x: Tensor, layer: dict[str, Product], adapters: Adapters) -> Tensor:
        gate_up = self._project(x, layer["gate_up"], adapters)
        x = self.kernels.gate(gate_up, self.config.gelu, self.down_factor)
        y = self._project(x, layer["down"], adapters)
        return y if self.down_factor == 1 else y.float() / self.down_factor

    def _logits(self, x: Tensor, adapters: Adapters) -> Tensor:
        vocabulary, cap = self.config.vocab_size, self.config.logit_cap
        widest = max([vocabulary, *(own.vocab_size for _, own in adapters.own)])
        logits = self._project(x, self.weights.head, adapters, widest - vocabulary).float()
        if cap:
            logits.div_(cap).tanh_().mul_(cap)
        sizes = [vocabulary] * len(logits)
        for tokens, own in adapters.own:
            sizes[tokens] = [own.vocab_size] * len(sizes[tokens])
        for row, size in enumerate(sizes):
            if size < widest:
                logits[row, size:] = -torch.inf
        return logits

    def _project(self, x: Tensor, product: Product, adapters: Adapters, more: int = 0) -> Tensor:
        """`more` columns are added for outputs that only adapters have."""
        if len(product.layers) == 1:
            y = self.kernels.project(x, product.layers[0], product.projection, adapters.lora)
        else:
            y = torch.cat([self.kernels.linear(x, layer) for layer in product.layers], dim=1)
            if adapters.lora is not None:
                self.kernels.add_lora(y, x, product.projection, adapters.lora)
        if more:
            y = functional.pad(y, (0, more))
        for tokens, own in adapters.own:
            for rows in own.rows.get(product.projection.first_module, ()):
                values = self.kernels.linear(x[tokens], rows.layer).add_(rows.bias)
                y[tokens].index_copy_(1, rows.columns, values)
        return y

    def _gain(self, norm: str, tokens: int, adapters: Adapters) -> Tensor:
        gain = self.weights.gains[norm]
        for run, own in adapters.own:
            if norm in own.gains:
                gain = gain if gain.dim() == 2 else gain.repeat(tokens, 1)
                gain[run] = own.gains[norm]
        return gain

    def _add_norm(
        self, residual: Tensor, delta: Tensor | None, norm: str, adapters: Adapters
    ) -> Tensor:
        gain = self._gain(norm, residual.shape[0], adapters)
        return self.kernels.add_norm(residual, delta, gain, self.config.norm_eps)

    def _norm_heads(self, qkv: Tensor, layer: str, adapters: Adapters) -> None:
        config = self.config
        spans = ((0, config.heads), (config.heads, config.kv_heads))
        for norm, (first, count) in zip(HEAD_NORMS, spans, strict=True):
            gain = self._gain(layer + norm, qkv.shape[0], adapters)
            self.kernels.norm_heads(qkv, first, count, gain, config.norm_eps)

    def _norm_output(self, y: Tensor, layer: str, which: int, adapters: Adapters) -> Tensor:
        """Of attention (0) or the MLP (1), in the families that have such norms."""
        if not (norms := self.config.family.output_norms):
            return y
        gain = self._gain(layer + norms[which], y.shape[0], adapters)
        return self.kernels.norm(y, gain, self.config.norm_eps)
