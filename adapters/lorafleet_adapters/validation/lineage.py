"""Whether the base that an adapter's config names is the one that it is served on.

Only names and commits are compared, with no call to the Hub. Mirrors and quantised copies keep a
model's name, so they count as that model. A local folder's name proves nothing either way.
"""

import re
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.reading import mlx
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import printable
from lorafleet_adapters.sources.files import CONFIG

_LONGEST_NAME = 4096  # a path's
_HUB_ID = re.compile(r"[a-z0-9][a-z0-9-]{0,95}/\w[\w.-]{0,95}", re.ASCII | re.IGNORECASE)
_IN_CACHE = re.compile(r"(?:^|/)models--([^/]+?)--([^/]+)(?:/snapshots/(\w+))?$")
# A relative path has the form of a Hub id. These are the folders that trainers use.
_LOCAL = re.compile(
    r"((base|local|hf|pre-?trained|merged|saved)-?)?(model|llm|checkpoint|ckpt|weight|output|out"
    r"|save|run|result|experiment|artifact|download|cache|data|tmp|workspace|merged|pretrained)s?/"
    r"|.*/checkpoint-\d+$",
    re.IGNORECASE,
)
# What mirrors and quantised copies add to a model's name.
_DECORATION = re.compile(
    r"^meta-|-(unsloth|bnb|awq|gptq|gptqmodel|autoround|mlx|hf|gguf|exl\d|hqq|marlin|gemm|sharded"
    r"|safetensors|quantized|quantised|dynamic|bf16|(nv|mx)?fp\d+(a\d+)?|nf4|int\d|q\d|\d+-?bits?"
    r"|w\da\d+|g\d+|\d+g|dwq|kv|block|actorder(-true|-false)?)(?![^-])"
)
_AS_TRAINED = "The shapes fit, but its answers are as trained only if the weights are the same."


def other_base(folder: Path, base: BaseDescription) -> str | None:
    """Returns a warning if the adapter names another Hub model or commit than `base`."""
    named, revision = _named(folder)
    trained_on = _hub_id(named)
    served_on = _hub_id(base.name) or (base.name if base.commit else None)
    if not (trained_on and served_on):
        return None
    if not _is_named(trained_on, base):
        return printable(f"it names {trained_on} as its base, not {served_on}. {_AS_TRAINED}")
    # A mirror has commits of its own, and a branch or a tag may stand for any.
    commit = revision.lower() if re.fullmatch("[0-9a-fA-F]{7,64}", revision) else ""
    if (
        trained_on.lower() == served_on.lower()
        and base.commit
        and not base.commit.startswith(commit)
    ):
        problem = f"it names commit {commit} of {served_on} as its base, not {base.commit}."
        return f"{problem} {_AS_TRAINED}"
    return None


def other_name(named: str | None, base: BaseDescription) -> str | None:
    """Returns a warning if the names differ at all, even where one is only a local folder's."""
    if not named or _is_named(named, base):
        return None
    return f"it names {named} as its base, not {base.name}. {_AS_TRAINED}"


def pinned_revision(folder: Path, base_name: str) -> str | None:
    """The branch, tag or commit of the Hub model `base_name` that the adapter was trained on."""
    named, revision = _named(folder)
    same = (_hub_id(named) or named).strip("/").lower() == base_name.strip("/").lower()
    # Unsloth writes its own name there, which is no revision of any model.
    return revision if same and revision not in ("", "unsloth") else None


def _named(folder: Path) -> tuple[str, str]:
    """The base's name and revision, each empty if the config has none."""
    saved = read_object(folder / CONFIG)
    name = saved.get("model" if mlx.is_mlx(saved) else "base_model_name_or_path")
    name, revision = (
        v.strip() if isinstance(v, str) else "" for v in (name, saved.get("revision"))
    )
    cached = _IN_CACHE.search(_as_path(name))  # a snapshot's folder is named by its commit
    return name, (cached and cached[3]) or revision


def _hub_id(name: str) -> str | None:
    name = _as_path(name)
    if cached := _IN_CACHE.search(name):
        return f"{cached[1]}/{cached[2]}"
    return name if _HUB_ID.fullmatch(name) and not _LOCAL.match(name) else None


def _is_named(name: str, base: BaseDescription) -> bool:
    return _model_name(name) in (_model_name(base.name), _model_name(base.served_name))


def _model_name(name: str) -> str:
    """A model's bare name: without its owner, its folders and a mirror's suffixes."""
    last = re.split("/|--", re.sub(r"/snapshots/\w+$", "", _as_path(name)))[-1]
    return _DECORATION.sub("", re.sub(r"_|(?<!\d)\.|\.(?!\d)", "-", last.lower()))


def _as_path(name: str) -> str:
    return name[-_LONGEST_NAME:].strip().replace("\\", "/").rstrip("/")
