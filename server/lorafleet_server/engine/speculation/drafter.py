"""One request's drafts: it follows the earlier text that the answer seems to be quoting."""

from array import array

from lorafleet_server.engine.settings import NgramSettings
from lorafleet_server.engine.speculation.ngram_index import NgramIndex

_FIRST_DRAFT_TOKENS = 2


class Drafter:
    """Guesses what follows `tokens`, which begin with a prompt and grow with its answer.

    A right guess makes the next draft a token longer, and a wrong one halves it, down to nothing.
    Each guess is judged whether or not a step verified it, so a request that has backed off costs
    the model nothing, and drafts again as soon as it quotes.
    """

    def __init__(self, tokens: "array[int]", prompt_length: int, settings: NgramSettings) -> None:
        self._tokens = tokens
        self._index = NgramIndex(
            tokens, prompt_length + 1, settings.prompt_lookup_min, settings.prompt_lookup_max
        )
        self._read = prompt_length
        self._source = 0  # the position of the token that it expects to come again next, or 0
        self._most = settings.num_speculative_tokens
        self._length = min(self._most, _FIRST_DRAFT_TOKENS)

    def read(self) -> int:
        """Takes in the tokens that are new. Returns how many it is now willing to guess."""
        tokens = self._tokens
        for position in range(self._read, len(tokens)):
            earlier = self._index.add(position + 1)
            if not self._source:
                self._source = earlier
            elif tokens[self._source] == tokens[position]:
                self._source, self._length = self._source + 1, min(self._length + 1, self._most)
            else:
                self._source, self._length = earlier, self._length // 2
        self._read = len(tokens)
        return self._length if self._source else 0

    def guess(self, count: int) -> list[int]:
        """The next `count` tokens. A quote that reaches the end of the text goes round again."""
        period = len(self._tokens) - self._source
        return [self._tokens[self._source + offset % period] for offset in range(count)]
