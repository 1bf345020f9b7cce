"""Gives sequences slots for their recurrent state, and keeps copies for prefixes. No tensors here.

A state cannot be wound back, so a prefix is reused only up to a copy. A sequence leaves one by
moving on to a new slot at the end of a block, whose key the old slot then has. It does so:

- where its prompt parts from cached blocks that had no copy, as after a shared system prompt;
- just before its prompt's end, for the other choices and for a chat's next turn;
- along the way, each in place of the last, to resume from, and for a turn that repeats its reply.

A copy that no step reads counts as free, and the least recently used is overwritten first.
"""

from lorafleet_kernels.recurrent import ZEROS
from lorafleet_kernels.tables import BLOCK_TOKENS
from lorafleet_server.engine.cache.blocks import BlockPool
from lorafleet_server.engine.scheduling.sequence import Sequence
from lorafleet_server.models.batch import SlotUse

# A prompt's last tokens may open the reply, as "<think>" does, and be missing from the next turn.
_OPENING_TOKENS = 8


class StateSlots:
    """The slots of a model with a `RecurrentSpec`. A running sequence always has one of its own."""

    def __init__(self, count: int, keeps_copies: bool) -> None:
        self.pool = BlockPool(count)
        self._keeps_copies = keeps_copies
        # The last free slots are for prefixes that are known to be shared. Otherwise a full batch
        # would overwrite its system prompt's copy with ones that nobody asks for.
        self._reserved = -(-count // 8)

    def can_resume(self, sequence: Sequence, blocks: int) -> bool:
        """Whether a copy follows so many of its blocks, with a slot beside it for the sequence."""
        copy = self.pool.find(sequence.block_hash(blocks - 1))
        return copy is not None and self.pool.can_allocate(1, [copy])

    def allocate(self, sequence: Sequence, cached: int, shared: int) -> None:
        """Starts a sequence from the copy after `cached` blocks. `shared` blocks were found."""
        if cached:
            copy = self.pool.find(sequence.block_hash(cached - 1))
            assert copy is not None
            sequence.copies[cached * BLOCK_TOKENS] = copy
        [sequence.slot] = self.pool.allocate(1, list(sequence.copies.values()))
        last = (len(sequence.request.prompt) - _OPENING_TOKENS) // BLOCK_TOKENS
        # One more block after a hit is not worth a copy, and most turns of a chat would find one.
        fork = 0 if cached and shared == cached + 1 else min(shared, last)
        sequence.fork = fork * BLOCK_TOKENS
        wanted = {fork, last} if self._keeps_copies else set()
        sequence.copies_due = sorted(n * BLOCK_TOKENS for n in wanted if n > cached)

    def most_tokens(self, sequence: Sequence) -> int:
        """How many tokens its next span may have, since a span leaves at most one copy."""
        due = sequence.copies_due
        return (due[1] if len(due) > 1 else len(sequence.tokens)) - sequence.computed

    def advance(self, sequence: Sequence, start: int, end: int) -> tuple[SlotUse, ...]:
        """The slots of its span from `start` to `end`."""
        own = sequence.slot
        read = sequence.copies.get(start, own if start else ZEROS)
        if not (position := self._choose_copy(sequence, start, end)):
            return ((end - start, read, own),)
        sequence.copies[position] = own
        [sequence.slot] = self.pool.allocate(1)
        after = (end - position, own, sequence.slot)
        if position > start:
            return (position - start, read, own), after
        self.pool.offer(own, _key(sequence, position))  # an earlier step has written it
        return (after,)

    def offer_copies(self, sequence: Sequence) -> None:
        """Offers and releases the copies that it has gone on from, in steps that have started.

        A span whose token is pending does not count, since it is dropped if a mask is late.
        """
        reached = min(sequence.computed, len(sequence.tokens))
        for position in [position for position in sequence.copies if position < reached]:
            copy = sequence.copies.pop(position)
            self.pool.offer(copy, _key(sequence, position))
            self.pool.release([copy])

    def free(self, sequence: Sequence) -> None:
        """Takes back its slots. It offers none, since their step may have failed."""
        self.pool.release([*sequence.copies.values(), sequence.slot])
        sequence.copies.clear()

    def _choose_copy(self, sequence: Sequence, start: int, end: int) -> int:
        """The position at which a span leaves a copy, or 0. A slot is then free for it."""
        due = sequence.copies_due
        is_due = bool(due) and due[0] < end
        position = due.pop(0) if is_due else start + -start % BLOCK_TOKENS
        if not (self._keeps_copies and 0 < position < end) or position in sequence.copies:
            return 0
        if self.pool.find(key := _key(sequence, position)) is not None:
            return 0
        replaces = not is_due and self.pool.discard(sequence.passing_copy)
        if self.pool.free <= (0 if replaces or position == sequence.fork else self._reserved):
            return 0
        sequence.passing_copy = None if is_due else key
        return position


def _key(sequence: Sequence, position: int) -> bytes:
    return sequence.block_hash(position // BLOCK_TOKENS - 1)
