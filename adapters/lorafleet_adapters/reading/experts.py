"""LoRA on the stacked experts of a mixture: PEFT's layout is unpacked, and others are refused."""

from collections.abc import Mapping

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.reading import fields
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.tensors import USE_ITS_CONFIG, ModuleTensors
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG

# Earlier releases exchanged the inputs and outputs of most experts' matrices.
_FIRST_PEFT_WITH_THIS_LAYOUT = (0, 19, 1)
_REMEDY = (
    "Train with target_parameters in PEFT 0.19.1 or later, or merge the adapter into its base with "
    "the tool that trained it."
)


def refuse_other_layouts(found: Mapping[str, ModuleTensors], base: BaseDescription) -> None:
    """Refuses a pair for each expert, and Tinker's and MLX's 3-D pairs, on stacked experts."""
    if not any(".experts." in name for name in base.parameters):
        return
    shapes = base.shapes()
    for module, saved in found.items():
        on_experts = ".experts." in saved.path or ".switch_mlp." in saved.path
        if on_experts and module not in shapes and LOW_RANK_A in saved.parts:
            layout = (
                "one pair for each expert" if saved.parts[LOW_RANK_A].ndim == 2 else "3-D pairs"
            )
            raise unsupported(
                f"{saved.path} has LoRA on experts in the layout of {layout}", _REMEDY
            )


def unpack(found: Mapping[str, ModuleTensors], config: LoraConfig, base: BaseDescription) -> None:
    """Gives each stacked pair the shapes (experts, rank, in) and (experts, out, rank), in place."""
    shapes = base.shapes()
    stacked = {
        module: saved
        for module, saved in found.items()
        if saved.parameter and len(shapes.get(module, ())) == 3
    }
    if not stacked:
        return
    _refuse_unsloths_layout(config)
    _refuse_exchanged_axes(stacked, config, base)
    for module, saved in stacked.items():
        assert saved.parameter
        a, b, rank = saved.parts[LOW_RANK_A], saved.parts[LOW_RANK_B], config.rank(saved.parameter)
        if len(a) % rank:
            raise invalid(
                f"{module} has {len(a)} rows in lora_A for its experts, which is no multiple of "
                f"its rank of {rank} in {CONFIG}.{config.hint()} {USE_ITS_CONFIG}"
            )
        # Each expert has consecutive rows of A, but every E-th column of B.
        saved.parts[LOW_RANK_A] = a.reshape(-1, rank, a.shape[1])
        saved.parts[LOW_RANK_B] = b.reshape(len(b), rank, -1).transpose(2, 0, 1)


def _refuse_unsloths_layout(config: LoraConfig) -> None:
    """Unsloth used to order B's columns by expert. The tensors' keys and shapes do not show it."""
    saved = config.saved
    layout = saved.get("lora_B_layout")
    by_unsloth = saved.get("unsloth_fused_expert_lora") or "unsloth" in str(
        saved.get("auto_mapping")
    )
    if layout == "rank_major" or not (layout or by_unsloth):
        return
    stated = f"has lora_B_layout {layout!r}" if layout else "is Unsloth's and has no lora_B_layout"
    raise unsupported(
        f"{CONFIG} {stated}: the experts' lora_B is in Unsloth's own layout",
        "Train with an Unsloth that saves lora_B_layout as rank_major, or merge the adapter into "
        "its base with Unsloth.",
    )


def _refuse_exchanged_axes(
    stacked: Mapping[str, ModuleTensors], config: LoraConfig, base: BaseDescription
) -> None:
    """The shapes show an exchange unless all are square. Then only PEFT's version can tell."""
    shapes, transposed = base.shapes(), set(base.transposed)
    axes = {m: [len(s.parts[LOW_RANK_B]), s.parts[LOW_RANK_A].shape[1]] for m, s in stacked.items()}
    oblong = [module for module in stacked if shapes[module][1] != shapes[module][2]]
    exchanged = [module for module in oblong if axes[module][::-1] == shapes[module][1:]]
    if not oblong and fields.peft_version(config.saved) < _FIRST_PEFT_WITH_THIS_LAYOUT:
        exchanged = [module for module in stacked if module not in transposed]
    if exchanged:
        what = f"{exchanged[0]} has LoRA in PEFT 0.18's layout, with inputs and outputs exchanged"
        raise unsupported(what, _REMEDY)
