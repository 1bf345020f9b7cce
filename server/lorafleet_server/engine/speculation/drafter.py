"""One request's drafts: it follows the earlier text that the answer seems to be quoting."""

from array import array

from lorafleet_server.engine.settings import NgramSettings
from lorafleet_server.engine.speculation.ngram_index import NgramIndex

_LATEST_GUESS_WEIGHT = 0.2  # in the hit rate
_INDEXED_PER_READ = 32  # about how many tokens numpy indexes in the time that Python reads one


class Drafter:
    """Guesses what follows `tokens`, to which the caller appends.

    A quote tends to go on for as long as it has lasted, so a draft's length follows the match's,
    scaled by how many recent guesses were right. Each guess is judged whether or not a step
    verified it, so a request that has backed off costs the model nothing, and drafts again as soon
    as it quotes.
    """

    def __init__(self, tokens: "array[int]", settings: NgramSettings) -> None:
        self._tokens = tokens
        self._most = settings.num_speculative_tokens
        self._index = NgramIndex(tokens, settings.prompt_lookup_min, settings.prompt_lookup_max)
        self._read = len(tokens) - 1
        self._source = 0  # the position of the token that it expects to come again next, or 0
        self._matched = 0  # how many tokens before that one equal the latest ones
        self._hit_rate = 0.5

    @property
    def is_far_behind(self) -> bool:
        """Whether so many tokens have come since the last guess that a new drafter is cheaper."""
        return len(self._tokens) - self._read > 128 + len(self._tokens) // _INDEXED_PER_READ

    def guess(self) -> list[int]:
        """The next tokens, if it has any idea. A quote that reaches the end goes round again."""
        tokens = self._tokens
        for position in range(self._read, len(tokens)):
            self._take(position)
        self._read = len(tokens)
        if not self._source:
            return []
        count = min(self._most, int(2 * (self._matched + 1) * self._hit_rate))
        period = len(tokens) - self._source
        return [tokens[self._source + offset % period] for offset in range(count)]

    def _take(self, position: int) -> None:
        tokens, earlier = self._tokens, self._index.add(position + 1)
        if self._source:
            is_hit = tokens[self._source] == tokens[position]
            self._hit_rate += (is_hit - self._hit_rate) * _LATEST_GUESS_WEIGHT
            if is_hit:
                self._source, self._matched = self._source + 1, self._matched + 1
                return
        matched, most = 0, min(earlier, self._most)
        while matched < most and tokens[earlier - 1 - matched] == tokens[position - matched]:
            matched += 1
        self._source, self._matched = earlier, matched
