"""Whisper's own rules for the next token. Each changes the scores in place."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from splice.errors import InvalidArgument
from splice_numpy.search.rules import FORBIDDEN
from splice_numpy.table import Array

_MAX_FIRST_TIMESTAMP = 50  # One second, in Whisper's steps of 20 ms.


@dataclass(frozen=True)
class Timestamps:
    """Timestamps stand in pairs between pieces of text, and never go back.

    The vocabulary is text, then `eos` and the other special tokens, and from `first` on the timestamps.
    """

    first: int
    eos: int
    never: list[int]
    only_before: list[int]
    """The tokens that are forbidden once something follows a timestamp."""

    def apply(self, scores: Array, sequences: Array) -> None:
        if not 0 < self.first < scores.shape[1]:
            raise InvalidArgument(
                "logits_processor=1 asks for timestamps, and its attribute beginning_timestamp_token_id is missing or "
                "is no token. Feed 0, or export the model again, as a WhisperBeamSearch."
            )
        for row, sequence in zip(scores, sequences, strict=True):
            self._keep_the_order(row, sequence)
            text, times = row[: self.first], row[self.first :]
            if np.logaddexp.reduce(times[times > FORBIDDEN]) > text.max():  # Together they beat any other token.
                text[:] = FORBIDDEN

    def _keep_the_order(self, scores: Array, sequence: Array) -> None:
        is_time = sequence >= self.first
        under_way = is_time[:-1].any()
        scores[self.never] = FORBIDDEN
        if under_way:
            scores[self.only_before] = FORBIDDEN
        else:
            scores[self.first + _MAX_FIRST_TIMESTAMP + 1 :] = FORBIDDEN
        if not is_time.any():
            return
        latest = sequence[is_time][-1]
        if not is_time[-1]:  # Within a piece, which must end later than it began.
            scores[self.first : latest + 1] = FORBIDDEN
        elif under_way and not is_time[-2]:  # A piece has ended, and the next may begin at that very time.
            scores[: self.eos] = scores[self.first : latest] = FORBIDDEN
        else:  # A piece has begun.
            scores[self.first :] = FORBIDDEN


def force(scores: Array, tokens: Array) -> None:
    """Leave each prompt's rows only its one of `tokens`, at no cost. A negative token leaves them free."""
    if tokens.max() >= scores.shape[1]:
        raise InvalidArgument(
            f"extra_decoding_ids holds the token {tokens.max()}, and the vocabulary is 0 to {scores.shape[1] - 1}. "
            "Use the model's own tokenizer."
        )
    tokens = tokens.repeat(len(scores) // len(tokens))
    rows = np.flatnonzero(tokens >= 0)
    scores[rows] = FORBIDDEN
    scores[rows, tokens[rows]] = 0
