"""How a family of decoders differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from lorafleet_server.models.families.plans import BlockPlan, Plan
    from lorafleet_server.models.layers.layer_inputs import LayerInputs

QKV = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class Family:
    """What sets a family of decoders apart. The defaults are those of Llama.

    It crosses between processes, so its functions are a module's own and not lambdas.
    """

    mlp_norm: str = "post_attention_layernorm"  # the name of the norm before the MLP
    output_norms: tuple[str, ...] = ()  # of those after attention and after the MLP, if any
    head_norms: bool = False  # on q and k
    gain_offset: float = 0.0  # added to each norm's weight
    # Linears with a bias, by the config field that turns it on. "" is always on.
    biases: tuple[tuple[str, tuple[str, ...]], ...] = (("attention_bias", (*QKV, "o_proj")),)
    # Which layers have a sliding window: none, all, or those that the config's `layer_types` names.
    windows: Literal["none", "every layer", "layer_types"] = "none"
    activation_field: str = "hidden_act"  # the config's field that names the activation
    reads: tuple[str, ...] = ()  # optional config fields that it honours, and other families ignore
    scaled_embedding: bool = False  # by the square root of the hidden size
    scaled_queries: bool = False  # by the logarithm of their position
    outgrows_float16: bool = False  # its MLP's or its experts' output may overflow fp16
    interleaved_rotary: bool = False  # neighbouring channels turn together, and not the two halves
    # Whether its modules and their shapes are those of its class in transformers. If not, they are
    # Llama's, which spares a pod the seconds that importing the class takes.
    described_by_class: bool = False
    other_layer_types: tuple[str, ...] = ()  # in the config's `layer_types`, besides attention
    # Given transformers' config, a layer's depth and Llama's plan for it, returns the family's.
    # It raises `NoNativeFamily` for a config that it cannot honour.
    block: "Callable[[Any, int, BlockPlan], BlockPlan] | None" = None
    # Given transformers' config, the plan of the input that each block gets from the embedding.
    layer_inputs: "Callable[[Any], Plan[LayerInputs] | None] | None" = None
    # The fields of its multimodal config that name tokens which that class embeds as padding.
    placeholders: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # the prefixes of modules in its spec that text never passes
