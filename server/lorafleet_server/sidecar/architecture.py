"""Describes the base that a pool's vLLM serves, from its config and with no weights in memory.

It imports torch, so the sidecar runs it as a process of its own, which prints the description.
"""

import dataclasses
import gc
import hashlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # the process is little but imports, which collections would only slow

import transformers

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.reading.text import read_object
from lorafleet_server.description import describe_spec
from lorafleet_server.models.loading.identity import hash_weights
from lorafleet_server.models.loading.locate import (
    commit_of,
    fingerprint_of,
    has_weights,
    small_files,
)
from lorafleet_server.models.spec import ModelError
from lorafleet_server.models.transformers import architecture
from lorafleet_server.text.tokenization.tokenizer import Tokenizer


def describe_any(name: str, served_name: str, revision: str | None = None) -> BaseDescription:
    """Describes a base of any architecture in transformers, as vLLM takes adapters for it."""
    folder = small_files(name, revision)
    config = architecture.read_config(folder)
    # The checkpoint's own class, since vLLM expects an adapter's keys to be like its weights'.
    named = getattr(transformers, (config.architectures or [""])[0], None)
    spec = architecture.spec_of(architecture.build(config, named))
    # vLLM is given only LoRA on modules, so the rest is left out.
    paths = {module: path for module, path in spec.paths.items() if module not in spec.parameters}
    spec = dataclasses.replace(spec, paths=paths, parameters={}, transposed=[], aliases={})
    # An artifact that was validated for our own engine must not pass for one of this pool's.
    fingerprint = f"vllm-{_fingerprint(folder)}"
    base = describe_spec(name, served_name, fingerprint, spec, Tokenizer(folder, None))
    identity = base.identity | ({"weights": hash_weights(folder)} if has_weights(folder) else {})
    return dataclasses.replace(base, commit=commit_of(name, folder), identity=identity)


def _fingerprint(folder: Path) -> str:
    """Uses the weights if they are here, and otherwise the commit that names the Hub's folder."""
    saved = read_object(folder / "config.json")
    if has_weights(folder):
        return fingerprint_of(folder, saved)
    known = json.dumps([folder.resolve().name, saved], sort_keys=True)
    return hashlib.sha256(known.encode()).hexdigest()[:16]


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # libraries may print
    try:
        reply = dataclasses.asdict(describe_any(*sys.argv[1:]))
    except ModelError as error:
        reply = {"error": str(error)}
    print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # the sidecar is waiting, and an orderly end of torch takes a second
