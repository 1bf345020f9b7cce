"""The vocabulary of an adapter that brings a whole tokenizer.

Such a tokenizer is untrusted code: its patterns may backtrack for hours, and its normaliser may
double a text forty times. So it runs in a worker process, and the pod keeps only a table of each
token's bytes. That also keeps streams from pausing while a large one is parsed.
"""

import array
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import tokenizers

from lorafleet_adapters.artifact import OwnTokenizer
from lorafleet_adapters.refusal import invalid, printable
from lorafleet_adapters.text.chat import Messages
from lorafleet_adapters.text.loader import LONGEST_TOKEN
from lorafleet_adapters.workers.pool import WorkerLost, WorkerPool
from lorafleet_adapters.workers.process import serve_jobs
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.tokenization.vocabulary import FastVocabulary

LOAD_SECONDS = 20.0  # of CPU time
ENCODE_SECONDS = 2.0  # and one more for each `_CHARACTERS_A_SECOND`
_CHARACTERS_A_SECOND = 200_000
_MEMORY_BYTES = 1 << 30
_LOADED_BYTES = 32 << 20  # of JSON in one worker, whose tokenizers take some ten times that
_TABLE_BYTES = 1 << 24
_MOST_TOKENS_A_BYTE = 16  # NFKC makes 33 bytes of one character's 3

_workers = WorkerPool(__name__)
_loaded: dict[str, tuple[FastVocabulary, int]] = {}  # in a worker: by digest, with their sizes


class AdapterVocabulary:
    """A `Vocabulary` that encodes in a worker, and decodes from a table."""

    def __init__(self, tokenizer: OwnTokenizer) -> None:
        # Adapters share this object, so it may outlive the artifact that it came from.
        self._digest, self._data = tokenizer.digest, tokenizer.read()
        try:
            added, hidden, later, first = self._call_worker(LOAD_SECONDS, "tables", "")
        except ValueError as error:
            raise invalid(f"its tokenizer cannot be loaded: {error}.") from error
        self.size = len(later)
        self.added_tokens: dict[str, int] = added
        self.hidden: set[int] = set(hidden)
        self._later = _Table(later)
        self._first = _Table(first) if first else self._later

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        task = "encode_with_affixes" if add_special_tokens else "encode"
        try:
            return list(
                self._call_worker(ENCODE_SECONDS + len(text) / _CHARACTERS_A_SECOND, task, text)
            )
        except ValueError as error:
            problem = f"The adapter's tokenizer cannot encode this text: {error}."
            raise InvalidRequest("prompt", problem) from error

    def encode_chat(self, messages: Messages) -> None:
        return None

    def token_id(self, piece: str) -> int | None:
        if piece in self.added_tokens:
            return self.added_tokens[piece]
        found: int | None = self._call_worker(ENCODE_SECONDS, "token_id", piece)
        return found

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        return (self._first if first else self._later)[token] if 0 <= token < self.size else b""

    def _call_worker(self, seconds: float, task: str, text: str) -> Any:
        """Runs a task. The tokenizer's megabytes are sent only to a worker that lacks them."""
        try:
            reply = _workers.run(seconds, self._digest, None, task, text)
            if reply is None:
                reply = _workers.run(seconds + LOAD_SECONDS, self._digest, self._data, task, text)
        except WorkerLost:
            raise ValueError("it takes too much time or memory") from None
        result, problem = reply
        if problem:
            raise ValueError(problem)
        return result


class _Table:
    """A list of bytes, in a fifth of the memory. JSON carries them as Latin-1."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._data = "".join(texts).encode("latin-1")
        self._starts = array.array("I", itertools.accumulate(map(len, texts), initial=0))

    def __getitem__(self, index: int) -> bytes:
        return self._data[self._starts[index] : self._starts[index + 1]]


def backend_of(data: bytes) -> Any:
    """The `tokenizers.Tokenizer` that an artifact holds."""
    saved = json.loads(data)
    fast = tokenizers.Tokenizer.from_str(json.dumps(saved["json"]))
    fast.encode_special_tokens = saved["split_special_tokens"]
    return fast


def _run(digest: str, data: bytes | None, task: str, text: str) -> tuple[Any, str] | None:
    """In the worker: the result and why there is none, or None if it needs `data`."""
    try:
        if digest in _loaded:
            _loaded[digest] = _loaded.pop(digest)
        elif data is None:
            return None
        else:
            while _loaded and sum(n for _, n in _loaded.values()) + len(data) > _LOADED_BYTES:
                del _loaded[next(iter(_loaded))]
            _loaded[digest] = FastVocabulary(backend_of(data)), max(len(data), _LOADED_BYTES // 64)
        return _do(_loaded[digest][0], task, text), ""
    except BaseException as error:  # a panic in `tokenizers` is no Exception
        return None, printable(str(error) or type(error).__name__)


def _do(vocabulary: FastVocabulary, task: str, text: str) -> Any:
    if task == "token_id":
        return vocabulary.token_id(text)
    if task == "tables":
        later, first = (_spellings(vocabulary, first) for first in (False, True))
        return vocabulary.added_tokens, list(vocabulary.hidden), later, first != later and first
    ids = vocabulary.encode(text, task == "encode_with_affixes")
    if len(ids) > _MOST_TOKENS_A_BYTE * (len(text.encode()) + 64):
        raise ValueError(f"it makes more than {_MOST_TOKENS_A_BYTE} tokens of each byte")
    return ids


def _spellings(vocabulary: FastVocabulary, first: bool) -> list[str]:
    size = max(vocabulary.fast.get_vocab().values()) + 1  # ids may have gaps
    texts = [vocabulary.token_bytes(token, first).decode("latin-1") for token in range(size)]
    if max(map(len, texts)) > LONGEST_TOKEN or sum(map(len, texts)) > _TABLE_BYTES:
        raise ValueError(f"a token has over {LONGEST_TOKEN:,} bytes, or all over {_TABLE_BYTES:,}")
    return texts


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    serve_jobs(_run, _MEMORY_BYTES)
