"""A Kubernetes operator and an inference server for fleets of LoRA adapters."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorafleet.python.answer import Answer
    from lorafleet.python.engine import Engine
    from lorafleet_adapters.refusal import Refusal
    from lorafleet_server.engine.request import EngineError

__all__ = ["Answer", "Engine", "EngineError", "Refusal"]

_HOMES = {
    "Answer": "lorafleet.python.answer",
    "Engine": "lorafleet.python.engine",
    "EngineError": "lorafleet_server.engine.request",
    "Refusal": "lorafleet_adapters.refusal",
}


def __getattr__(name: str) -> Any:
    """`Engine` brings torch with it, which the command must not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
