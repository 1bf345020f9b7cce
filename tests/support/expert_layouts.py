"""LoRA on experts as each trainer saves it, with a merge by hand as its oracle."""

import json
import math
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from support import models

RANK, ALPHA = 4, 6
USUAL = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


class Piece(NamedTuple):
    """A pair for some of one expert's outputs."""

    block: str  # the path of the experts' module
    expert: int
    projection: str  # gate, up, gate_up or down
    a: torch.Tensor
    b: torch.Tensor
    scale: float = ALPHA / RANK


def noise(*shape):
    return (torch.randn(shape) * 0.15).bfloat16().float()


def weight_of(model, block, expert, projection):
    """A view of those rows of the expert's weight, as [outputs, inputs]."""
    module = model.get_submodule(block)
    name = "down_proj" if projection == "down" else "gate_up_proj" if module.has_gate else "up_proj"
    weight = getattr(module, name).data[expert]
    weight = weight.T if module.is_transposed else weight
    if not module.has_gate or projection not in ("gate", "up"):
        return weight
    half = int(projection == "up")
    return weight.chunk(2)[half] if module.is_concatenated else weight[half::2]


def pieces(model, projections=tuple(USUAL), experts=None, shared=False):
    """With `shared`, all experts have one A for gate and for up, and one B for down."""
    torch.manual_seed(0)
    found = []
    for block in (name for name, _ in model.named_modules() if name.endswith(".experts")):
        count = len(model.get_submodule(block).down_proj)
        for projection in projections:
            outputs, inputs = weight_of(model, block, 0, projection).shape
            a, b = noise(count, RANK, inputs), noise(count, outputs, RANK)
            if shared:
                (b if projection == "down" else a)[1:] = (b if projection == "down" else a)[0]
            found += [Piece(block, e, projection, a[e], b[e]) for e in experts or range(count)]
    return found


def merged_by_hand(model, pieces):
    for block, expert, projection, a, b, scale in pieces:
        weight_of(model, block, expert, projection).add_(b @ a, alpha=scale)
    return model


def pair(path, a, b):
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


def save(folder, tensors, **config):
    folder.mkdir()
    keyed = {f"base_model.model.{key}": t.clone().contiguous() for key, t in tensors.items()}
    save_file(keyed, folder / models.WEIGHTS)
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
    (folder / models.CONFIG).write_text(json.dumps(usual | config))
    return folder


def by_expert(pieces, names=USUAL, path="{block}.{expert}.{name}"):
    """As PEFT on transformers 4, prime-rl and Tinker's export save them."""
    paths = (path.format(block=p.block, expert=p.expert, name=names[p.projection]) for p in pieces)
    return {
        k: t for at, p in zip(paths, pieces, strict=True) for k, t in pair(at, p.a, p.b).items()
    }


def stacks(pieces):
    """Yields each block and projection, with A [experts, rank, in] and B [experts, out, rank]."""
    for place in dict.fromkeys((p.block, p.projection) for p in pieces):
        own = [p for p in pieces if (p.block, p.projection) == place]
        yield *place, torch.stack([p.a for p in own]), torch.stack([p.b for p in own])


def three_d(pieces, names=NUMBERED):
    """As Tinker's raw files have them, with a shared factor stored once."""
    tensors = {}
    for block, projection, *factors in stacks(pieces):
        a, b = (one[:1] if (one == one[0]).all() else one for one in factors)
        tensors |= pair(f"{block}.{names[projection]}", a, b)
    return tensors


def shared_outer(pieces):
    """As Megatron-Bridge exports them: the shared factor once, and the other for each expert."""
    once = {key: t for key, t in three_d(pieces, USUAL).items() if len(t) == 1}
    is_own = lambda key: ("down" in key) == ("lora_A" in key)  # noqa: E731
    return once | {key: t for key, t in by_expert(pieces).items() if is_own(key)}


def mlx(pieces):
    """Its tensors, and its config."""
    tensors = {}
    for block, projection, a, b in stacks(pieces):
        path = f"{block.removesuffix('experts')}switch_mlp.{USUAL[projection]}"
        tensors |= {f"{path}.lora_a": a, f"{path}.lora_b": b}
    return tensors, {"num_layers": -1, "lora_parameters": {"rank": RANK, "scale": ALPHA / RANK}}


def packed(pieces, exchanged=False, grouped=()):
    """As `target_parameters` saves them. `grouped` names the projections in Unsloth's order."""
    tensors, has_down = {}, any(piece.projection == "down" for piece in pieces)
    for block, projection, a, b in stacks(pieces):
        a, b = (b.mT, a.mT) if exchanged else (a, b)
        b = b.permute(1, 0, 2) if projection in grouped else b.permute(1, 2, 0)
        inner = ".base_layer" if has_down and projection != "down" else ""
        tensors |= pair(block + inner, a.flatten(0, 1), b.flatten(1))
    return tensors


def at_odd_ranks(pieces):
    """The pieces under rsLoRA, with one expert thinner and one projection stronger; the config."""
    changed = []
    for piece in pieces:
        rank, alpha = 2 if piece.expert == 1 else RANK, 11 if piece.projection == "up" else ALPHA
        a, b = piece.a[:rank], piece.b[:, :rank]
        changed.append(piece._replace(a=a, b=b, scale=alpha / math.sqrt(rank)))
    patterns = {"rank_pattern": {r"experts\.1\..*": 2}, "alpha_pattern": {"up_proj": 11}}
    return changed, patterns | {"use_rslora": True}


def every_layout(model, folder):
    """Yields an adapter in each layout for gated experts, with its pieces."""
    apart, shared = pieces(model), pieces(model, shared=True)
    fused, some = pieces(model, ("gate_up", "down")), pieces(model, ("up", "down"), (0, 2))
    ragged, patterns = at_odd_ranks(apart)
    parameters = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    unsloths = {"gate_up": "gate_up_projs", "down": "down_projs"}
    for name, own, tensors, config in (
        ("by-expert", apart, by_expert(apart), {"target_modules": [*USUAL.values()]}),
        ("ragged", ragged, by_expert(ragged), patterns),
        ("some", some, by_expert(some), {"target_modules": ["experts"]}),
        ("tinker", shared, three_d(shared), {}),
        ("4-bit", fused, by_expert(fused, unsloths, "{block}.{name}.{expert}"), {}),
        ("exchanged", fused, packed(fused, exchanged=True), parameters),
    ):
        yield save(folder / name, tensors, **config), own
