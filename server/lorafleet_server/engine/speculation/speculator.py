"""Decides which requests get drafts and how long, from the room in a step. No tensors here."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from lorafleet_server.engine.cache.manager import CacheManager
from lorafleet_server.engine.request import SpeculationStats
from lorafleet_server.engine.scheduling.sequence import Sequence
from lorafleet_server.engine.settings import EngineSettings, NgramSettings
from lorafleet_server.engine.speculation.drafter import Drafter
from lorafleet_server.models.interface import Model, RecurrentSpec, StateSpec
from lorafleet_server.models.spec import ModelError

# A small step waits for the weights to be read, so more tokens cost it little. From about this
# many it waits for arithmetic, and a draft token costs as much as the real one that it may save.
_FULL_ON_A_CPU, _FULL_ON_A_GPU = 16, 128


class Speculator:
    """Gives requests drafts, which fill a step up to `full_tokens`. `regime` is `Model.regime`."""

    def __init__(
        self,
        settings: NgramSettings,
        full_tokens: int,
        step_tokens: int,
        regime: Callable[[int, int], str],
    ) -> None:
        self._settings = settings
        self._full_tokens = full_tokens
        self._step_tokens = step_tokens
        self._regime = regime
        self._drafts = self._draft_tokens = 0
        self._accepted = [0] * settings.num_speculative_tokens

    def propose(self, answered: Iterable[Sequence], running: list[Sequence]) -> None:
        """Sets the `draft` of each sequence that has just been given tokens and goes on."""
        real = sum(max(1, len(s.tokens) - s.computed) for s in running)
        if (spare := self._room(len(running)) - real) <= 0:
            return
        drafts = {sequence: draft for sequence in answered if (draft := self._draft(sequence))}
        # All in the step pay for drafts: it is larger, and cannot be planned while another runs.
        if 2 * min(spare, sum(map(len, drafts.values()))) < len(running):
            return
        # Even shares, with what the short drafts leave going to the long ones.
        for done, sequence in enumerate(sorted(drafts, key=lambda s: len(drafts[s]))):
            sequence.draft = drafts[sequence][: spare // (len(drafts) - done)]
            spare -= len(sequence.draft)

    def fit(self, counts: Mapping[Sequence, int], cache: CacheManager) -> None:
        """Drops the drafts that a step has no room for, given each sequence's real tokens in it."""
        spare = self._room(len(counts)) - sum(counts.values())
        for sequence, count in counts.items():
            if not sequence.draft:
                continue
            is_decode = count == 1 and sequence.computed + 1 == len(sequence.tokens)
            size = len(sequence.draft)
            if is_decode and size <= spare and cache.reserve(sequence, len(sequence.tokens) + size):
                spare -= size
                self._drafts += 1
                self._draft_tokens += size
            else:
                sequence.draft = ()

    def count_accepted(self, count: int) -> None:
        """Notes that the first `count` tokens of a draft were right."""
        for position in range(count):
            self._accepted[position] += 1

    def stats(self) -> SpeculationStats:
        """What has been drafted and accepted so far."""
        return SpeculationStats(self._drafts, self._draft_tokens, tuple(self._accepted))

    def _room(self, sequences: int) -> int:
        """The most tokens in a step that has drafts. A lone request may draft in full."""
        lone = 1 + self._settings.num_speculative_tokens if sequences == 1 else 0
        return min(self._step_tokens, max(self._full_tokens, lone))

    def _draft(self, sequence: Sequence) -> tuple[int, ...]:
        """Its drafter's guess, cut so that only a step's last token can end it or its regime."""
        if not sequence.drafter or sequence.drafter.is_far_behind:
            sequence.drafter = Drafter(sequence.tokens, self._settings)
        if not (guess := sequence.drafter.guess()):
            return ()
        sampling, prompt_length = sequence.request.sampling, len(sequence.request.prompt)
        length = len(sequence.tokens)
        guess = guess[: prompt_length + sampling.max_tokens - length - 1]
        draft = tuple(itertools.takewhile(lambda token: token not in sampling.stop_tokens, guess))
        while draft and self._regime(prompt_length, length + len(draft)) != sequence.regime:
            draft = draft[:-1]
        return draft


def speculator_for(model: Model, settings: EngineSettings, step_tokens: int) -> Speculator | None:
    """The one that the settings ask for, if any. Raises a `ModelError` if the model cannot."""
    if not (ngram := settings.speculation):
        return None
    if any(isinstance(spec, RecurrentSpec | StateSpec) for spec in model.cache_specs()):
        raise ModelError(
            "--speculative-config cannot be used with this model: it keeps state outside the paged "
            "KV cache, as recurrent layers do, and that cannot be wound back after a wrong draft. "
            "Drop the flag."
        )
    full = _FULL_ON_A_CPU if model.kernels.device.type == "cpu" else _FULL_ON_A_GPU
    # Logits are budgeted by `max_num_seqs`, which only one request's draft may pass.
    full = min(full, max(settings.max_num_seqs, 1 + ngram.num_speculative_tokens))
    return Speculator(ngram, full, step_tokens, model.regime)
