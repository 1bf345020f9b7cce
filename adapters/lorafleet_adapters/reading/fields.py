"""The fields of PEFT's `adapter_config.json`: their types, and which of them matter for serving.

A test checks that every field of the installed PEFT is in exactly one of `USED`, `IRRELEVANT`
and `UNSUPPORTED`.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lorafleet_adapters import invisible
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG

_NEWEST_KNOWN_PEFT = (0, 22)
_NAMES = "a regular expression or a list of module names"
_FLAG = "true or false"

_Rank = Annotated[int, Field(gt=0, lt=1 << 31)]
_Number = Annotated[float, Field(gt=-1e38, lt=1e38, allow_inf_nan=False)]
_TokenIds = list[Annotated[int, Field(ge=0, lt=1 << 31)]]


class LoraFields(BaseModel):
    """The fields that decide what an adapter computes, with PEFT's defaults.

    A field's description is what a refusal says that it must be.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    r: _Rank = Field(8, description="a whole number above 0")
    lora_alpha: _Number = Field(8, description="a number")
    use_rslora: bool = Field(False, description=_FLAG)
    rank_pattern: dict[str, _Rank] = Field({}, description="a map from patterns to ranks")
    alpha_pattern: dict[str, _Number] = Field({}, description="a map to numbers")
    target_modules: str | list[str] = Field([], description=_NAMES)
    target_parameters: list[str] = Field([], description="a list of parameter names")
    exclude_modules: str | list[str] = Field([], description=_NAMES)
    layers_to_transform: int | list[int] = Field([], description="layer numbers")
    layers_pattern: str | list[str] = Field([], description="names")
    use_dora: bool = Field(False, description=_FLAG)
    lora_bias: bool = Field(False, description=_FLAG)
    bias: Literal["none", "all", "lora_only"] = Field("none", description="none, all or lora_only")
    modules_to_save: list[str] = Field([], description="a list of module names")
    trainable_token_indices: _TokenIds | dict[str, _TokenIds] = Field([], description="token ids")
    ensure_weight_tying: bool = Field(False, description=_FLAG)
    base_model_name_or_path: str | None = Field(None, description="text")

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> Self:
        """Validates the fields, and refuses an adapter that no base could serve."""
        _refuse_invisible_characters(saved)
        _refuse_unsupported_features(saved)
        given = {
            name: value
            for name, value in saved.items()
            # PEFT takes null for the default, except in these two.
            if name in cls.model_fields and (value is not None or name in ("r", "lora_alpha"))
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            expected = cls.model_fields[name].description
            message = f"{name} in {CONFIG} is {saved[name]!r}; it must be {expected}."
            raise invalid(message) from error


USED = {
    *LoraFields.model_fields,
    *("init_lora_weights", "peft_type", "peft_version", "revision", "task_type"),
    # These show how Unsloth has packed the matrices of experts.
    *("auto_mapping", "lora_B_layout", "unsloth_fused_expert_lora"),
}

IRRELEVANT = {
    "fan_in_fan_out",  # PEFT sets it by each layer's class, and saves A and B the same either way
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "merge_weights",
    "qalora_group_size",
    "runtime_config",
    # These only configure `init_lora_weights`, which is checked on its own.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
}

UNSUPPORTED = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "enable_lora": "PEFT 0.2's grouped LoRA",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "megatron_config": "Megatron's parallel layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}

# With any other, the matrices belong to base weights that the initialisation changed.
_PLAIN_INITS = {"gaussian", "eva", "mica", "nora", "orthogonal"}
_CLASSIFIER_TASKS = {"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"}


def peft_version(saved: Mapping[str, Any]) -> tuple[int, ...]:
    """The release that saved the adapter. It is empty before PEFT 0.18, which first recorded it."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(saved.get("peft_version")))[:3]))


def check_unknown_fields(saved: Mapping[str, Any]) -> list[str]:
    """Refuses set fields that a newer PEFT may have given a meaning. For others, warns."""
    known = USED | IRRELEVANT | set(UNSUPPORTED)
    unknown = ", ".join(field for field, value in saved.items() if value and field not in known)
    if not unknown:
        return []
    version = str(saved.get("peft_version"))
    # PEFT's main branch keeps the last release's minor number.
    if "dev" in version or peft_version(saved)[:2] > _NEWEST_KNOWN_PEFT:
        what = f"{CONFIG} sets {unknown}, a feature of PEFT {version}"
        raise unsupported(what, "Upgrade lorafleet, or train without it.")
    return [f"{CONFIG} sets {unknown}, which PEFT does not know and ignores too."]


def _refuse_invisible_characters(saved: Mapping[str, Any]) -> None:
    """A field with one in its name would count as unknown, and its default would apply."""
    words = (saved.get(field) for field in ("peft_type", "bias", "init_lora_weights"))
    for word in (*saved, *(word for word in words if isinstance(word, str))):
        if hint := invisible.hint(word, "it"):
            raise invalid(f"{CONFIG} has {word!r}.{hint}")


def _refuse_unsupported_features(saved: Mapping[str, Any]) -> None:
    # torchtune writes only these three fields.
    minimal = {"r", "lora_alpha", "target_modules"} <= set(saved)
    method = saved.get("peft_type") or ("LORA" if minimal else None)
    if method is None:
        raise invalid(f"{CONFIG} has no peft_type. Save the adapter with PEFT's save_pretrained.")
    if method != "LORA" and str(method).strip().upper() == "LORA":
        raise invalid(
            f'{CONFIG} has peft_type {method!r}, and PEFT takes only "LORA", in capitals.'
        )
    if method != "LORA":
        raise unsupported(f"{CONFIG} has peft_type {method!r}, a method other than LORA")
    if str(saved.get("task_type")) in _CLASSIFIER_TASKS:
        what = f"{CONFIG} has task_type {saved['task_type']}: the adapter is a classifier"
        raise unsupported(what, "Only adapters that generate text can be served.")
    for field, feature in UNSUPPORTED.items():
        if saved.get(field):
            raise unsupported(f"{CONFIG} sets {field}: the adapter uses {feature}")
    init = saved.get("init_lora_weights")
    if not isinstance(init, bool | None) and str(init).lower() not in _PLAIN_INITS:
        raise unsupported(
            f"{CONFIG} has init_lora_weights {init!r}, an initialisation that may change the base",
            "Convert it to plain LoRA: pass path_initial_model_for_weight_conversion to PEFT's "
            "save_pretrained. LLaMA-Factory does so, into the subfolder pissa_converted.",
        )
