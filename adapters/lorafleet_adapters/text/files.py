"""A folder's tokenizer files, read as far as that is possible without transformers."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from lorafleet_adapters.reading.text import read_object, read_text, refuse_stand_ins
from lorafleet_adapters.sources.files import TEMPLATES, VOCABULARY_FILES
from lorafleet_adapters.text.behaviour import digest_of

SETTINGS, NAMES, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
FAST, PIECES = "tokenizer.json", "tokenizer.model"
DEFAULT, TOOL_USE = "default", "tool_use"  # the templates that transformers picks by itself
# Settings from which transformers builds another tokenizer out of the same vocabulary.
BUILT_IN = ("legacy", "add_prefix_space", "split_special_tokens")
# transformers passes every setting to the tokenizer's class. With these, it would open other files
# or ask for remote code.
_LEADS_ELSEWHERE = re.compile(r".*_(files?|path)|vocab|merges|init_inputs|auto_map")
# These differ from one trainer's copy to the next, and play no part in encoding a text.
_IRRELEVANT = (
    *("chat_template", "model_max_length", "padding_side", "truncation_side"),
    *("is_local", "local_files_only"),
)


class TokenizerFiles:
    """The tokenizer files in a base's or an adapter's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        saved = {n: read_object(folder / n) for n in (SETTINGS, NAMES, ADDED) if self.has(n)}
        self.saved_settings = saved.get(SETTINGS, {})
        # The small files, by name, with only what may decide how a text is encoded.
        self.small = {n: f if n == ADDED else _kept(f) for n, f in saved.items()}
        self.large = [name for name in (FAST, *VOCABULARY_FILES) if self.has(name)]

    def has(self, name: str) -> bool:
        """Whether the folder has this file."""
        return (self.folder / name).is_file()

    @property
    def has_vocabulary(self) -> bool:
        """Whether transformers can build a tokenizer from these files alone."""
        return any(
            set(s) <= set(self.large) for s in ([FAST], [PIECES], ["vocab.json", "merges.txt"])
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that transformers would pass to the tokenizer's class."""
        settings = self.small.get(SETTINGS, {})
        if "added_tokens_decoder" in settings:  # as in transformers
            return settings
        return settings | self.small.get(NAMES, {})

    @property
    def declared_class(self) -> str:
        """The class that the files name, without `Fast`, or an empty text."""
        return str(self.settings.get("tokenizer_class") or "").removesuffix("Fast")

    @property
    def names_remote_code(self) -> bool:
        """Whether the files name a class in Python code of their own."""
        return "auto_map" in self.saved_settings

    def digests(self) -> dict[str, str]:
        """A digest of each file, by name, without the settings that do not affect encoding."""
        digests = {name: digest_of(fields) for name, fields in self.small.items()}
        for name in self.large:
            with (self.folder / name).open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests

    def templates(self) -> dict[str, str]:
        """The chat templates by name. As in transformers, files replace those in the config."""
        paths = {DEFAULT: self.folder / "chat_template.jinja"}
        paths |= {path.stem: path for path in sorted((self.folder / TEMPLATES).glob("*.jinja"))}
        found = _by_name({name: read_text(path) for name, path in paths.items() if path.is_file()})
        found = found or _by_name(self.saved_settings.get("chat_template"))
        if not found and self.has("chat_template.json"):  # the processor's
            found = _by_name(read_object(self.folder / "chat_template.json").get("chat_template"))
        return found

    def cause(self, failure: str) -> str:
        """Explains a failure to load. transformers takes a bad tokenizer.model for tiktoken's."""
        if self.has(PIECES) and not self.has(FAST) and "tiktoken" in failure.lower():
            return f"{PIECES} is not a SentencePiece model, and there is no {FAST}"
        return failure

    def copy_to(self, target: Path) -> None:
        """Copies what transformers may safely read of untrusted files, as the UTF-8 it expects."""
        for name, fields in self.small.items():
            (target / name).write_text(json.dumps(fields))
        for name in self.large:
            if name == PIECES:
                refuse_stand_ins(self.folder / name)
                (target / name).symlink_to((self.folder / name).absolute())
            else:
                (target / name).write_text(read_text(self.folder / name), encoding="utf-8")


def _kept(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        k: v
        for k, v in settings.items()
        if k not in _IRRELEVANT and not _LEADS_ELSEWHERE.fullmatch(k)
    }


def _by_name(saved: Any) -> dict[str, str]:
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    named = saved if isinstance(saved, dict) else {DEFAULT: saved}
    return {
        str(name): source.replace("\r\n", "\n")
        for name, source in named.items()
        if source and source.strip()
    }
