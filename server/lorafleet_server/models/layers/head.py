"""The language model's head: from hidden states to logits, at each adapter's vocabulary size."""

import itertools

import torch
from torch import Tensor

from lorafleet_adapters.modules import HEAD
from lorafleet_kernels.weights import PackedWeight
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.layers.linear import Linear
from lorafleet_server.models.loading.weights import LinearWeights


class Head:
    """Turns hidden states into logits.

    A tied head is given the embedding's packed weight. The logits are divided by `divisor`, and a
    `cap` then bounds them, by tanh.
    """

    def __init__(
        self,
        modules: Modules,
        weights: LinearWeights | PackedWeight,
        cap: float = 0.0,
        divisor: float = 1.0,
    ) -> None:
        self.linear = Linear(modules, {HEAD: weights})
        self._vocab_size = self.linear.projection.widths[0]
        self._cap = cap
        self._divisor = divisor

    def __call__(self, hidden: Tensor, adapters: AdapterBatch) -> Tensor:
        """Logits in fp32. A token that a row's model lacks has -inf."""
        logits = self.project(hidden, adapters).float()
        if self._divisor != 1:
            logits.div_(self._divisor)
        if self._cap:
            logits.div_(self._cap).tanh_().mul_(self._cap)
        return self.mask(logits, adapters)

    def project(self, hidden: Tensor, adapters: AdapterBatch) -> Tensor:
        """The plain product, as wide as the largest vocabulary in the batch."""
        widest = max([self._vocab_size, *(b.vocab_size or 0 for _, b in adapters.overriding)])
        return self.linear(hidden, adapters, widest - self._vocab_size)

    def mask(self, logits: Tensor, adapters: AdapterBatch) -> Tensor:
        """Rules out, in place, the tokens beyond each row's own vocabulary."""
        sizes, end = [self._vocab_size] * len(logits), 0
        for tokens, binding in adapters.overriding:
            sizes[tokens] = [binding.vocab_size or self._vocab_size] * len(sizes[tokens])
        for size, rows in itertools.groupby(sizes):
            start, end = end, end + len(list(rows))
            if size < logits.shape[1]:
                logits[start:end, size:] = -torch.inf
        return logits
