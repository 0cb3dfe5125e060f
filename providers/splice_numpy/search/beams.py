"""Beam search: the rows that go on, and the sequences that have ended."""

from __future__ import annotations

import bisect

import numpy as np

from splice_numpy.table import Array

_UNBORN = -1e9  # The score of all but a prompt's first row at the start. Else each would choose the same tokens.


class Beams:
    def __init__(
        self, prompts: Array, beams: int, eos: int, pad: int, length_penalty: float, early_stopping: bool
    ) -> None:
        self._beams, self._eos, self._pad = beams, eos, pad
        self._length_penalty, self._early_stopping = length_penalty, early_stopping
        self.sequences = prompts.repeat(beams, 0)
        self.scores = np.full(len(self.sequences), _UNBORN, np.float32)
        """Each row's sum of log-probabilities."""
        self.scores[::beams] = 0
        self.done = np.zeros(len(prompts), bool)
        self._ended: list[list[tuple[np.float32, Array]]] = [[] for _ in prompts]  # For each prompt, the best first.

    def advance(self, totals: Array) -> Array:
        """Add a token to each row, given the score of each row with each token. Returns the rows' parents."""
        beams, (rows, vocabulary) = self._beams, totals.shape
        by_prompt = totals.reshape(-1, beams * vocabulary)
        # Each row can end in one way only, so twice as many candidates leave enough that go on.
        chosen = np.stack([_largest(each, 2 * beams) for each in by_prompt])
        candidates = np.take_along_axis(by_prompt, chosen, 1)
        # The rows of a prompt that is done are only ballast.
        parents, tokens, scores = np.zeros(rows, np.intp), np.full(rows, self._pad, np.int32), np.zeros(rows, "f")
        for prompt in np.flatnonzero(~self.done).tolist():
            own = slice(prompt * beams, (prompt + 1) * beams)
            parent, token = own.start + chosen[prompt] // vocabulary, chosen[prompt] % vocabulary
            for i in np.flatnonzero(token[:beams] == self._eos):
                self._end(prompt, self.sequences[parent[i]], candidates[prompt, i])
            going = np.flatnonzero(token != self._eos)[:beams]
            parents[own], tokens[own], scores[own] = parent[going], token[going], candidates[prompt, going]
            # onnxruntime takes this bound from among all the prompts' candidates, and by the rows' numbers. From the
            # second prompt on, some or all of them are another's, which can change where the search stops.
            bound = candidates.ravel()[own.start : own.start + 2 * beams].max()
            self.done[prompt] = self._is_done(prompt, bound)
        self.sequences = np.concatenate([self.sequences[parents], tokens[:, None]], 1)
        self.scores = scores
        return parents

    def finish(self, count: int, max_length: int) -> tuple[Array, Array]:
        """Each prompt's `count` best sequences, padded and without their end token, and their scores."""
        for row in np.flatnonzero(~self.done.repeat(self._beams)).tolist():
            self._end(row // self._beams, self.sequences[row], self.scores[row])
        sequences = np.full((len(self.done), count, max_length), self._pad, np.int32)
        scores = np.empty(sequences.shape[:2], np.float32)
        for prompt, rank in np.ndindex(scores.shape):
            scores[prompt, rank], tokens = self._ended[prompt][rank]
            sequences[prompt, rank, : len(tokens)] = tokens
        return sequences, scores

    def _end(self, prompt: int, sequence: Array, total: np.float32) -> None:
        bisect.insort(self._ended[prompt], (self._by_length(total), sequence), key=lambda ended: -ended[0])
        del self._ended[prompt][self._beams :]

    def _is_done(self, prompt: int, best_total: np.float32) -> bool:
        ended = self._ended[prompt]
        return len(ended) == self._beams and (self._early_stopping or bool(ended[-1][0] >= self._by_length(best_total)))

    def _by_length(self, total: np.float32) -> np.float32:
        return np.float32(total / np.float64(self.sequences.shape[1]) ** self._length_penalty)


def _largest(scores: Array, count: int) -> Array:
    """The positions of the largest scores, best first. Of equal ones the first wins, and NaN loses to all."""
    costs = -scores
    limit = np.partition(costs, count - 1)[count - 1]
    near = np.flatnonzero(~(costs > limit))
    return near[np.argsort(costs[near], kind="stable")[:count]]
