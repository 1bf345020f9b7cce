"""`adapter_config.json`: which modules PEFT would adapt, at what rank and scale."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from lorafleet_adapters.reading import fields
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG

_REGEX_SECONDS = 1.0


@dataclass(frozen=True)
class LoraConfig:
    """Methods take a module's path as transformers has it: `model.layers.0.mlp.up_proj`."""

    r: int
    lora_alpha: float
    use_rslora: bool
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    target_modules: str | list[str] | None
    exclude_modules: str | list[str] | None
    layers: list[int]
    layers_patterns: list[str]
    trained_on: str | None
    warnings: list[str]

    def rank(self, path: str) -> int:
        return next((r for key, r in self.rank_pattern.items() if _ends(key, path)), self.r)

    def scale(self, path: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if _ends(key, path))
        rank = self.rank(path)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, path: str) -> bool:
        if self.exclude_modules and _names(self.exclude_modules, path):
            return False
        wanted = self.target_modules or ["q_proj", "v_proj"]  # PEFT's default
        if wanted == "all-linear":
            return path != "lm_head"
        if isinstance(wanted, str) or path in wanted or not self.layers:
            return _names(wanted, path)
        numbers = "|".join(map(str, self.layers))
        in_layers = (rf"(.*\.)?{name}\.({numbers})\..*" for name in self.layers_patterns)
        return _names(wanted, path) and any(_matches(pattern, path) for pattern in in_layers)


def parse(saved: Mapping[str, Any]) -> LoraConfig:
    _refuse_what_is_not_plain_lora(saved)
    warnings = _unknown_fields(saved)

    def get(field: str, default: Any, accepts: Callable[[Any], bool], expected: str) -> Any:
        value = saved.get(field)
        if value is None and default is not ...:
            return default
        if not accepts(value):
            found = repr(value) if field in saved else "missing"
            raise invalid(f"{field} in {CONFIG} is {found}; it must be {expected}.")
        return value

    names = "a regular expression or a list of module names"
    layers = get("layers_to_transform", [], _one_or_many(int), "layer numbers")
    patterns = get("layers_pattern", None, _one_or_many(str), "names") or "[^.]*"
    return LoraConfig(
        r=get("r", ..., _is_rank, "a whole number above 0"),
        lora_alpha=get("lora_alpha", ..., _is_number, "a number"),
        use_rslora=get("use_rslora", False, lambda v: isinstance(v, bool), "true or false"),
        rank_pattern=get("rank_pattern", {}, _map_of(_is_rank), "a map from patterns to ranks"),
        alpha_pattern=get("alpha_pattern", {}, _map_of(_is_number), "a map to numbers"),
        target_modules=get("target_modules", None, _one_or_many(str), names),
        exclude_modules=get("exclude_modules", None, _one_or_many(str), names),
        layers=[layers] if isinstance(layers, int) else layers,
        layers_patterns=[patterns] if isinstance(patterns, str) else patterns,
        trained_on=get("base_model_name_or_path", None, lambda v: isinstance(v, str), "text"),
        warnings=warnings,
    )


def _refuse_what_is_not_plain_lora(saved: Mapping[str, Any]) -> None:
    method = saved.get("peft_type")
    if method is None:
        if "lora_parameters" in saved:
            raise unsupported(f"{CONFIG} is in MLX's format", "Convert the adapter to PEFT's.")
        raise invalid(f"{CONFIG} has no peft_type. Save the adapter with PEFT's save_pretrained.")
    if method != "LORA":
        raise unsupported(f"{CONFIG} has peft_type {method!r}, a method other than LORA")
    if str(saved.get("task_type")) in fields.CLASSIFIER_TASKS:
        what = f"{CONFIG} has task_type {saved['task_type']}: the adapter is a classifier"
        raise unsupported(what, "Only adapters that generate text can be served.")
    for field, feature in fields.UNSUPPORTED.items():
        if saved.get(field):
            raise unsupported(f"{CONFIG} sets {field}: the adapter uses {feature}")
    if saved.get("bias") not in (None, "none"):
        raise unsupported(f"{CONFIG} has bias {saved['bias']!r}: the adapter trains biases")
    init = saved.get("init_lora_weights")
    if not isinstance(init, bool | None) and str(init).lower() not in fields.PLAIN_INITS:
        raise unsupported(
            f"{CONFIG} has init_lora_weights {init!r}, an initialisation that may change the base",
            "Convert it to plain LoRA: pass path_initial_model_for_weight_conversion to PEFT's "
            "save_pretrained.",
        )


def _unknown_fields(saved: Mapping[str, Any]) -> list[str]:
    known = fields.USED | fields.IRRELEVANT | set(fields.UNSUPPORTED)
    unknown = ", ".join(field for field, value in saved.items() if value and field not in known)
    if not unknown:
        return []
    version = str(saved.get("peft_version"))
    if tuple(map(int, re.findall(r"\d{1,9}", version)[:2])) > fields.KNOWN_PEFT:
        what = f"{CONFIG} sets {unknown}, a feature of PEFT {version}"
        raise unsupported(what, "Upgrade lorafleet, or train without it.")
    return [f"{CONFIG} sets {unknown}, which PEFT does not know and ignores too."]


def _is_rank(value: object) -> bool:
    return type(value) is int and value > 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e38


def _map_of(accepts: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, dict) and all(map(accepts, value.values()))


def _one_or_many(kind: type) -> Callable[[object], bool]:
    return lambda value: all(type(v) is kind for v in (value if type(value) is list else [value]))


def _names(wanted: str | list[str], path: str) -> bool:
    if isinstance(wanted, str):
        return _matches(wanted, path)
    return any(path == name or path.endswith(f".{name}") for name in wanted)


def _ends(pattern: str, path: str) -> bool:
    return _matches(rf"(.*\.)?({pattern})", path)


def _matches(pattern: str, path: str) -> bool:
    try:
        return regex.fullmatch(pattern, path, timeout=_REGEX_SECONDS) is not None
    except (regex.error, TimeoutError, RecursionError) as error:
        raise invalid(f"{CONFIG} has a pattern that cannot be used ({error}): {pattern}") from error
