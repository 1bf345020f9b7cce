"""Refuses what vLLM would reject, ignore or apply in part: in validation, and in the sidecar."""

from collections.abc import Iterable, Mapping, Sequence

from lorafleet_adapters.artifact import (
    BIAS,
    LOW_RANK_A,
    LOW_RANK_BIAS,
    MAGNITUDE,
    REPLACE,
    ROWS,
    Text,
)
from lorafleet_adapters.base import VllmLimits
from lorafleet_adapters.modules import EMBEDDING, HEAD, kind
from lorafleet_adapters.refusal import Reason, Refusal

_ELSEWHERE = "Serve it from a pool with lorafleet's own engine, or merge it into its base."
_FEATURE_OF = {
    MAGNITUDE: "DoRA's magnitude",
    LOW_RANK_BIAS: "a bias on lora_B",
    BIAS: "a trained bias",
    ROWS: "trainable tokens",
    REPLACE: "a whole saved weight",
}


def check_target_parameters(names: Sequence[str]) -> None:
    """Refuses LoRA on bare parameters, such as stacked experts."""
    if names:
        problem = f"target_parameters names {names[0]}, and those are not served through vLLM."
        raise _refusal(problem, _ELSEWHERE)


def check_parts(parts: Mapping[str, Iterable[str]]) -> None:
    """Refuses all but plain LoRA matrices on linear layers."""
    if LOW_RANK_A in parts.get(EMBEDDING, ()):
        # The sidecar's probes cannot detect this, since a request on its own is answered right.
        raise _refusal(
            "this adapter has LoRA on the embedding, which vLLM mixes up between the requests of "
            "a batch on some architectures.",
            _ELSEWHERE,
        )
    for part, feature in _FEATURE_OF.items():
        for module in (module for module, own in parts.items() if part in own):
            problem = f"{module} has {feature}, and this pool's vLLM applies only LoRA matrices."
            if part == REPLACE and module in (EMBEDDING, HEAD):
                problem += (
                    " If that weight was neither trained nor resized, save the adapter with "
                    "save_embedding_layers=False."
                )
            raise _refusal(problem, _ELSEWHERE)
    for module in (module for module in parts if ".experts." in module):
        raise expert_refusal(module)


def expert_refusal(module: str) -> Refusal:
    """The refusal for LoRA on routed experts, in any layout."""
    problem = f"{module} is an expert's layer, and those are not served through vLLM."
    return _refusal(problem, _ELSEWHERE)


def check_limits(ranks: Mapping[str, int], text: Text, limits: VllmLimits) -> None:
    """Refuses modules and ranks beyond this vLLM's, and any tokenizer or defaults of its own."""
    for module, rank in ranks.items():
        if kind(module) not in limits.modules:
            names = ", ".join(sorted({known.rpartition(".")[2] for known in limits.modules}))
            raise _refusal(
                f"this pool's vLLM refuses or ignores LoRA on {module}. It applies it on {names}.",
                f"Check its --lora-target-modules, if it has that flag. {_ELSEWHERE}",
            )
        if rank > limits.max_rank:
            raise _refusal(
                f"{module} has rank {rank}, and this pool's vLLM takes at most {limits.max_rank}.",
                f"Raise its --max-lora-rank to at least {max(ranks.values())}, or serve it from "
                "a pool with lorafleet's own engine.",
            )
    for own, what in (
        (text.tokenizer, "a tokenizer"),
        (text.added_tokens, "added tokens"),
        (text.chat_template, "a chat template"),
        (text.special_tokens, "special tokens"),
        (text.stop_tokens, "stop tokens"),
        (text.named_templates, "named chat templates"),
        (text.affixes, "a rule for BOS and EOS tokens"),
        (text.generation_config, f"generation defaults ({', '.join(text.generation_config)})"),
    ):
        if own:
            raise _refusal(
                f"this adapter has {what} of its own, and this pool's vLLM would use the base's.",
                "If the base's will do, remove the tokenizer's files and generation_config.json "
                f"from beside the adapter. {_ELSEWHERE}",
            )


def _refusal(problem: str, remedy: str) -> Refusal:
    return Refusal(Reason.UNSUPPORTED_FEATURE, f"{problem} {remedy}")
