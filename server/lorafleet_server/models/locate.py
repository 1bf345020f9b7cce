"""Finds a base model, on disk or on the Hub, and reads its config and its identity."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models import config
from lorafleet_server.models.checkpoint import weight_files
from lorafleet_server.models.config import ModelConfig, ModelError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class Model:
    folder: Path
    config: ModelConfig
    fingerprint: str


def locate(name: str, revision: str | None = None) -> Model:
    local = Path(name).is_dir()
    folder = Path(name) if local else _download(name, revision, _SMALL_FILES)
    try:
        config.refuse_unknown_architecture(read_object(folder / "config.json"))
        settings = config.from_transformers(AutoConfig.from_pretrained(folder).to_dict())
        if not local:  # only now, so that a refusal costs no download; the folder names the commit
            _download(name, folder.name, ["model*.safetensors"])
        return Model(folder, settings, _fingerprint(folder, settings))
    except FileNotFoundError as error:
        adapter = (folder / "adapter_config.json").exists()
        hint = " It is an adapter: serve its base, with --lora-modules." if adapter else ""
        raise ModelError(f"{name} is not a whole model ({error}).{hint}") from error
    except Refusal as refusal:
        raise ModelError(f"{name}: {refusal.message}") from refusal
    except (SafetensorError, StrictDataclassError, OSError, KeyError, ValueError) as error:
        raise ModelError(f"{name} has a damaged file: {error}") from error


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # the client's transport errors differ between its releases
        cause = str(error).splitlines()[0]
        raise ModelError(f"{name} is not a folder, and the Hub did not give it: {cause}") from error


def _fingerprint(folder: Path, settings: ModelConfig) -> str:
    """The config and one row of each tensor: the same from a folder as from the Hub, and quick."""
    digest = hashlib.sha256(json.dumps(dataclasses.asdict(settings), sort_keys=True).encode())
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
