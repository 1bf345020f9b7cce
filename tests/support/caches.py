"""Ways to catch an engine that misuses its cache."""

import torch

from lorafleet_kernels.recurrent import ZEROS
from lorafleet_kernels.tables import KVCache
from lorafleet_server.models.interface import RecurrentSpec, StateSpec


class WithState:
    """A real model with one more layer, whose state is the tokens that it has been given."""

    def __init__(self, model, sequence_bytes=1000, token_bytes=0):
        self._model, self._spec = model, StateSpec(sequence_bytes, token_bytes)

    def __getattr__(self, name):
        return getattr(self._model, name)

    def cache_specs(self):
        return [*self._model.cache_specs(), self._spec]

    def forward(self, batch, cache):
        self.histories(batch, cache[-1])
        return self._model.forward(batch, cache)

    def histories(self, batch, state):
        tokens = batch.token_ids.split([len(span.tokens) for span in batch.spans])
        for span, ids in zip(batch.spans, tokens, strict=True):
            history = state.setdefault(span.request_id, [])
            assert len(history) == span.start, "a token was skipped or computed twice"
            assert ids.min() >= 0
            history += ids.tolist()
        return [state[span.request_id] for span in batch.spans if span.output_count]


class WithSlots:
    """A real model with a recurrent layer whose slots name all that their state was made from.

    It fails a step that reads a state other than its own request's, as `sequences` have it.
    """

    SLOT_BYTES = 6000

    def __init__(self, model):
        self._model, self._states = model, []
        self.sequences, self.steps = {}, []

    def __getattr__(self, name):
        return getattr(self._model, name)

    def cache_specs(self):
        return [*self._model.cache_specs(), RecurrentSpec(((self.SLOT_BYTES // 4,),))]

    def forward(self, batch, cache):
        slots, ids = cache[-1][0][:, 0], batch.token_ids.tolist()
        places = [(s, s.start + n) for s in batch.spans for n in range(len(s.tokens))]
        rounds, covered = [table.tolist() for table in batch.recurrent.rounds], []
        for rows in rounds:
            for *_, write in rows:
                assert sum(write in row[2:] for row in rows) == 1, "two rows race for a slot"
            for first, count, read, write in rows:
                span, position = places[first]
                state = self._expected(span, position)
                assert (self._states[int(slots[read])] == state) if position else read == ZEROS
                slots[write] = len(self._states)
                self._states.append(state + ids[first : first + count])
                covered += range(first, first + count)
        assert sorted(covered) == list(range(len(ids)))
        self.steps.append(rounds)
        return self._model.forward(batch, cache)

    def _expected(self, span, position):
        sequence = self.sequences.get(span.request_id)  # none for a self-test
        salt = sequence and sequence.request.sampling.cache_salt
        regime = sequence and sequence.regime
        return [span.adapter, salt, regime, *(sequence.tokens[:position] if position else ())]


def poison_freed_blocks(engine):
    """Fills with NaN each block that is free and no prefix's, and block 0, for which a table's
    freed entries stand. That one is taken out of the pool."""
    pool, release = engine.scheduler.cache.pool, engine.scheduler.cache.pool.release
    paged = [one for one in engine.model_runner.cache if isinstance(one, KVCache)]

    def poison(blocks):
        for one in paged:
            one.keys[blocks] = one.values[blocks] = torch.nan

    def release_and_poison(blocks):
        release(blocks)
        poison(sorted(set(blocks) & set(pool._blank)))

    poison(slice(None))
    assert pool.allocate(1) == [0]
    pool.total, pool.release = pool.total - 1, release_and_poison
