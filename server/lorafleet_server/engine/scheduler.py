"""Chooses each step's tokens: running requests first, then those that wait. No tensors here."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.blocks import BlockPool, block_key
from lorafleet_server.engine.request import EngineError, Failure, Output, Request, Token

_PROBE_PATIENCE = 2000  # steps that a probe waits for room before others must wait behind it


class Adapters(Protocol):
    def is_measured(self, digest: str) -> bool: ...
    def acquire(self, digest: str) -> bool: ...
    def is_ready(self, digest: str) -> bool: ...
    def release(self, digest: str) -> None: ...


@dataclass(eq=False)
class Sequence:
    """A request's progress."""

    request: Request
    tokens: list[int]
    random: random.Random
    regime: str  # of the rotary angles that its keys are computed with
    computed: int = 0  # tokens whose keys and values are in `blocks`
    cached: int = 0  # prompt tokens that the prefix cache gave
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    holds_adapter: bool = False
    patience: int = 0

    def key(self, block: int) -> bytes:
        while len(self.keys) <= block:
            start = len(self.keys) * BLOCK_TOKENS
            parent = self.keys[-1] if self.keys else f"{self.request.adapter}{self.regime}".encode()
            self.keys.append(block_key(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.keys[block]

    @property
    def blocks_needed(self) -> int:
        return -(-len(self.tokens) // BLOCK_TOKENS)


Batch = dict[Sequence, int]  # how many tokens of each to compute


class Scheduler:
    def __init__(
        self,
        blocks: BlockPool,
        adapters: Adapters,
        max_sequences: int,
        step_tokens: int,
        regime: Callable[[int, int], str],  # for a prompt's length and a sequence's
    ) -> None:
        self.blocks = blocks
        self.sequences: dict[int, Sequence] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._adapters = adapters
        self._max_sequences = min(max_sequences, step_tokens)
        self._step_tokens = step_tokens
        self._regime = regime
        self._failures: list[Failure] = []

    def add(self, request: Request) -> None:
        tokens, draws = list(request.prompt), random.Random(request.sampling.seed)
        sequence = Sequence(request, tokens, draws, self._regime(len(tokens), len(tokens)))
        sequence.patience = _PROBE_PATIENCE if request.urgent else 0
        self.sequences[request.id] = sequence
        self.waiting.insert(0 if request.urgent else len(self.waiting), sequence)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, so that blocks and the adapter are always released, and only once."""
        del self.sequences[sequence.request.id]
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.blocks.release(sequence.blocks)
        if sequence.holds_adapter and sequence.request.adapter:
            self._adapters.release(sequence.request.adapter)

    def fail(self, sequences: Iterable[Sequence], error: Refusal | EngineError) -> None:
        for sequence in list(sequences):
            self.finish(sequence)
            self._failures.append(Failure(sequence.request.id, error))

    def take_failures(self) -> list[Failure]:
        failures, self._failures = self._failures, []
        return failures

    def next_batch(self) -> Batch:
        had_room = self._grow_running()
        batch = dict.fromkeys(self.running, 1)  # so that no prefill starves a decode
        budget = self._step_tokens - len(batch)
        for sequence in batch:
            more = min(budget, len(sequence.tokens) - sequence.computed - 1)
            batch[sequence] += more
            budget -= more
        if had_room:
            self._admit(batch, budget)
        return batch

    def record(self, batch: Batch, tokens: dict[Sequence, Token | None]) -> list[Output]:
        """`tokens` has the sequences that reached their end; None if the logits were not finite."""
        outputs = []
        for sequence, count in batch.items():
            before, sequence.computed = sequence.computed, sequence.computed + count
            for block in range(before // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
                self.blocks.remember(sequence.blocks[block], sequence.key(block))
            if sequence not in tokens:
                continue
            if (token := tokens[sequence]) is None:
                self.fail([sequence], EngineError("the model's logits are NaN or infinite"))
                continue
            sequence.tokens.append(token.id)
            reason = _finish_reason(sequence)
            outputs.append(Output(sequence.request.id, token, reason, sequence.cached))
            regime = self._regime(len(sequence.request.prompt), len(sequence.tokens))
            if reason:
                self.finish(sequence)
            elif regime != sequence.regime:
                sequence.regime, sequence.keys = regime, []
                self.running.remove(sequence)
                self._preempt(sequence)
        return outputs

    def _grow_running(self) -> bool:
        """Gives each its next block, at the cost of the youngest. False if any was pre-empted."""
        before = self.preemptions
        for sequence in self.running:  # pre-emption takes from the end, so this may shrink
            while 0 < len(sequence.blocks) < sequence.blocks_needed:
                if self.blocks.can_allocate(1):
                    sequence.blocks += self.blocks.allocate(1)
                else:
                    self._preempt(self.running.pop())
        return self.preemptions == before

    def _preempt(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self, batch: Batch, budget: int) -> None:
        # Once one adapter finds no room, later ones may not take room or keep it taken.
        arena_is_full = False
        for sequence in list(self.waiting):
            if not budget or len(self.running) >= self._max_sequences + sequence.request.urgent:
                return
            if digest := sequence.request.adapter:
                try:
                    may_take = not sequence.holds_adapter and not arena_is_full
                    if may_take and self._adapters.is_measured(digest):
                        sequence.holds_adapter = self._adapters.acquire(digest)
                        arena_is_full = not sequence.holds_adapter and sequence.patience <= 0
                        sequence.patience -= 1
                    if not (sequence.holds_adapter and self._adapters.is_ready(digest)):
                        continue
                except Exception as error:  # whatever is wrong with an adapter, it fails alone
                    failed = Refusal(Reason.LOAD_FAILED, f"{type(error).__name__}: {error}", True)
                    self.fail([sequence], error if isinstance(error, Refusal) else failed)
                    continue
            if not self._start(sequence):
                return
            batch[sequence] = min(budget, len(sequence.tokens) - sequence.computed)
            budget -= batch[sequence]

    def _start(self, sequence: Sequence) -> bool:
        # The last token is always computed, for its logits.
        shared = self.blocks.find(map(sequence.key, range(sequence.blocks_needed - 1)))
        new = sequence.blocks_needed - len(shared)
        if not self.blocks.can_allocate(new, shared):
            return False
        sequence.blocks = self.blocks.allocate(new, shared)
        sequence.computed = len(shared) * BLOCK_TOKENS
        if len(sequence.tokens) == len(sequence.request.prompt):
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True


def _finish_reason(sequence: Sequence) -> str | None:
    sampling = sequence.request.sampling
    if sequence.tokens[-1] in sampling.stop_tokens:
        return "stop"
    generated = len(sequence.tokens) - len(sequence.request.prompt)
    return "length" if generated >= sampling.max_tokens else None
