"""Our paged attention behind transformers' attention interface, and which layers can use it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import NO_WINDOW, KVCache, Scoring
from lorafleet_server.models.interface import PagedSpec
from lorafleet_server.models.transformers.rows import Context, DoesNotFit

# The implementations that a config can name. `OURS` calls the module's `attend`.
EAGER, OURS, TRACED = "eager", "lorafleet", "lorafleet_trace"
_LONGEST_INSPECTED = 1 << 20  # tokens


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Stands in for an attention mask. Paged layers need none, and others get one by sequence."""

    settings: Mapping[str, Any]

    def build(self, start: int, queries: int, keys: int, first_key: int = 0) -> Any:
        sizes = {"q_offset": start, "q_length": queries, "kv_length": keys, "kv_offset": first_key}
        settings: dict[str, Any] = {**self.settings, **sizes, "attention_mask": None}
        return eager_mask(**settings)

    def window(self, context: int) -> int | None:
        """How many of the latest keys a query sees, or None if the mask is of another shape.

        It is read off the end of the longest context, where a short batch does not reach.
        """
        length = min(context, _LONGEST_INSPECTED)
        try:
            seen = self.build(length - 3, 3, length)[0, 0] == 0
        except IndexError:  # it looks up something of each token, such as its modality
            return None
        window = int(seen[-1].sum())
        positions = torch.arange(length, device=seen.device)
        age = positions[-3:, None] - positions
        if not seen.equal((age >= 0) & (age < window)):
            return None
        return window if window < length else NO_WINDOW


def eager_attention(module: nn.Module) -> Any:
    """The function that the module's class attends with when it is left alone."""
    return sys.modules[type(module).__module__].eager_attention_forward


def use_implementation(config: Any, name: str) -> None:
    # The public setter also changes sub-configs, and refuses classes that lack the interface.
    config._attn_implementation_internal = name


def inspect_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any, context: int
) -> PagedSpec | None:
    """The cache that this call of the interface needs, or None if the kernels cannot do its sum.

    Whatever else the class adds, such as sinks or a cap on scores, shows on large random inputs.
    """
    rule = getattr(mask, "rule", None)
    extras = [name for name, value in options.items() if isinstance(value, Tensor)]
    if rule is None or set(extras) - {"position_ids"} or not q.dim() == k.dim() == 4:
        return None
    (sequences, heads, tokens, width), kv_heads = q.shape, k.shape[1]
    if sequences != 1 or k.shape[2] != tokens or heads % kv_heads:
        return None
    if (window := rule.window(context)) is None:
        return None
    generator, scoring = torch.Generator().manual_seed(0), _scoring(q, options, window)
    q, k, v = (torch.randn(x.shape, generator=generator).to(x.device) for x in (q, k, v))
    q *= 8 / (scoring.scale * width**0.5)
    theirs, _ = eager_attention(module)(module, q, k, v, mask.float(), **options)
    k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
    scores = q @ k.mT * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    ours = ((scores + mask).softmax(-1) @ v).transpose(1, 2)
    if theirs.shape != ours.shape or not torch.allclose(theirs.float(), ours, atol=1e-3):
        return None
    return PagedSpec(kv_heads, max(width, v.shape[-1]), window)


class PagedAttention:
    """Stores a layer's new keys and values in the engine's cache, and attends over it.

    Latent attention reaches it with keys and values expanded, and the narrower is padded.
    """

    def __init__(self, context: Context, kernels: Kernels, specs: list[PagedSpec]) -> None:
        self._context = context
        self._kernels = kernels
        self._specs = specs
        # The class has rotated q and k, so the kernel that stores them turns them by nothing.
        self._no_turn = torch.tensor([[1.0, 0.0]], device=kernels.device)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: MaskRule, options: Mapping[str, Any]
    ) -> tuple[Tensor, None]:
        """Takes [1, heads, tokens, dim], and gives [1, tokens, heads, dim]."""
        context, kernels, layer = self._context, self._kernels, self._context.paged_layer
        context.paged_layer += 1
        spec, cache, tokens = self._specs[layer], context.cache[layer], context.rows.tokens
        if not q.shape[2] == k.shape[2] == tokens or k.shape[1] != spec.kv_heads:
            raise DoesNotFit(f"attention was given keys of {list(k.shape)} for {tokens} tokens")
        assert isinstance(cache, KVCache)
        parts = [_widened(x[0].transpose(0, 1), spec.head_dim) for x in (q, k, v)]
        qkv = torch.cat(parts, dim=1).to(kernels.activation_dtype).flatten(1).contiguous()
        tables, angles = context.rows.attention(layer), self._no_turn.repeat(tokens, 1)
        queries = kernels.rotate_and_store(qkv, angles, False, cache, tables)
        out = kernels.attention(queries, cache, tables, _scoring(q, options, spec.window))
        out = out.view(1, tokens, -1, spec.head_dim)[..., : v.shape[-1]]
        return out.to(q.dtype).contiguous(), None


def _scoring(q: Tensor, options: Mapping[str, Any], window: int) -> Scoring:
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return Scoring(float(scale), options.get("softcap") or 0.0, window)


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> Any:
    return module.attend(q, k, v, attention_mask, options)


def _mask_rule(**settings: Any) -> MaskRule:
    if settings["kv_length"] != settings["q_length"]:
        raise DoesNotFit("it masks other keys than its tokens'")
    return MaskRule(settings)


def _traced_mask(**settings: Any) -> Any:
    mask: Any = eager_mask(**settings)
    if mask is not None:
        mask.rule = MaskRule(settings)
    return mask


AttentionInterface.register(OURS, _attend)
AttentionInterface.register(TRACED, _attend)
AttentionMaskInterface.register(OURS, _mask_rule)
AttentionMaskInterface.register(TRACED, _traced_mask)
