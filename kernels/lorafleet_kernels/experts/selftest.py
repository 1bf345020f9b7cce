"""Compares a backend's experts with the reference on random inputs, at start-up and in tests."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lorafleet_kernels.experts.interface import (
    NO_ADAPTER,
    NO_DIRECTORY,
    NO_PAIR,
    Choice,
    ExpertKernels,
    ExpertLora,
    Gating,
    Routing,
)
from lorafleet_kernels.experts.reference import ReferenceExperts, weighted_sum
from lorafleet_kernels.selftest import KernelMismatch, compare
from lorafleet_kernels.tables import MATRIX_ALIGNMENT, LoraWeights, Projection
from lorafleet_kernels.weights import Matrix

ROUTINGS = (
    Routing(3),
    Routing(2, renormalise=False),
    Routing(3, sigmoid=True, groups=4, top_groups=2, scale=2.5),
)
GATINGS = (Gating(), Gating(gelu=True), Gating(alpha=1.702, limit=1.5, offset=1.0, factor=0.5))
# For each adapter: its rank in the gate, up and down, and how its experts share their factors.
_ADAPTERS = (((3, 3, 1), "own"), ((0, 40, 8), "some"), ((8, 0, 2), "a"), ((2, 5, 0), "both"))


class ExpertsSelfTest:
    """Checks one backend's operations. Each check raises `KernelMismatch` if it fails."""

    def __init__(self, ours: ExpertKernels) -> None:
        self.ours = ours
        self._kernels = ours.kernels
        self._reference = ReferenceExperts(ours.kernels)
        self._generator = torch.Generator().manual_seed(0)

    def run(self) -> None:
        """The start-up checks, on awkward sizes."""
        for rule in ROUTINGS:
            self.route(3, 20, rule)
        for tokens, gating in zip((1, 6, 23), GATINGS, strict=True):
            self.mix(tokens, experts=5, top_k=2, hidden=72, inner=19, gating=gating)

    def route(self, tokens: int, experts: int, rule: Routing) -> None:
        # Distinct in every dtype, since a tie may go either way.
        logits = (self._random(tokens, experts).float().argsort(1) - experts // 2) / 8
        logits = logits.to(self._kernels.activation_dtype)
        biases = [self._random(*shape).float() / 8 for shape in ([experts], [tokens, experts])]
        for bias in biases if rule.sigmoid else [None]:
            ours, plain = (
                torch.zeros(logits.shape, device=logits.device).scatter(1, chosen.long(), weights)
                for chosen, weights in (
                    backend.route(logits, rule, bias) for backend in (self.ours, self._reference)
                )
            )
            compare("the experts' weights differ from the reference", ours, plain, torch.float32)
        chosen = self.ours.route(torch.full_like(logits, torch.nan), rule).experts
        if not ((chosen >= 0) & (chosen < experts)).all():
            raise KernelMismatch("logits that are NaN choose experts that do not exist")

    def mix(
        self,
        tokens: int,
        experts: int,
        top_k: int,
        hidden: int,
        inner: int,
        gating: Gating = GATINGS[0],
        stored: Callable[[Tensor], Matrix] = lambda values: values,
    ) -> None:
        """Checks `project` and `gate` too. `stored` gives a matrix in the format to be checked."""
        kernels, dtype = self._kernels, self._kernels.activation_dtype
        shapes = ((Projection(0, (inner, inner)), hidden), (Projection(2, (hidden,)), inner))
        stacks = []
        for projection, inputs in shapes:
            outputs = sum(projection.widths)
            weights = [
                kernels.pack(
                    stored(self._random(outputs, inputs) * inputs**-0.5),
                    self._random(outputs) if gating.offset else None,
                )
                for _ in range(experts)
            ]
            stacks.append([one.stack(weights, projection) for one in (self.ours, self._reference)])
        (gate_up, plain_gate_up), (down, plain_down) = stacks
        # The first and the last are another rank's.
        chosen = self._random(tokens, experts + 2).float().topk(top_k).indices.int() - 1
        chosen[0] = torch.arange(top_k)
        choice = Choice(chosen, self._random(tokens, top_k).float())
        x = self._random(tokens, hidden)
        modules = ((inner, hidden), (inner, hidden), (hidden, inner))
        for lora in (None, self.lora(tokens, experts, modules)):
            wide = self._reference.project(x, plain_gate_up, chosen, lora)
            narrow = self._reference.gate(wide, gating)
            pairs = {
                "first product": (self.ours.project(x, gate_up, chosen, lora), wide),
                "gate": (self.ours.gate(wide, gating), narrow),
                "second product": (
                    self.ours.project(narrow, down, chosen, lora),
                    self._reference.project(narrow, plain_down, chosen, lora),
                ),
            }
            for what, (ours, plain) in pairs.items():
                compare(f"the experts' {what} differs from the reference", ours, plain, dtype)
            # By our own steps, since a product that rounds its inputs magnifies any difference.
            narrow = self.ours.gate(self.ours.project(x, gate_up, chosen, lora), gating)
            plain = weighted_sum(self.ours.project(narrow, down, chosen, lora), choice.weights)
            ours = self.ours.mix(x, gate_up, down, gating, choice, lora)
            compare("the experts' sum differs from that of their steps", ours, plain, dtype)

    def lora(self, tokens: int, experts: int, modules: Sequence[tuple[int, int]]) -> ExpertLora:
        """Adapters of every kind on three modules of [outputs, inputs], for runs of tokens."""
        dtype, device = self._kernels.dtype, self._kernels.device
        pieces: list[Tensor] = []

        def put(tensor: Tensor) -> int:
            offset, flat = sum(map(len, pieces)), tensor.to(device).flatten().view(dtype)
            pieces.extend([flat, flat.new_zeros(-len(flat) % MATRIX_ALIGNMENT)])
            return offset

        places = []
        for ranks, sharing in _ADAPTERS:
            directory = torch.arange(experts, dtype=torch.int32)[:, None].repeat(1, 2)
            if sharing == "some":
                directory = torch.where(directory % 2 == 1, directory // 2, NO_PAIR)
            if sharing == "a":
                directory[:, 0] = 0
            at = NO_DIRECTORY if sharing == "both" else put(directory) * dtype.itemsize // 4
            for rank, (outputs, inputs) in zip(ranks, modules, strict=True):
                a = put((self._random(experts, rank, inputs) * inputs**-0.5).to(dtype))
                places.append([a, put(self._random(experts, rank, outputs).to(dtype)), rank, at])
        weights = LoraWeights(
            torch.cat(pieces),
            torch.tensor(places, device=device).view(len(_ADAPTERS), len(modules), 4),
            (0.2 + self._random(len(_ADAPTERS), len(modules)).float() / 16),
        )
        # One token each, and then one adapter's long run.
        slots = torch.tensor([0, NO_ADAPTER, 2, 3, *[1] * tokens][:tokens], dtype=torch.int32)
        return ExpertLora(weights, slots.to(device), max(max(ranks) for ranks, _ in _ADAPTERS))

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self._kernels.device, self._kernels.activation_dtype)
