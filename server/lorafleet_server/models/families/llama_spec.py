"""The spec of a model whose modules are named as Llama's, worked out from its plans."""

from collections.abc import Sequence
from typing import Any

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_server.models.families.config import FINAL_NORM
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.plans import (
    HEAD_NORMS,
    OUT,
    AttentionPlan,
    BlockPlan,
    K,
    MlpPlan,
    Q,
    V,
)
from lorafleet_server.models.spec import ModelSpec


def llama_spec(config: Any, family: Family, blocks: Sequence[BlockPlan], longest: int) -> ModelSpec:
    """`config` is transformers', and `longest` the context that its rotary scaling reaches."""
    hidden, table = config.hidden_size, [config.vocab_size, config.hidden_size]
    linears: dict[str, list[int]] = {}
    norms: dict[str, list[int]] = {}
    for depth, block in enumerate(blocks):
        attention, mlp = block.mixer, block.mlp
        assert isinstance(attention, AttentionPlan) and isinstance(mlp, MlpPlan)
        q, kv = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
        gate, up, down = mlp.modules
        shapes = {Q: [q, hidden], K: [kv, hidden], V: [kv, hidden], OUT: [hidden, q]}
        shapes |= {gate: [mlp.width, hidden], up: [mlp.width, hidden], down: [hidden, mlp.width]}
        widths = dict.fromkeys((*block.input_norms, *block.output_norms), hidden)
        widths |= dict.fromkeys(HEAD_NORMS if attention.head_norms else (), attention.head_dim)
        linears |= {f"layers.{depth}.{name}": shape for name, shape in shapes.items()}
        norms |= {f"layers.{depth}.{name}": [width] for name, width in widths.items()}
    biased = {
        name
        for field, names in family.biases
        if not field or getattr(config, field)
        for name in names
    }
    return ModelSpec(
        vocab_size=config.vocab_size,
        default_context=config.max_position_embeddings,
        longest_context=longest,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        linears=linears | {HEAD: list(table)},
        other_weights={EMBEDDING: table} | norms | {FINAL_NORM: [hidden]},
        biases=[name for name in linears if name.rpartition(".")[2] in biased],
        tied_head=bool(config.tie_word_embeddings),
    )
