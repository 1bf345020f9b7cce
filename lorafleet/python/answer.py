"""What `Engine` gives back."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorafleet_server.text.job import Piece


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The answer to one prompt or, in a stream, its next part."""

    index: int  # of the prompt
    text: str
    token_ids: list[int]
    logprobs: list[float] | None  # of those tokens, if they were asked for
    finish_reason: str | None  # "stop" or "length"; None while a stream has more of it


def answer_of(pieces: Sequence[Piece]) -> Answer:
    tokens = [piece.token for piece in pieces if piece.token]
    return Answer(
        index=pieces[0].index,
        text="".join(piece.text for piece in pieces),
        token_ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens if token.logprob is not None] or None,
        finish_reason=pieces[-1].finish_reason,
    )


def whole_answers(pieces: Sequence[Piece]) -> list[Answer]:
    by_prompt: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_prompt.setdefault(piece.index, []).append(piece)
    return [answer_of(by_prompt[index]) for index in sorted(by_prompt)]
