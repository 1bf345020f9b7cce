"""Chooses each step's tokens: running requests first, then those that wait. No tensors here."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.blocks import BlockPool
from lorafleet_server.engine.request import EngineError, Failure, Output, Request, Token
from lorafleet_server.engine.sequence import Sequence

_PROBE_PATIENCE = 2000  # steps that a probe waits for room before others must wait behind it
SCORED_TOKENS = 256  # of prompts in a step, since each has logits as wide as the vocabulary


class Adapters(Protocol):
    def is_measured(self, digest: str) -> bool: ...
    def acquire(self, digest: str) -> bool: ...
    def is_ready(self, digest: str) -> bool: ...
    def release(self, digest: str) -> None: ...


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
        self._scoring_cost = -(-step_tokens // SCORED_TOKENS)
        self._regime = regime
        self._failures: list[Failure] = []

    @property
    def can_run(self) -> bool:
        return not all(sequence.is_paused for sequence in self.running)

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self._regime(len(request.prompt), len(request.prompt)))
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
        # One token each first, so that no prefill starves a decode.
        batch = {sequence: 1 for sequence in self.running if not sequence.is_paused}
        budget = self._step_tokens - len(batch)
        for sequence in batch:
            if sequence.computed + 1 < len(sequence.tokens):
                budget = self._extend(batch, sequence, budget)
        if had_room:
            self._admit(batch, budget)
        return batch

    def record(self, batch: Batch, tokens: dict[Sequence, Token | None]) -> list[Output]:
        """`tokens` has the sequences that were sampled; None if the logits were not finite."""
        outputs = []
        for sequence, count in batch.items():
            before, sequence.computed = sequence.computed, sequence.computed + count
            sequence.missed_mask = sequence not in tokens and sequence.computed == len(
                sequence.tokens
            )
            if sequence.missed_mask:  # no step waits for a mask: this token is computed again
                sequence.computed -= 1
            for block in range(before // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
                self.blocks.remember(sequence.blocks[block], sequence.key(block))
            if sequence not in tokens:
                continue
            if (token := tokens[sequence]) is None:
                self.fail([sequence], EngineError("the model's logits are NaN or infinite"))
                continue
            sequence.tokens.append(token.id)
            reason, scored = sequence.finish_reason, tuple(sequence.scored)
            outputs.append(
                Output(
                    sequence.request.id,
                    token,
                    reason,
                    sequence.cached,
                    scored,
                    sequence.queue_seconds or 0,
                )
            )
            sequence.scored.clear()
            sequence.mask = None
            regime = self._regime(len(sequence.request.prompt), len(sequence.tokens))
            if reason:
                self.finish(sequence)
            elif regime != sequence.regime:
                sequence.regime, sequence.keys = regime, []
                self.running.remove(sequence)
                self._preempt(sequence)
        return outputs

    def _extend(self, batch: Batch, sequence: Sequence, budget: int) -> int:
        """Gives it as much more of its prompt as the budget allows, and returns what is left."""
        cost, has = self._scoring_cost if sequence.scored else 1, batch.get(sequence, 0)
        more = min(-(-budget // cost), len(sequence.tokens) - sequence.computed - has)
        batch[sequence] = has + more
        return max(0, budget - more * cost)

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
            budget = self._extend(batch, sequence, budget)

    def _start(self, sequence: Sequence) -> bool:
        shared = self.blocks.find(map(sequence.key, range(sequence.first_logits // BLOCK_TOKENS)))
        new = sequence.blocks_needed - len(shared)
        if not self.blocks.can_allocate(new, shared):
            return False
        sequence.blocks = self.blocks.allocate(new, shared)
        sequence.computed = len(shared) * BLOCK_TOKENS
        if sequence.queue_seconds is None:  # after a pre-emption, the cache has its own work
            sequence.queue_seconds = time.monotonic() - sequence.arrived
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True
