"""The numbers that the decoder needs. Plain data, which crosses between processes."""

from dataclasses import dataclass, replace

from lorafleet_kernels.selftest import AttentionShape
from lorafleet_server.models.cuts import WHOLE, Cut, Share
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.plans import AttentionPlan, BlockPlan, Plan
from lorafleet_server.models.layers.layer_inputs import LayerInputs
from lorafleet_server.models.spec import ModelSpec

FINAL_NORM = "norm"


@dataclass(frozen=True)
class DecoderConfig:
    """A model of a native family, in numbers."""

    family: Family
    described: ModelSpec  # as the config has it, whereas `spec()` follows `tied_head`
    blocks: tuple[BlockPlan, ...]
    hidden_size: int
    norm_eps: float
    embedding_multiplier: float
    logit_divisor: float
    logit_cap: float
    tied_head: bool
    layer_inputs: Plan[LayerInputs] | None
    placeholders: tuple[int, ...]  # tokens, such as an image's, that are embedded as `pad_token`
    pad_token: int | None
    quantisation: str | None  # a key of `quantised.FORMATS`

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def vocab_size(self) -> int:
        return self.described.vocab_size

    @property
    def attentions(self) -> list[AttentionPlan]:
        """The plans of those mixers that are attention."""
        return [block.mixer for block in self.blocks if isinstance(block.mixer, AttentionPlan)]

    def attention_shapes(self, share: Share = WHOLE) -> list[AttentionShape]:
        """The shapes that a rank's kernels must pass their self-test on."""
        return list(dict.fromkeys(plan.shape(share) for plan in self.attentions))

    def cuts(self, share: Share) -> dict[str, Cut]:
        """A rank's part of each module that is not whole on every rank, by canonical name."""
        return {
            f"layers.{depth}.{name}": cut
            for depth, block in enumerate(self.blocks)
            for name, cut in block.cuts(share).items()
        }

    def linears(self) -> dict[str, list[int]]:
        """[outputs, inputs] by canonical name."""
        return self.described.linears

    def norms(self) -> dict[str, list[int]]:
        """Each norm, and the shape of its weight."""
        others = self.described.other_weights
        return {name: shape for name, shape in others.items() if len(shape) == 1}

    def shapes(self) -> dict[str, list[int]]:
        """The shape of every module's weight, and of every other parameter."""
        return self.described.shapes()

    def spec(self) -> ModelSpec:
        """What the engine and validation know of this model."""
        return replace(self.described, tied_head=self.tied_head)
