"""Finds a base model, on disk or on the Hub, and reads its architecture and its fingerprint."""

import contextlib
import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from lorafleet_adapters.modules import EMBEDDING, HEAD, canonical
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models.families import pretrained
from lorafleet_server.models.loading import hub, quantised
from lorafleet_server.models.loading.checkpoint import weight_files
from lorafleet_server.models.spec import BaseFiles, ModelError, ModelSpec, NoNativeFamily

_COMPARED_ROWS = 4096
_COSMETIC = ("transformers_version", "_name_or_path", "use_cache")
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # by safetensors' names
_DAMAGE = (SafetensorError, StrictDataclassError, OSError, LookupError, ValueError, TypeError)


def locate(name: str, revision: str | None = None) -> BaseFiles:
    """Finds a base to serve or to merge into, and downloads it if it is on the Hub."""
    folder = small_files(name, revision)
    with _explain_failure(name, folder):
        saved = read_object(folder / "config.json")
        base = _read_architecture(name, folder, saved)
        base = _with_quantisation(base, saved)
        if base.commit:  # only now, so that a refusal costs no download
            hub.weights(name, base.commit, set(_weight_map(folder).values()))
        base = _with_saved_tie(_with_saved_dtype(base))
        return replace(base, fingerprint=fingerprint_of(folder, saved))


def locate_shapes(name: str, revision: str | None = None) -> BaseFiles:
    """Finds a base without its weights, however they are quantised. It has no fingerprint."""
    folder = small_files(name, revision)
    with _explain_failure(name, folder):
        saved = read_object(folder / "config.json")
        return _with_saved_tie(_read_architecture(name, folder, saved))


def with_tokenizer(model: Path, tokenizer: Path, scratch: Path) -> Path:
    """Fills `scratch` with links to a separate tokenizer's files and to the model's configs."""
    own = ("config.json", "generation_config.json")
    theirs = [path for path in tokenizer.iterdir() if path.name not in own]
    for path in (*theirs, *(model / file for file in own)):
        (scratch / path.name).symlink_to(path.absolute())
    return scratch


def commit_of(name: str, folder: Path) -> str:
    """The base's commit on the Hub, by which the cache names its folder. A local one has none."""
    return "" if folder == Path(name) else folder.name


def has_weights(folder: Path) -> bool:
    """Whether all of the model's weight files are in the folder."""
    return all(path.exists() for path in weight_files(folder))


def _read_architecture(name: str, folder: Path, saved: Mapping[str, Any]) -> BaseFiles:
    """Takes the native family if there is one, and otherwise transformers' own class."""
    commit = commit_of(name, folder)
    try:
        config = pretrained.model_config(pretrained.text_config(saved), None, folder)
    except NoNativeFamily as error:
        why_not_native = str(error)
    else:
        return BaseFiles(folder, config.spec(), config, "", commit)
    from lorafleet_server.models.transformers import architecture  # which takes seconds

    spec = architecture.spec_of(architecture.build(architecture.read_config(folder)))
    return BaseFiles(folder, spec, None, "", commit, why_not_native)


def _with_quantisation(base: BaseFiles, saved: Mapping[str, Any]) -> BaseFiles:
    if base.native:
        quantisation = quantised.read_format(saved, base.folder)
        return replace(base, native=replace(base.native, quantisation=quantisation))
    stated = saved.get("quantization_config") or {}
    if method := stated.get("quant_method") or quantised.read_format(saved, base.folder):
        raise ModelError(
            f"the model is quantised with {method}, which is read only for native families. Use "
            f"its unquantised version: {base.why_not_native}"
        )
    return base


def _with_saved_dtype(base: BaseFiles) -> BaseFiles:
    """A config may state none, as gpt-oss's does. It is then the one that most weights have."""
    if base.spec.checkpoint_dtype != "None":
        return base
    counts: Counter[str] = Counter()
    for path in weight_files(base.folder):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    spec = replace(base.spec, checkpoint_dtype=_DTYPES[max(_DTYPES, key=counts.__getitem__)])
    return replace(base, spec=spec, native=base.native and replace(base.native, described=spec))


def _with_saved_tie(base: BaseFiles) -> BaseFiles:
    """transformers unties a saved head that differs from the embedding, despite the config."""
    if not (base.spec.tied_head and _has_own_head(base.folder, base.spec)):
        return base
    native = base.native and replace(base.native, tied_head=False)
    return replace(base, spec=replace(base.spec, tied_head=False), native=native)


def _has_own_head(folder: Path, spec: ModelSpec) -> bool:
    """Without the weights to compare, any head that the index lists counts as its own."""
    names = spec.aliases | {canonical(spec.paths.get(end, end)): end for end in (EMBEDDING, HEAD)}
    holders = _files_by_key(folder) if has_weights(folder) else {}
    keys = {}
    for key in holders or _weight_map(folder):
        module, _, attribute = canonical(key).rpartition(".")
        if attribute != "bias":
            keys[names.get(module), attribute] = key
    head, embedding = keys.get((HEAD, "weight")), keys.get((EMBEDDING, "weight"))
    if not (holders and head):  # a quantised head's tensors have other names
        return any(module == HEAD for module, _ in keys)
    if not embedding:
        return False
    one, other = (holders[key].get_slice(key) for key in (head, embedding))
    starts = range(0, max(one.get_shape()[0], other.get_shape()[0]), _COMPARED_ROWS)
    blocks = (slice(start, start + _COMPARED_ROWS) for start in starts)
    return not all(torch.equal(one[rows], other[rows]) for rows in blocks)


def _files_by_key(folder: Path) -> dict[str, Any]:
    """The open file that holds each tensor."""
    files = (safe_open(path, "pt") for path in weight_files(folder))
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's shard, if there is an index."""
    index = folder / "model.safetensors.index.json"
    return dict(read_object(index)["weight_map"]) if index.exists() else {}


@contextlib.contextmanager
def _explain_failure(name: str, folder: Path) -> Iterator[None]:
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
    """The folder with a base's configs and tokenizer, which are downloaded if need be."""
    local = os.path.isdir(name)  # noqa: PTH112  # Path's raises for a folder that may not be read
    return Path(name) if local else hub.small_files(name, revision)


def fingerprint_of(folder: Path, saved: Mapping[str, Any]) -> str:
    """Hashes the config and one row of each tensor, which is quick and independent of the path.

    Only the files go into it, so that pods of different releases agree.
    """
    settings = {field: value for field, value in saved.items() if field not in _COSMETIC}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    holders = _files_by_key(folder)
    for key in sorted(holders):  # one at a time, since a row of stacked experts is a whole expert
        tensor = holders[key].get_slice(key)
        row = tensor[:1] if len(tensor.get_shape()) > 1 else holders[key].get_tensor(key)
        digest.update(key.encode() + row.float().numpy().tobytes())
    return digest.hexdigest()[:16]
