"""The rules that change the scores of the next token: penalties, masks and a minimum length."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from splice.errors import InvalidArgument
from splice_numpy.table import Array

FORBIDDEN = np.finfo(np.float32).min
"""The score of a token that must not come next. It is finite, as on onnxruntime."""


@dataclass(frozen=True)
class Rules:
    eos: int
    pad: int
    max_length: int
    min_length: int
    vocab_size: int
    """If positive, the logits beyond it are padding."""
    repetition_penalty: float
    no_repeat_ngram_size: int
    vocab_mask: Array | None
    """[vocabulary], with 0 for a token that is never allowed."""
    prefix_vocab_mask: Array | None
    """[batch, vocabulary], with 0 for a token that is not allowed as the first new one."""
    temperature: float

    def vocabulary(self, logits: Array) -> Array:
        """The logits that stand for tokens."""
        if self.vocab_size > logits.shape[1]:
            raise InvalidArgument(
                f"its vocab_size is {self.vocab_size}, and its decoder gives {logits.shape[1]} logits. Export the "
                "model again."
            )
        return logits[:, : self.vocab_size] if self.vocab_size > 0 else logits

    def apply(self, scores: Array, sequences: Array, step: int) -> None:
        """Change `scores`, which is [rows, vocabulary], in place. The steps count from 0."""
        if step == 0:
            self._check(scores.shape[1], sequences)
        if self.repetition_penalty != 1:
            seen = np.take_along_axis(scores, sequences, 1)
            lowered = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
            np.put_along_axis(scores, sequences, lowered, 1)
        if 0 < self.no_repeat_ngram_size <= sequences.shape[1]:
            _forbid_repeats(scores, sequences, self.no_repeat_ngram_size)
        if self.vocab_mask is not None:
            scores[:, self.vocab_mask == 0] = FORBIDDEN
        if self.prefix_vocab_mask is not None and step == 0:
            beams = len(scores) // len(self.prefix_vocab_mask)
            scores[self.prefix_vocab_mask.repeat(beams, 0) == 0] = FORBIDDEN
        if sequences.shape[1] < self.min_length and 0 <= self.eos < scores.shape[1]:
            scores[:, self.eos] = FORBIDDEN
        if self.temperature > 0 and self.temperature != 1:
            scores /= self.temperature

    def _check(self, size: int, prompts: Array) -> None:
        for name, mask in (("vocab_mask", self.vocab_mask), ("prefix_vocab_mask", self.prefix_vocab_mask)):
            if mask is not None and mask.shape[-1] != size:
                raise InvalidArgument(f"{name} must have a flag for each of {size} tokens, but has {mask.shape[-1]}.")
        if (outside := prompts[(prompts < 0) | (prompts >= size)]).size:
            raise InvalidArgument(
                f"a prompt holds the token {outside[0]}, and the vocabulary is 0 to {size - 1}. Use the model's own "
                "tokenizer."
            )


def _forbid_repeats(scores: Array, sequences: Array, size: int) -> None:
    """Forbid each token that would complete an n-gram that its row already holds."""
    ngrams = np.lib.stride_tricks.sliding_window_view(sequences, size, axis=1)
    ending = sequences[:, None, sequences.shape[1] - size + 1 :]
    rows, starts = np.nonzero((ngrams[..., :-1] == ending).all(2))
    scores[rows, ngrams[rows, starts, -1]] = FORBIDDEN
