"""Downloads a base's files from the Hub, and waits out its rate limit."""

import glob
import logging
import random
import time
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from lorafleet_server.models.spec import ModelError

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_PATIENCE_SECONDS = 1800  # for rate limits, in one download; the Hub's window is 300 s
_LONGEST_GUESS_SECONDS = 60


def small_files(name: str, revision: str | None) -> Path:
    """Downloads the configs and the tokenizer. Returns their folder, named for its commit."""
    folder = _download(name, revision, _SMALL_FILES, ignored="*/*")
    # With configs that are here already, since the client warns when nothing matches.
    templates = ["additional_chat_templates/*.jinja", "config.json", "tokenizer_config.json"]
    return _download(name, folder.name, templates)


def weights(name: str, commit: str, shards: Iterable[str]) -> None:
    """Downloads the weights. `shards` are the files that its index names, if it has one."""
    patterns = [glob.escape(shard) for shard in shards] or ["gptq_model*.safetensors"]
    _download(name, commit, ["model.safetensors", *patterns])


def _download(
    name: str, revision: str | None, patterns: list[str], ignored: str | None = None
) -> Path:
    waited = 0.0
    while True:
        try:
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
                )
            )
        except Exception as error:  # the client's transport errors differ between its releases
            seconds = _pause_after(error, waited)
            if seconds is None or waited + seconds > _PATIENCE_SECONDS:
                cause, at = str(error).partition("\n")[0], f" at {revision}" if revision else ""
                message = f"{name} is not a folder, and the Hub did not give it{at}: {cause}"
                raise ModelError(message) from error
        log.warning(
            "The Hub's rate limit is reached. Asking for %s again in %.0f s.", name, seconds
        )
        time.sleep(seconds)
        waited += seconds


def _pause_after(error: BaseException | None, waited: float) -> float | None:
    """How long to wait, if the error is a 429. The client itself retries only some of those."""
    while error and not (isinstance(error, HfHubHTTPError) and error.response.status_code == 429):
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError):
        return None
    headers, seconds = error.response.headers, min(waited, _LONGEST_GUESS_SECONDS)
    window = parse_ratelimit_headers(headers)
    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        seconds = float(asked)
    elif window and not window.remaining:
        seconds = window.reset_in_seconds
    # A pool's pods start together, and must not all come back together.
    return max(seconds, 1) * random.uniform(1, 1.2)
