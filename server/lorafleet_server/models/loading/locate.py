"""Finds a base model, on disk or on the Hub, and reads its config and its identity."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from lorafleet_adapters.modules import HEAD, canonical
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models.families import pretrained
from lorafleet_server.models.loading import hub, quantised
from lorafleet_server.models.loading.checkpoint import has_own_head, weight_files
from lorafleet_server.models.spec import BaseFiles, ModelError

_COSMETIC = ("transformers_version", "_name_or_path", "use_cache")
_DAMAGE = (SafetensorError, StrictDataclassError, OSError, LookupError, ValueError, TypeError)


def locate(name: str, revision: str | None = None) -> BaseFiles:
    folder = small_files(name, revision)
    with _explained(name, folder):
        saved = read_object(folder / "config.json")
        text = pretrained.text_config(saved)
        config = pretrained.model_config(text, quantised.read_format(saved, folder))
        if commit := commit_of(name, folder):  # only now, so that a refusal costs no download
            hub.weights(name, commit, set(_weight_map(folder).values()))
        config = replace(config, tied_head=config.tied_head and not has_own_head(folder))
        return BaseFiles(folder, config.spec(), config, fingerprint_of(folder, saved), commit)


def locate_shapes(name: str, revision: str | None = None) -> BaseFiles:
    """Without the weights, so with no fingerprint, and however they are quantised."""
    folder = small_files(name, revision)
    with _explained(name, folder):
        text = pretrained.text_config(read_object(folder / "config.json"))
        config = pretrained.model_config(text, None)
        tied = config.tied_head and not _may_have_own_head(folder)
        config = replace(config, tied_head=tied)
        return BaseFiles(folder, config.spec(), config, "", commit_of(name, folder))


def with_tokenizer(model: Path, tokenizer: Path, scratch: Path) -> Path:
    """A folder with another's tokenizer beside the model's own configs."""
    own = ("config.json", "generation_config.json")
    theirs = [path for path in tokenizer.iterdir() if path.name not in own]
    for path in (*theirs, *(model / file for file in own)):
        (scratch / path.name).symlink_to(path.absolute())
    return scratch


def commit_of(name: str, folder: Path) -> str:
    """The Hub's cache names a snapshot's folder by its commit."""
    return "" if folder == Path(name) else folder.name


def _may_have_own_head(folder: Path) -> bool:
    if all(path.exists() for path in weight_files(folder)):
        return has_own_head(folder)
    return any(canonical(key).startswith(f"{HEAD}.") for key in _weight_map(folder))


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's shard, if there is an index."""
    index = folder / "model.safetensors.index.json"
    return dict(read_object(index)["weight_map"]) if index.exists() else {}


@contextlib.contextmanager
def _explained(name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        adapter = (folder / "adapter_config.json").exists()
        hint = " It is an adapter: serve its base, with --lora-modules." if adapter else ""
        raise ModelError(f"{name} is not a whole model in safetensors ({error}).{hint}") from error
    except Refusal as refusal:
        raise ModelError(f"{name}: {refusal.message}") from refusal
    except (*_DAMAGE, AttributeError, ArithmeticError) as error:
        raise ModelError(f"{name} has a damaged file: {type(error).__name__}: {error}") from error


def small_files(name: str, revision: str | None) -> Path:
    local = os.path.isdir(name)  # noqa: PTH112  # Path's raises for a folder that may not be read
    return Path(name) if local else hub.small_files(name, revision)


def fingerprint_of(folder: Path, saved: Mapping[str, Any]) -> str:
    """The config and one row of each tensor: the same from a folder as from the Hub, and quick.

    Only the files go into it, so that pods of different releases agree.
    """
    settings = {field: value for field, value in saved.items() if field not in _COSMETIC}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    samples = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                row = tensor[:1] if len(tensor.get_shape()) > 1 else file.get_tensor(name)
                samples[name] = row.float().numpy().tobytes()
    for name in sorted(samples):
        digest.update(name.encode() + samples[name])
    return digest.hexdigest()[:16]
