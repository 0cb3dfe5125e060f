"""One run's calls of a search's subgraphs, with the caches that pass from each call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from splice import Body
from splice.errors import InvalidArgument
from splice_numpy.search.layout import EncoderDecoderLayout, GptLayout
from splice_numpy.table import Array


class Decoder(Protocol):
    """Both methods give the logits of each row's next token, as [rows, vocabulary]."""

    prompts: Array
    """The tokens that the sequences start with, as [batch, length]."""

    def start(self, beams: int) -> Array:
        """Read each prompt once, and make `beams` rows of it."""

    def step(self, sequences: Array, parents: Array | None) -> Array:
        """Read each row's last token. Row `i` continues the previous call's row `parents[i]`, or else its own."""


class Gpt:
    def __init__(
        self, layout: GptLayout, first: Body, later: Body, prompts: Array, mask: Array | None, pad: int
    ) -> None:
        self.prompts, self._first, self._later = prompts, first, later
        self._past = [np.empty((2, len(prompts), heads, 0, size), dtype) for heads, size, dtype in layout.empty_past]
        # As on onnxruntime, positions skip the pad tokens whether or not a mask is given.
        real = (prompts != pad).astype(np.int32)
        self._mask = real if mask is None else mask
        self._positions = (real.cumsum(1, np.int32) - 1) * real
        self._next_position = real.sum(1, np.int32, keepdims=True)

    def start(self, beams: int) -> Array:
        logits, *past = self._first([self.prompts, self._positions, self._mask, *self._past])
        self._past = [each.repeat(beams, 1) for each in past]
        self._mask, self._next_position = self._mask.repeat(beams, 0), self._next_position.repeat(beams, 0)
        return _last(logits).repeat(beams, 0)

    def step(self, sequences: Array, parents: Array | None) -> Array:
        past = _taken(self._past, parents, axis=1)
        self._mask = np.concatenate([self._mask, np.ones_like(self._mask[:, :1])], 1)
        logits, *self._past = self._later([sequences[:, -1:].copy(), self._next_position, self._mask, *past])
        self._next_position = self._next_position + 1
        return _last(logits)


class EncoderDecoder:
    def __init__(
        self,
        layout: EncoderDecoderLayout,
        encoder: Body,
        decoder: Body,
        source: Array,
        mask: Array | None,
        prompts: Array,
        pad: int,
    ) -> None:
        self.prompts, self._layout, self._encoder, self._decoder = prompts, layout, encoder, decoder
        self._source = {"encoder_input_ids": source}
        if not layout.from_audio:
            # Only the padding on the left is masked, since a tokenizer may end a text with the pad token.
            begun = np.logical_or.accumulate(source != pad, 1).astype(np.int32)
            self._source["encoder_attention_mask"] = begun if mask is None else mask
        self._context: list[Array] = []
        self._past: list[Array] = []
        self._cross: list[Array] = []

    def start(self, beams: int) -> Array:
        layout, known = self._layout, dict(self._source)
        if layout.encoder_decodes:
            logits, known["encoder_hidden_states"], *caches = self._encoder([*self._source.values(), self.prompts])
            past, cross = caches[: layout.caches], caches[layout.caches :]
            context = [known[name] for name in layout.context]
        else:
            cross = list(self._encoder(list(self._source.values())))
            past = [np.empty((*each.shape[:2], 0, *each.shape[3:]), each.dtype) for each in cross]
            context = [known[name] for name in layout.context]
            at_once = self.prompts.shape[1] if layout.whole_sequence else 1
            for i in range(0, self.prompts.shape[1], at_once):
                logits, *past = self._decoder([self.prompts[:, i : i + at_once].copy(), *context, *past, *cross])
        self._context, self._past, self._cross = ([x.repeat(beams, 0) for x in xs] for xs in (context, past, cross))
        return _last(logits).repeat(beams, 0)

    def step(self, sequences: Array, parents: Array | None) -> Array:
        tokens = sequences if self._layout.whole_sequence else sequences[:, -1:]
        past = _taken(self._past, parents, axis=0)
        logits, *self._past = self._decoder([tokens.copy(), *self._context, *past, *self._cross])
        return _last(logits)


def _taken(caches: Sequence[Array], rows: Array | None, axis: int) -> Sequence[Array]:
    if rows is None or np.array_equal(rows, np.arange(len(rows))):
        return caches
    return [each.take(rows, axis) for each in caches]


def _last(logits: Array) -> Array:
    if logits.ndim != 3:
        raise InvalidArgument(
            f"a subgraph's first output must be logits of shape [batch, length, vocabulary], but is "
            f"{list(logits.shape)}. Export the model again."
        )
    return logits[:, -1].astype(np.float32)
