"""Reads a `generation_config.json`, and compares an adapter's with its base's.

A field that cannot be applied is left out with a warning, so that no file makes plain requests
fail.
"""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Reason, Refusal, invalid

T = TypeVar("T")

_MOST_IDS = 1 << 18  # in one field, since each request carries them to the engine
_OTHER_SEARCH = "each token is chosen greedily or sampled, and there is no {}"
# The values with which each asks for nothing, and why any other is not applied.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "num_beams": ((1,), _OTHER_SEARCH.format("beam search")),
    "force_words_ids": (([],), _OTHER_SEARCH.format("beam search")),
    "constraints": (([],), _OTHER_SEARCH.format("beam search")),
    "penalty_alpha": ((0,), _OTHER_SEARCH.format("contrastive search")),
    "dola_layers": ((), _OTHER_SEARCH.format("DoLa decoding")),
    "guidance_scale": ((1,), "classifier-free guidance needs a second sequence for each request"),
    "token_healing": ((False,), "a prompt's tokens are never rewritten"),
}


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _a_number(value: float) -> float:
    if math.isnan(value):
        raise ValueError("it is not a number")
    return value


def _few_enough(entries: list[Any]) -> list[Any]:
    if sum(len(e[0] if isinstance(e, tuple) else e) for e in entries) > _MOST_IDS:
        raise ValueError(f"it has over {_MOST_IDS:,} token ids")
    return entries


_Many = Annotated[list[T], Field(fail_fast=True, max_length=_MOST_IDS)]
_Int = Annotated[int, Field(gt=-(2**31), lt=2**31)]
_Ngram = Annotated[int, Field(le=256)]  # a step may take a pass over the sequence for each
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Ids = Annotated[_Many[_Int], BeforeValidator(_one_or_many)]
_Word = Annotated[_Many[_Id], Field(min_length=1)]
_Bias = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_a_number)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class Watermark(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Kirchenbauer's green lists. `selfhash` would shuffle the vocabulary 40 times a token."""

    greenlist_ratio: float = Field(default=0.25, gt=0, lt=1)
    bias: float = Field(default=2.0, ge=-1e6, le=1e6)
    hashing_key: int = 15485863
    seeding_scheme: Literal["lefthash"] = "lefthash"
    context_width: _Int = 1


class GenerationConfig(BaseModel):
    """The fields that we apply, by transformers' names. Each default has no effect."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_new_tokens: int | None = Field(default=None, ge=1)
    max_length: int | None = Field(default=None, ge=1)
    min_new_tokens: _Int | None = None
    min_length: _Int = 0
    max_time: float | None = None
    stop_strings: Annotated[_Many[_Stop], BeforeValidator(_one_or_many)] = Field([], max_length=256)

    sequence_bias: Annotated[_Many[tuple[_Word, _Bias]], AfterValidator(_few_enough)] = Field([])
    encoder_repetition_penalty: float = Field(default=1.0, gt=0)
    repetition_penalty: float = Field(default=1.0, gt=0)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)  # these two are OpenAI's
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    no_repeat_ngram_size: _Ngram = 0
    encoder_no_repeat_ngram_size: _Ngram = 0
    bad_words_ids: Annotated[_Many[_Word], AfterValidator(_few_enough)] = Field([])
    forced_bos_token_id: _Ids = Field([])
    forced_eos_token_id: _Ids = Field([])
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[_Int, float] | None = None
    suppress_tokens: _Ids = Field([])
    begin_suppress_tokens: _Ids = Field([])

    do_sample: bool | None = None
    temperature: float = Field(default=1.0, ge=0)
    top_h: float | None = Field(default=None, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, ge=0)
    min_p: float = Field(default=0.0, ge=0, le=1)
    typical_p: float = Field(default=1.0, gt=0)
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    watermarking_config: Watermark | None = None


# Every field that changes an answer's tokens in transformers, but for `eos_token_id`.
FIELDS = frozenset(GenerationConfig.model_fields) | frozenset(_UNSUPPORTED)
FILE = "generation_config.json"
_MOST_BYTES = 1 << 18  # they stay in a pod's memory, for each adapter that it holds
# Values that mean the same as none. transformers once wrote the last where nobody had set it.
_UNSET = GenerationConfig().model_dump() | {"num_beams": 1, "max_length": 20}


def read(fields: Mapping[str, Any]) -> GenerationConfig:
    """The config, without the fields that `not_applied` warns of."""
    return _parse(fields)[0]


def not_applied(fields: Mapping[str, Any]) -> list[str]:
    """A sentence for each field that `read` leaves out, though it asks for something."""
    return [
        f"The generation config's {name} of {reprlib.repr(fields[name])} is NOT applied: {why}."
        for name, why in _parse(fields)[1].items()
    ]


def _parse(fields: Mapping[str, Any]) -> tuple[GenerationConfig, dict[str, str]]:
    given = {name: fields[name] for name in sorted(FIELDS) if fields.get(name) is not None}
    left_out = {
        name: why
        for name, (neutral, why) in _UNSUPPORTED.items()
        if name in given and given[name] not in neutral
    }
    try:
        return GenerationConfig.model_validate(given), left_out
    except ValidationError as error:
        for problem in error.errors(include_input=False):
            name, *inner = map(str, problem["loc"])
            why = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if name == "watermarking_config":
                why = "only green lists with the `lefthash` scheme are supported"
            elif inner:
                why = f"at {'.'.join(inner)}, {why}"
            left_out.setdefault(name, why)
    usable = {name: value for name, value in given.items() if name not in left_out}
    return GenerationConfig.model_validate(usable), left_out


def what_changes_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that change an answer, except for stop tokens, which are kept apart."""
    return _differing(config, {})


def differences(
    config: Mapping[str, Any], base: BaseDescription, warnings: list[str]
) -> dict[str, Any]:
    """An adapter's fields that differ from its base's. There are none if those are unknown."""
    if base.generation_config is None:
        return {}
    changed = _differing(config, base.generation_config)
    if len(json.dumps(changed)) > _MOST_BYTES:
        raise Refusal(Reason.TOO_LARGE, f"the fields of {FILE} have over {_MOST_BYTES:,} bytes.")
    warnings += not_applied(changed)
    return changed


def stop_ids(config: Mapping[str, Any]) -> list[int]:
    """The config's `eos_token_id` as a list. Anything but ids is refused."""
    given = config.get("eos_token_id")
    ids = [token for token in (given if isinstance(given, list) else [given]) if token is not None]
    if any(type(token) is not int for token in ids):
        raise invalid(f"eos_token_id in {FILE} must be ids of tokens, not {given!r}.")
    return ids


def _differing(config: Mapping[str, Any], below: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: config[name]
        for name in sorted(FIELDS)
        if config.get(name) not in (None, below.get(name, _UNSET.get(name)))
    }
