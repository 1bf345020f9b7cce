"""Chooses each step's tokens, so that no adapter starves another. No tensors here.

A free seat goes to the adapter that has the fewest, and adapters take turns at the step's budget
for prompts. Within an adapter, requests go in order.
"""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.cache.blocks import BlockPool
from lorafleet_server.engine.request import EngineError, Failure, Output, Request, Token
from lorafleet_server.engine.scheduling.sequence import Sequence
from lorafleet_server.engine.scheduling.wait_queues import Line, Lines

# Steps that a request waits for room to come free, before others must give theirs up.
PATIENCE, _PROBE_PATIENCE = 32, 256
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
        self.waiting = Lines()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._adapters = adapters
        self._max_sequences = min(max_sequences, step_tokens)
        self._step_tokens = step_tokens
        self._scoring_cost = -(-step_tokens // SCORED_TOKENS)
        self._regime = regime
        self._failures: list[Failure] = []
        self._parked: set[Sequence] = set()
        self._steps = 0
        self._seats: Counter[str | None] = Counter()  # running requests, by adapter
        self._turns: dict[
            str | None, int
        ] = {}  # at the prompts' budget: in order, and what is spent

    @property
    def can_run(self) -> bool:
        return not all(sequence.is_paused for sequence in self.running)

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self._regime(len(request.prompt), len(request.prompt)))
        sequence.due = self._steps + (_PROBE_PATIENCE if request.urgent else PATIENCE)
        self.sequences[request.id] = sequence
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, so that blocks and the adapter are always released, and only once."""
        del self.sequences[sequence.request.id]
        self.park(sequence)
        self._parked.remove(sequence)

    def park(self, sequence: Sequence) -> None:
        """Takes its seat or its place in line, its blocks and its adapter. It keeps its tokens."""
        if sequence in self._parked:
            return
        self._parked.add(sequence)
        (self._unseat if sequence.blocks else self.waiting.remove)(sequence)
        if sequence.holds_adapter and sequence.request.adapter:
            self._adapters.release(sequence.request.adapter)
        sequence.computed, sequence.holds_adapter = 0, False

    def unpark(self, sequence: Sequence) -> None:
        """It joins the end of its line, and goes on as after a pre-emption."""
        if sequence in self._parked:
            self._parked.remove(sequence)
            sequence.due = self._steps + PATIENCE
            self.waiting.append(sequence)

    def fail(self, sequences: Iterable[Sequence], error: Refusal | EngineError) -> None:
        for sequence in list(sequences):
            self.finish(sequence)
            self._failures.append(Failure(sequence.request.id, error))

    def take_failures(self) -> list[Failure]:
        failures, self._failures = self._failures, []
        return failures

    def next_batch(self) -> Batch:
        self._steps += 1
        if self._grow_running() and self.waiting:
            self._admit()
        batch: Batch = {}
        prompts: dict[str | None, list[Sequence]] = {}
        for sequence in self.running:
            if sequence.computed + 1 < len(sequence.tokens):
                prompts.setdefault(sequence.request.adapter, []).append(sequence)
            elif not (sequence.missed_mask and sequence.is_paused):  # which spares most the call
                batch[sequence] = 1  # first, so that no prefill starves a decode
        if prompts:
            self._prefill(batch, prompts)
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
                self._preempt(sequence)
        return outputs

    def _prefill(self, batch: Batch, prompts: dict[str | None, list[Sequence]]) -> None:
        """A turn lasts for a step's worth of tokens, so that a short prompt is seldom split."""
        budget = whole = self._step_tokens - len(batch)
        going_on = {adapter: n for adapter, n in self._turns.items() if adapter in prompts}
        probes = {adapter: 0 for adapter, own in prompts.items() if own[0].request.urgent}
        self._turns = probes | going_on
        for adapter in prompts:
            self._turns.setdefault(adapter, 0)
        for adapter in list(self._turns):
            for sequence in prompts[adapter]:
                if not budget:
                    break
                cost = self._scoring_cost if sequence.scored else 1
                batch[sequence] = min(-(-budget // cost), len(sequence.tokens) - sequence.computed)
                spent = min(budget, batch[sequence] * cost)
                budget -= spent
                self._turns[adapter] += spent
            if self._turns[adapter] >= whole:
                del self._turns[adapter]
                self._turns[adapter] = 0

    def _grow_running(self) -> bool:
        """Gives each its next block, at the cost of others. False if any was pre-empted."""
        before = self.preemptions
        for sequence in list(self.running):
            while 0 < len(sequence.blocks) < sequence.blocks_needed:
                if self.blocks.can_allocate(1):
                    sequence.blocks += self.blocks.allocate(1)
                else:
                    self._preempt(self._least_deserving())
        return self.preemptions == before

    def _least_deserving(self) -> Sequence:
        """The youngest of the adapter with the most seats. The oldest of all always goes on."""
        most = max(self._seats.values())
        return next(s for s in reversed(self.running) if self._seats[s.request.adapter] == most)

    def _preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        sequence.computed, sequence.due = 0, self._steps + PATIENCE
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def _unseat(self, sequence: Sequence) -> None:
        adapter = sequence.request.adapter
        self.running.remove(sequence)
        self._seats[adapter] -= 1
        if not self._seats[adapter]:
            del self._seats[adapter]
        self.blocks.release(sequence.blocks)
        sequence.blocks = []

    def _admit(self) -> None:
        def rank(line: Line) -> tuple[bool, int, int, Line]:
            return not line.urgent, self._seats.get(line.adapter, 0), line.since, line

        # A request starts only when its prompt is nearly due, and so finds earlier ones cached.
        backlog: Counter[str | None] = Counter()
        for sequence in self.running:
            if (left := len(sequence.tokens) - sequence.computed) > 1:
                backlog[sequence.request.adapter] += left
        # Once an adapter finds no room in the arena, later tickets may not take room or keep it.
        last_ticket = math.inf
        heapq.heapify(order := [rank(line) for line in self.waiting])
        while order:
            line = heapq.heappop(order)[-1]
            sequence, seats = line.sequences[0], self._max_sequences + line.urgent
            is_full = len(self.running) >= min(seats, self._step_tokens)
            if is_full and not self._may_displace(sequence):
                return
            if backlog[line.adapter] >= self._step_tokens:
                continue
            if digest := line.adapter:
                try:
                    may_take = not sequence.holds_adapter and sequence.ticket <= last_ticket
                    if may_take and self._adapters.is_measured(digest):
                        sequence.holds_adapter = self._adapters.acquire(digest)
                        if not sequence.holds_adapter and self._steps >= sequence.due:
                            last_ticket = -1
                        elif not sequence.holds_adapter and not line.urgent:
                            last_ticket = min(last_ticket, line.since)
                    if not (sequence.holds_adapter and self._adapters.is_ready(digest)):
                        continue
                except Exception as error:  # whatever is wrong with an adapter, it fails alone
                    failed = Refusal(Reason.LOAD_FAILED, f"{type(error).__name__}: {error}", True)
                    self.fail(line.sequences, error if isinstance(error, Refusal) else failed)
                    continue
            while len(self.running) >= min(seats, self._step_tokens) or not self._start(sequence):
                if not self._may_displace(sequence):
                    return
                self._preempt(self._least_deserving())
            self.waiting.advance(line)
            backlog[line.adapter] += len(sequence.tokens) - sequence.computed
            if line.sequences:
                heapq.heappush(order, rank(line))

    def _may_displace(self, sequence: Sequence) -> bool:
        """Whether it has waited long, and would fit with no adapter left with fewer seats."""
        least = self._seats.get(sequence.request.adapter, 0) + 1
        if self._steps < sequence.due or max(self._seats.values(), default=0) <= least:
            return False
        spare, seats = self.blocks.free + len(self._shared(sequence)), dict(self._seats)
        for victim in reversed(self.running):
            if seats[victim.request.adapter] > least:
                seats[victim.request.adapter] -= 1
                spare += len(victim.blocks)
        return spare >= sequence.blocks_needed

    def _shared(self, sequence: Sequence) -> list[int]:
        return self.blocks.find(map(sequence.key, range(sequence.first_logits // BLOCK_TOKENS)))

    def _start(self, sequence: Sequence) -> bool:
        shared = self._shared(sequence)
        new = sequence.blocks_needed - len(shared)
        if not self.blocks.can_allocate(new, shared):
            return False
        sequence.blocks = self.blocks.allocate(new, shared)
        sequence.computed = len(shared) * BLOCK_TOKENS
        if sequence.queue_seconds is None:  # after a pre-emption, the cache has its own work
            sequence.queue_seconds = time.monotonic() - sequence.arrived
            sequence.cached = sequence.computed
        self.running.append(sequence)
        self._seats[sequence.request.adapter] += 1
        return True
