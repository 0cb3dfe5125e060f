"""From a node's attributes and one run's inputs to a decoder and its rules. All that is fed is checked here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from splice import Body
from splice.errors import InvalidArgument
from splice_numpy.search.decoders import Decoder, EncoderDecoder, Gpt
from splice_numpy.search.layout import WHISPER, GptLayout, read_layout
from splice_numpy.search.rules import Rules
from splice_numpy.table import Array

if TYPE_CHECKING:
    from onnx_ir import Graph


class Settings:
    """The attributes that all searches have."""

    def __init__(
        self,
        *,
        decoder: Graph,
        encoder: Graph | None = None,
        init_decoder: Graph | None = None,
        model_type: int,
        eos_token_id: int,
        pad_token_id: int,
        decoder_start_token_id: int = -1,
        no_repeat_ngram_size: int = 0,
        vocab_size: int = -1,
    ) -> None:
        self.layout = read_layout(model_type, decoder, encoder, init_decoder)
        self.from_audio = model_type == WHISPER
        self.eos, self.pad, self.start = eos_token_id, pad_token_id, decoder_start_token_id
        self.no_repeat_ngram_size, self.vocab_size = no_repeat_ngram_size, vocab_size

    def decoder(self, bodies: Mapping[str, Body], source: Array, mask: Array | None, prompts: Array | None) -> Decoder:
        """`source` is the node's first input. `prompts` is what an encoder's decoder starts with."""
        axes = ("batch", "features", "frames") if self.from_audio else ("batch", "length")
        check_shape("input_ids", source, *axes)
        if not source.size:
            raise InvalidArgument(f"input_ids is empty: its shape is {list(source.shape)}. Feed at least one prompt.")
        if not self.from_audio:
            check_shape("attention_mask", mask, *source.shape)
        if isinstance(self.layout, GptLayout):
            first = bodies.get("init_decoder", bodies["decoder"])
            return Gpt(self.layout, first, bodies["decoder"], source, mask, self.pad)
        if prompts is None:
            if self.start < 0:
                raise InvalidArgument("it needs the attribute decoder_start_token_id or the input decoder_input_ids.")
            prompts = np.full((len(source), 1), self.start, np.int32)
        check_shape("decoder_input_ids", prompts, len(source), "length")
        if not prompts.size:
            raise InvalidArgument("decoder_input_ids is empty. Feed at least the token that starts a sequence.")
        return EncoderDecoder(self.layout, bodies["encoder"], bodies["decoder"], source, mask, prompts, self.pad)

    def rules(
        self,
        decoder: Decoder,
        max_length: Array,
        min_length: Array | None,
        repetition_penalty: Array | None,
        vocab_mask: Array | None,
        prefix_vocab_mask: Array | None,
        temperature: float = 1.0,
    ) -> Rules:
        batch, given = decoder.prompts.shape
        check_shape("vocab_mask", vocab_mask, "vocabulary")
        check_shape("prefix_vocab_mask", prefix_vocab_mask, batch, "vocabulary")
        longest, penalty = scalar("max_length", max_length), scalar("repetition_penalty", repetition_penalty, 1.0)
        if longest <= given:
            raise InvalidArgument(f"max_length counts the prompt too, so it must be over {given}, but is {longest}.")
        if not penalty > 0:
            raise InvalidArgument(f"repetition_penalty must be above 0, but is {penalty}. Feed 1 for no penalty.")
        return Rules(
            eos=self.eos,
            pad=self.pad,
            max_length=longest,
            min_length=scalar("min_length", min_length, 0),
            vocab_size=self.vocab_size,
            repetition_penalty=penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            vocab_mask=vocab_mask,
            prefix_vocab_mask=prefix_vocab_mask,
            temperature=temperature,
        )


def scalar(name: str, x: Array | None, default: float | None = None) -> Any:
    if x is None:
        return default
    if x.size != 1:
        raise InvalidArgument(f"{name} must be one number, but has the shape {list(x.shape)}.")
    return x.item()


def check_shape(name: str, x: Array | None, *axes: int | str) -> None:
    """Raise unless `x` is absent or has these axes. A word stands for any size."""
    if x is None:
        return
    if x.ndim != len(axes) or any(isinstance(a, int) and a != size for a, size in zip(axes, x.shape, strict=True)):
        raise InvalidArgument(f"{name} must have the shape [{', '.join(map(str, axes))}], but has {list(x.shape)}.")
