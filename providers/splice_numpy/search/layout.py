"""What a search's subgraphs take and give, as onnxruntime's conversion tools lay them out.

    GPT      decoder  input_ids, position_ids, attention_mask, past...  ->  logits, present...
    T5       encoder  input ids, attention mask, [decoder_input_ids]    ->  [logits, hidden states, self...], cross...
    Whisper  encoder  features, decoder_input_ids                       ->  logits, hidden states, self..., cross...
    both     decoder  input_ids, [what `CONTEXT` names], self..., cross...  ->  logits, self...

"self" and "cross" are a key and a value for each layer's two attentions. A GPT stacks its key and value.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from splice.errors import InvalidArgument

if TYPE_CHECKING:
    from onnx_ir import Graph, Value

GPT, T5, WHISPER = range(3)
"""The values of the attribute model_type. BART is laid out as T5 is."""

CONTEXT = ("encoder_input_ids", "encoder_attention_mask", "encoder_hidden_states")


@dataclass(frozen=True)
class GptLayout:
    empty_past: tuple[tuple[int, int, np.dtype[Any]], ...]
    """The heads, the head size and the type of each layer's past."""


@dataclass(frozen=True)
class EncoderDecoderLayout:
    from_audio: bool
    encoder_decodes: bool
    """Whether the encoder runs the decoder's first step too."""
    context: tuple[str, ...]
    """Those of `CONTEXT` that the decoder takes."""
    caches: int
    """How many tensors "self" is."""
    whole_sequence: bool
    """Whether the decoder takes all the tokens so far, and not only the last."""


Layout = GptLayout | EncoderDecoderLayout


def read_layout(model_type: int, decoder: Graph, encoder: Graph | None, init_decoder: Graph | None) -> Layout:
    if model_type not in (GPT, T5, WHISPER):
        raise InvalidArgument(f"its model_type must be 0 (GPT), 1 (T5) or 2 (Whisper), but is {model_type}.")
    if model_type == GPT:
        layout = _gpt(decoder, "decoder")
        if init_decoder is not None and _gpt(init_decoder, "init_decoder") != layout:
            raise InvalidArgument("its init_decoder and its decoder take pasts that differ in number, shape or type.")
        return layout
    if encoder is None:
        raise InvalidArgument(f"its model_type is {model_type}, and it lacks the attribute 'encoder'.")
    return _encoder_decoder(encoder, decoder, from_audio=model_type == WHISPER)


def _fed(graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value.name not in graph.initializers]


def _gpt(decoder: Graph, name: str) -> GptLayout:
    inputs = _fed(decoder)
    if len(inputs) != len(decoder.outputs) + 2:
        raise InvalidArgument(
            f"its {name} has {len(inputs)} inputs and {len(decoder.outputs)} outputs. It must take input_ids, "
            "position_ids, attention_mask and a past for each layer, and give logits and a present for each layer."
        )
    empty_past = []
    for past in inputs[3:]:
        match list(past.shape or ()):
            case [_, _, int(heads), _, int(head_size)] if past.dtype:
                empty_past.append((heads, head_size, past.dtype.numpy()))
            case _:
                raise InvalidArgument(
                    f"its {name} must declare {past.name!r} as [2, batch, heads, length, head size], with a type and "
                    "with numbers for the heads and their size."
                )
    return GptLayout(tuple(empty_past))


def _encoder_decoder(encoder: Graph, decoder: Graph, from_audio: bool) -> EncoderDecoderLayout:
    inputs, caches = _fed(decoder), len(decoder.outputs) - 1
    context = tuple(itertools.takewhile(CONTEXT.__contains__, (str(value.name) for value in inputs[1:])))
    if len(inputs) != 1 + len(context) + 2 * caches:
        raise InvalidArgument(
            f"its decoder has {len(inputs)} inputs and {len(decoder.outputs)} outputs. It must take input_ids, any of "
            f"{', '.join(CONTEXT)}, and the pasts of self- and of cross-attention, and give logits and the presents "
            "of self-attention."
        )
    encoder_decodes = len(encoder.outputs) != caches
    takes = (1 if from_audio else 2) + (1 if encoder_decodes else 0)
    if len(_fed(encoder)) != takes or len(encoder.outputs) not in (caches, 2 + 2 * caches):
        raise InvalidArgument(
            f"its encoder has {len(_fed(encoder))} inputs and {len(encoder.outputs)} outputs. It must take "
            f"{'the features' if from_audio else 'the ids and their mask'} and give the decoder's {caches} pasts of "
            "cross-attention, or take decoder_input_ids too and give logits, hidden states and all the pasts."
        )
    if "encoder_hidden_states" in context and not encoder_decodes:
        raise InvalidArgument("its decoder takes encoder_hidden_states, which its encoder does not give.")
    if "encoder_attention_mask" in context and from_audio:
        raise InvalidArgument("its decoder takes encoder_attention_mask, and audio features have no mask.")
    one_token = list(inputs[0].shape or ())[1:] == [1]
    return EncoderDecoderLayout(from_audio, encoder_decodes, context, caches, whole_sequence=not one_token)
