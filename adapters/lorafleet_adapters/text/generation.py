"""Where an adapter's generation config differs from its base's, in a field that changes tokens."""

import json
from collections.abc import Mapping
from typing import Any

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.text import generation_config

FILE = "generation_config.json"
_MOST_BYTES = 1 << 18  # they stay in a pod's memory, for each adapter that it holds
# Values that mean the same as none. transformers once wrote the last where nobody had set it.
_UNSET = generation_config.GenerationConfig().model_dump() | {"num_beams": 1, "max_length": 20}


def what_changes_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """Stop tokens aside, which add to the base's and are kept apart."""
    return _beyond(config, {})


def differences(
    config: Mapping[str, Any], base: BaseDescription, warnings: list[str]
) -> dict[str, Any]:
    """The fields to put on top of the base's. There are none if the base's are not known."""
    if base.generation_config is None:
        return {}
    own = _beyond(config, base.generation_config)
    if len(json.dumps(own)) > _MOST_BYTES:
        raise Refusal(Reason.TOO_LARGE, f"the fields of {FILE} have over {_MOST_BYTES:,} bytes.")
    warnings += generation_config.not_applied(own)
    return own


def stop_ids(config: Mapping[str, Any]) -> list[int]:
    given = config.get("eos_token_id")
    ids = [token for token in (given if isinstance(given, list) else [given]) if token is not None]
    if any(type(token) is not int for token in ids):
        raise invalid(f"eos_token_id in {FILE} must be ids of tokens, not {given!r}.")
    return ids


def _beyond(config: Mapping[str, Any], below: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: config[name]
        for name in sorted(generation_config.FIELDS)
        if config.get(name) not in (None, below.get(name, _UNSET.get(name)))
    }
