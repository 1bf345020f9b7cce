"""The plans of a router, of routed experts, and of the feed-forward part that they make up."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lorafleet_kernels.experts.interface import Gating, Routing
from lorafleet_server.models.cuts import Cut, Indivisible, Share
from lorafleet_server.models.families.plans import MlpPlan
from lorafleet_server.models.layers.experts import Experts, Mixture
from lorafleet_server.models.layers.experts_linear import StackedLinear
from lorafleet_server.models.layers.router import Router
from lorafleet_server.models.spec import ModelError

if TYPE_CHECKING:
    from lorafleet_server.models.families.build import Builder


@dataclass(frozen=True)
class RouterPlan:
    """A router among `experts` experts. It is whole on every rank."""

    experts: int
    rule: Routing
    name: str = "mlp.gate"
    bias: str | None = None  # the parameter that is added to the logits
    correction: str | None = None  # the one that is added to the scores, for choosing only

    def __post_init__(self) -> None:
        rule, (each, spare) = self.rule, divmod(self.experts, max(1, self.rule.groups))
        if rule.groups != 1 and (spare or each < 2 or not 0 < rule.top_groups <= rule.groups):
            raise ModelError(
                f"its {self.experts} experts do not make {rule.groups} equal groups of two or "
                f"more, from which to choose {rule.top_groups}."
            )
        if not 0 < rule.top_k <= each * rule.top_groups:
            raise ModelError(f"a token takes {rule.top_k} of {each * rule.top_groups} experts.")

    def build(self, builder: "Builder") -> Router:
        path = builder.prefix + self.name
        bias, correction = (
            builder.parameter(f"{self.name}.{name}") if name else None
            for name in (self.bias, self.correction)
        )
        weights = builder.checkpoint.linear(path)
        return Router(builder.modules, path, weights, self.rule, bias, correction)


@dataclass(frozen=True)
class ExpertsPlan:
    """Routed experts. Ranks share them out whole, so no matrix is cut."""

    count: int
    gating: Gating
    name: str = "mlp.experts"
    interleaved: bool = False  # whether gate and up alternate

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        if self.count < share.size:
            raise Indivisible(f"its {self.count} experts are too few for {share.size} ranks.")
        return {}

    def build(self, builder: "Builder", summed: bool = True) -> Experts:
        """If it is not `summed`, its caller must add up the ranks' results."""
        gate_up = self._stacked(builder, "gate_up_proj", gated=True, interleaved=self.interleaved)
        down = self._stacked(builder, "down_proj", input_scale=builder.headroom)
        experts = Experts(gate_up, down, replace(self.gating, factor=builder.headroom))
        if summed and builder.shard:
            builder.summed.append(experts)
        return experts

    def _stacked(self, builder: "Builder", name: str, **options: Any) -> StackedLinear:
        path, checkpoint, share = (
            f"{builder.prefix}{self.name}.{name}",
            builder.checkpoint,
            builder.share,
        )
        held = range(*(rank * self.count // share.size for rank in (share.rank, share.rank + 1)))
        has_bias = f"{path}_bias" in builder.config.described.parameters
        bias = checkpoint.plain(f"{path}_bias") if has_bias else None
        weights = checkpoint.experts(path)
        return StackedLinear(builder.modules, path, weights, self.count, bias, held, **options)


@dataclass(frozen=True)
class MixturePlan:
    """A feed-forward part of routed experts, and perhaps a shared one."""

    router: RouterPlan
    experts: ExpertsPlan
    shared: MlpPlan | None = None
    shared_gate: str | None = None  # the linear whose sigmoid scales the shared expert

    @classmethod
    def of(cls, count: int, rule: Routing, gelu: bool) -> "MixturePlan":
        """The usual one: `mlp.gate` and `mlp.experts`, and no shared expert."""
        return cls(RouterPlan(count, rule), ExpertsPlan(count, Gating(gelu)))

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        return {**self.experts.cuts(share), **(self.shared.cuts(share) if self.shared else {})}

    def build(self, builder: "Builder") -> Mixture:
        mixture = Mixture(
            self.router.build(builder),
            self.experts.build(builder, summed=False),
            self.shared.build(builder, summed=False) if self.shared else None,
            builder.linear(self.shared_gate) if self.shared_gate else None,
        )
        if builder.shard:
            builder.summed.append(mixture)
        return mixture
