"""Writes an adapter's tokenizer and templates as files that transformers loads, for `merge`."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from lorafleet_adapters.artifact import Text
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.sources.files import TEMPLATES
from lorafleet_adapters.text.files import DEFAULT, FAST, SETTINGS
from lorafleet_server.text.tokenization.adapter_vocabulary import backend_of
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from lorafleet_server.text.tokenization.vocabulary import FastVocabulary, load_pretrained


def write_tokenizer(
    base: Path, plain: Tokenizer, adapted: Tokenizer, text: Text, output: Path
) -> None:
    """Writes `adapted`, which is the base's tokenizer `plain` with the adapter's `text`."""
    if text.tokenizer:
        fast = backend_of(text.tokenizer.read())
        fast.save(str(output / FAST))
        named = {k: v for k, v in adapted.special_tokens.items() if fast.token_to_id(v) is not None}
        # The class that takes tokenizer.json as it is.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **_as_settings(named, {})}
        settings["split_special_tokens"] = fast.encode_special_tokens
    else:
        settings = _write_changed_copy(base, plain, adapted, text, output)
    (output / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    shutil.rmtree(output / TEMPLATES, ignore_errors=True)  # the base's
    for name, source in adapted.sources.items():
        if not re.fullmatch(r"[\w. -]{1,200}", name):
            raise invalid(f"its chat template {name!r} has a name that no file can have.")
        path = output / ("chat_template.jinja" if name == DEFAULT else f"{TEMPLATES}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")
    if text.tokenizer:
        _check_as_loaded(output, fast, [])
    elif isinstance(adapted.vocabulary, FastVocabulary) and (text.added_tokens or text.affixes):
        _check_as_loaded(output, adapted.vocabulary.fast, text.affixes)


def _check_as_loaded(output: Path, fast: Any, affixes: list[list[int]]) -> None:
    """Refuses files that transformers would load as another tokenizer, as some families do."""
    full, wanted = load_pretrained(output), FastVocabulary(fast)
    loaded = FastVocabulary(full.backend_tokenizer)
    ours, theirs = wanted.behaviour(), loaded.behaviour()
    ours["affixes"] = affixes or ours["affixes"]
    ours["flags"]["special"] = theirs["flags"]["special"]  # as a named token becomes on loading
    if (theirs, loaded.added_tokens) != (ours, wanted.added_tokens):
        raise Refusal(
            Reason.UNSUPPORTED_FEATURE,
            f"transformers would load its tokenizer as a {type(full).__name__}, which splits "
            "texts otherwise. Serve the adapter as it is.",
        )


def _write_changed_copy(
    base: Path, plain: Tokenizer, adapted: Tokenizer, text: Text, output: Path
) -> dict[str, Any]:
    """Writes the vocabulary, and returns the settings that go with it."""
    if isinstance(adapted.vocabulary, FastVocabulary):
        load_pretrained(base).save_pretrained(output)
        if text.added_tokens or text.affixes:
            saved = json.loads(adapted.vocabulary.fast.to_str())
            if text.affixes:
                saved["post_processor"] = _adding(text.affixes, adapted.vocabulary)
            (output / FAST).write_text(json.dumps(saved), encoding="utf-8")
    else:
        for path in base.glob("tokeniz*"):
            shutil.copyfile(path, output / path.name)
    # A renamed token's old name would come back as a new token, which has no embedding.
    names = {token["id"]: token["content"] for token in text.added_tokens}
    renamed = {old: names[i] for old, i in plain.vocabulary.added_tokens.items() if i in names}

    def respelled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: respelled(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(respelled, value))
        return renamed.get(value, value)

    settings = _as_settings(text.special_tokens, respelled(read_object(output / SETTINGS)))
    if "added_tokens_decoder" in settings or adapted.is_chatglm:
        added = {str(t["id"]): {k: t[k] for k in t if k != "id"} for t in text.added_tokens}
        settings["added_tokens_decoder"] = settings.get("added_tokens_decoder", {}) | added
    return settings


def _as_settings(named: dict[str, str], settings: dict[str, Any]) -> dict[str, Any]:
    """transformers takes a setting for a named token only if its name ends in `_token`."""
    usual = {name: token or None for name, token in named.items() if name.endswith("_token")}
    others = {name: token for name, token in named.items() if name not in usual}
    return settings | usual | ({"extra_special_tokens": others} if others else {})


def _adding(affixes: list[list[int]], vocabulary: FastVocabulary) -> dict[str, Any]:
    """A post-processor, as tokenizer.json has it."""
    special = {
        name: {"id": name, "ids": ids, "tokens": list(map(vocabulary.fast.id_to_token, ids))}
        for name, ids in zip(("before", "after"), affixes, strict=True)
    }
    before, after = ({"SpecialToken": {"id": name, "type_id": 0}} for name in special)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [before, first, after],
        "pair": [before, first, after, before, second, after],
        "special_tokens": special,
    }
