"""A request's progress through the engine. No tensors here."""

import random
import time
from array import array

from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.cache.blocks import block_key
from lorafleet_server.engine.request import Request, Token


class Sequence:
    def __init__(self, request: Request, regime: str) -> None:
        self.request = request
        self.tokens = array("q", request.prompt)  # which numpy reads without a loop
        seed = request.sampling.seed
        self.random = random.Random(str(seed) if seed and seed < 0 else seed)  # it drops a sign
        self.regime = regime  # of the rotary angles that its keys are computed with
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.cached = 0  # prompt tokens that the prefix cache gave
        self.arrived = time.monotonic()
        self.queue_seconds: float | None = None  # until it was first scheduled
        self.blocks: list[int] = []
        self.keys: list[bytes] = []
        self.holds_adapter = False
        self.ticket = 0  # its place in the order of arrival
        self.due = 0  # the step from which it may take room from others
        self.has_processors = request.sampling.has_processors
        self.mask = request.sampling.first_mask  # for its next token, once it has come
        self.missed_mask = False  # a step has ended without it
        # The prompt's tokens with their log-probabilities, while some of those are still wanted.
        scores = request.sampling.prompt_logprobs is not None
        self.scored = [Token(request.prompt[0])] if scores else []

    def key(self, block: int) -> bytes:
        while len(self.keys) <= block:
            start = len(self.keys) * BLOCK_TOKENS
            root = (self.request.adapter, self.regime, self.request.sampling.cache_salt)
            parent = self.keys[-1] if self.keys else repr(root).encode()
            self.keys.append(block_key(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.keys[block]

    @property
    def blocks_needed(self) -> int:
        return -(-len(self.tokens) // BLOCK_TOKENS)

    @property
    def first_logits(self) -> int:
        """The first position whose logits are wanted. No cache can stand in for it."""
        return len(self.scored or self.tokens) - 1

    @property
    def lacks_mask(self) -> bool:
        return self.mask is None and self.request.sampling.first_mask is not None

    @property
    def is_paused(self) -> bool:
        return self.missed_mask and self.mask is None

    @property
    def finish_reason(self) -> str | None:
        sampling = self.request.sampling
        if self.tokens[-1] in sampling.stop_tokens:
            return "stop"
        generated = len(self.tokens) - len(self.request.prompt)
        return "length" if generated >= sampling.max_tokens else None
