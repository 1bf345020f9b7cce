"""Enforces a constraint on an answer: llguidance says which tokens may come next.

It runs beside the tokenizer, and sends the engine a bit mask for each token. A mask is made while
the engine runs that token's forward pass, and a slow one delays only its own answer. With
speculation, the masks for a draft's positions are made in the same pass.
"""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.workers.threads import fork_safe_executor
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.request import Constraint
from lorafleet_server.text.structured import complexity, validation
from lorafleet_server.text.tokenization.lru_cache import LruCache
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from lorafleet_server.text.tokenization.vocabulary import Vocabulary

_SPECIAL = b"\xff"  # llguidance's mark on a token that no text may match
_LARGE_GRAMMAR = 1 << 16  # characters; its matcher may take tens of megabytes
# Room for a model's own way of indenting, and none for blank space without end.
_WHITESPACE = r"[ \n\r\t]{1,32}"
_vocabularies: LruCache[LLTokenizer] = LruCache(8)
# Threads of their own, so that no mask waits behind a long prompt or a schema being compiled, and
# no cheap mask behind costly ones.
_mask_threads = fork_safe_executor(None, "mask")
_costly_mask_threads = fork_safe_executor(2, "costly-mask")
_MASK_SECONDS, _BURST_SECONDS = 0.01, 0.25


@dataclass
class _CpuBudget:
    """A token bucket of CPU time, for one request's masks."""

    seconds: float = _BURST_SECONDS

    def spend(self, seconds: float) -> None:
        left = self.seconds + _MASK_SECONDS - seconds
        self.seconds = max(-_BURST_SECONDS, min(left, _BURST_SECONDS))


class GrammarMatcher:
    """One answer's state in a grammar. Its methods may take seconds, mostly without the GIL."""

    def __init__(self, matcher: LLMatcher, parameter: str) -> None:
        self._matcher = matcher
        self._parameter = parameter
        self._shared = False
        self._budget = _CpuBudget()

    @classmethod
    def compile(
        cls, constraint: Constraint, tokenizer: Tokenizer, vocab_size: int
    ) -> "GrammarMatcher":
        """Validates and compiles a constraint, for a model with `vocab_size` logits."""
        try:
            validation.check(grammar := _grammar(constraint))
            key = (tokenizer.vocabulary, tokenizer.stop_tokens, vocab_size)
            tokens = _vocabularies.get(key, lambda: _tokens(*key))
            matcher = (_large if len(grammar) > _LARGE_GRAMMAR else _small)(grammar, tokens)
        except (ValueError, TypeError, RecursionError) as error:
            raise _refusal(constraint.parameter, str(error)) from error
        return cls(matcher.deep_copy(), constraint.parameter)

    def copy(self) -> "GrammarMatcher":
        """A copy of a matcher that has read no token. It shares memory until its answer begins."""
        other = GrammarMatcher(self._matcher, self._parameter)
        other._shared, other._budget = True, self._budget
        return other

    def mask(self) -> bytes:
        """A bit for each token that may come next."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _refusal(self._parameter, self._matcher.get_error())
        return mask

    def mask_after(self, *tokens: int) -> bytes | None:
        """Reads tokens, and returns the next mask, or None once the answer is complete."""
        if self._shared:
            self._matcher, self._shared = self._matcher.deep_copy(), False
        for token in tokens:
            self._matcher.consume_token(token)
        mask = self.mask()
        return None if self._matcher.is_stopped() else mask

    def masks_after(self, tokens: Sequence[int], draft: Sequence[int]) -> list[bytes]:
        """As `mask_after`, and then a mask after each token of `draft`, which is not read.

        They end where the grammar forbids the draft or is complete, so the engine stops there.
        """
        if (mask := self.mask_after(*tokens)) is None:
            return []
        masks, ahead = [mask], None
        for token in draft:
            if token // 8 >= len(masks[-1]) or not masks[-1][token // 8] >> token % 8 & 1:
                break
            # A copy, since not every grammar can be rolled back, and no error can.
            ahead = ahead or self._matcher.deep_copy()
            ahead.consume_token(token)
            mask = ahead.compute_bitmask()
            if ahead.is_stopped():
                break
            masks.append(mask)
        return masks

    async def next_masks(self, tokens: Sequence[int], draft: Sequence[int]) -> list[bytes]:
        """Runs `masks_after` on a thread, in a separate pool if this request's masks are costly."""

        def timed() -> list[bytes]:
            begun = time.thread_time()
            masks = self.masks_after(tokens, draft)
            self._budget.spend(time.thread_time() - begun)
            return masks

        def if_cheap() -> list[bytes] | None:  # asked late: a request's choices all queue at once
            return timed() if self._budget.seconds > 0 else None

        loop = asyncio.get_running_loop()
        masks = await loop.run_in_executor(_mask_threads, if_cheap)
        return await loop.run_in_executor(_costly_mask_threads, timed) if masks is None else masks


def _grammar(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(
            constraint.value, {"whitespace_pattern": _WHITESPACE}
        )
    if constraint.kind == "choice":
        if not constraint.value:
            raise ValueError("there is nothing to choose from")
        texts = (json.dumps(text, ensure_ascii=False) for text in constraint.value)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(texts)}")
    if constraint.kind == "regex":
        return LLMatcher.grammar_from_regex(constraint.value)
    return LLMatcher.grammar_from_lark(validation.as_lark(constraint.value))


def _matcher(grammar: str, tokens: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=complexity.limits(grammar))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


# Cached and then copied, since a client tends to send the same schema every time.
_small, _large = functools.lru_cache(32)(_matcher), functools.lru_cache(4)(_matcher)


def _refusal(parameter: str, cause: str) -> InvalidRequest:
    return InvalidRequest(parameter, f"{parameter} cannot be enforced: {cause.strip()}")


def _tokens(vocabulary: Vocabulary, stop_tokens: frozenset[int], vocab_size: int) -> LLTokenizer:
    size = min(vocabulary.size, vocab_size)
    # It needs an end token. A model with none is given one that it has no logit for.
    ends = sorted(token for token in stop_tokens if 0 <= token < vocab_size) or [vocab_size]
    source = _GrammarVocabulary(vocabulary, size, ends)
    return LLTokenizer(TokenizerWrapper(source), eos_token=ends)


class _GrammarVocabulary:
    """A vocabulary as llguidance reads one, with the same bytes that replies are made of.

    `llguidance.hf.from_tokenizer` does not serve: it would run an adapter's untrusted tokenizer in
    this process, and it fails for ChatGLM, for WordPiece and for a head smaller than the
    vocabulary.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, ends: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = ends[0]
        self.tokens = [vocabulary.token_bytes(token) for token in range(size)]
        self.tokens += [b""] * (ends[-1] + 1 - size)
        for token in {*vocabulary.hidden, *ends}:
            if token < len(self.tokens):
                self.tokens[token] = _SPECIAL + self.tokens[token]
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """Text that a grammar forces, in the tokens that the model is used to if they are exact."""
        # After a line break, SentencePiece puts no space of its own before the text.
        with contextlib.suppress(InvalidRequest, Refusal):  # from an adapter's own tokenizer
            for before in ("", "\n"):
                ids = self._vocabulary.encode(before + data.decode(), add_special_tokens=False)
                parts = [self.tokens[i] if i < len(self.tokens) else _SPECIAL for i in ids]
                for skipped in range(3):
                    if b"".join(parts[skipped:]) == data:
                        return ids[skipped:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            if (end := next((e for e in ends if data[start:e] in self._ids), None)) is None:
                break
            ids.append(self._ids[data[start:end]])
            start = end
        return ids
