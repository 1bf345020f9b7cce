"""Tokenizer files beside an adapter. Trainers copy the base's; ones that differ are refused."""

from pathlib import Path
from typing import Any

from lorafleet_adapters.base import BaseDescription, template_digest
from lorafleet_adapters.reading.text import read_object, read_text
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import TEXT_FILES


def check(folder: Path, base: BaseDescription) -> None:
    for name in TEXT_FILES:
        path = folder / name
        if not path.is_file():
            continue
        saved = read_object(path) if path.suffix == ".json" else {"chat_template": read_text(path)}
        try:
            _check_added_tokens(name, _added_tokens(name, saved), base)
            if name != "added_tokens.json":
                _check_template(name, saved.get("chat_template"), base)
                _check_stop_tokens(name, saved, base)
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise invalid(f"{name} is not as transformers writes it: {error!r}.") from error


def _added_tokens(name: str, saved: dict[str, Any]) -> dict[str, int]:
    if name == "added_tokens.json":
        return saved
    by_id = saved.get("added_tokens_decoder") or {}
    return {token["content"]: int(number) for number, token in by_id.items()} | {
        token["content"]: token["id"] for token in saved.get("added_tokens") or []
    }


def _check_added_tokens(name: str, added: dict[str, int], base: BaseDescription) -> None:
    texts = {number: text for text, number in base.added_tokens.items()}
    for text, number in added.items():
        if number >= base.tokenizer_size or texts.get(number, text) != text:
            raise unsupported(f"{name} adds the token {text!r} (id {number}) to the base's")


def _check_template(name: str, template: Any, base: BaseDescription) -> None:
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if template and template_digest(template) not in base.chat_templates:
        raise unsupported(
            f"{name} gives the adapter a chat template of its own",
            "Start the pool with that template as --chat-template, or remove it from the adapter "
            "if the base's will do.",
        )


def _check_stop_tokens(name: str, saved: dict[str, Any], base: BaseDescription) -> None:
    token, ids = saved.get("eos_token"), saved.get("eos_token_id")
    text = token["content"] if isinstance(token, dict) else token
    for stop in [text, *(ids if isinstance(ids, list) else [ids])]:
        if stop is not None and stop not in {*base.stop_tokens, *base.stop_tokens.values()}:
            raise unsupported(
                f"{name} gives the adapter a stop token of its own, {stop!r}",
                "Remove that file from the adapter if the base's stop tokens will do.",
            )
