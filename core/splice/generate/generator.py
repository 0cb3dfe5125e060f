"""The user's entry point."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

import splice
from splice.errors import InvalidArgument, SessionClosed
from splice.generate.decoder import Decoder
from splice.generate.folder import read_folder
from splice.generate.opening import open_decoder
from splice.generate.sampling import Sampling, choose
from splice.system.extras import require
from splice.system.imports import imported
from splice.system.once import once

if TYPE_CHECKING:
    from splice.generate.text import Text

Messages = Sequence[Mapping[str, Any]]


class Generator:
    """A language model that continues prompts. It keeps its cache from one to the next.

    `folder` is from onnxruntime-genai's builder or from Optimum. It may also be one .onnx file of such a folder.
    """

    def __init__(self, folder: str | os.PathLike[str], options: splice.SessionOptions | None = None) -> None:
        self._folder = read_folder(folder)
        self._session, decoder = open_decoder(self._folder, options)
        self._decoder: Decoder | None = decoder
        self._vocabulary_size = decoder.ports.vocabulary_size
        self._lock = splice.ForkSafeLock()

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its continuation may have together. None if the folder sets no limit."""
        return self._folder.context_length

    def stream(
        self,
        prompt: str | Messages | Sequence[int] | NDArray[np.integer[Any]],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """The ids of the tokens that follow the prompt, each computed when it is asked for.

        The prompt is token ids, or what `encode` takes. Give the whole conversation each time: what it shares with
        the last one is not computed again. The stream ends before an end-of-sequence token, after `max_new_tokens`,
        or when the context is full.

        A temperature of 0 is greedy, and a `top_k` of 0 sets no limit. Where the folder asks for sampling, its
        settings are the defaults. Elsewhere the choice is greedy, unless one of the three is given.
        """
        self._open()
        sampling = self._sampling(temperature, top_k, top_p)
        rng = np.random.default_rng(None if seed is None else _whole("seed", seed))
        limit = math.inf if max_new_tokens is None else _whole("max_new_tokens", max_new_tokens)
        if not isinstance(ignore_eos, bool | np.bool_):
            raise InvalidArgument(f"ignore_eos must be True or False, but is {ignore_eos!r}.")
        tokens = self._prompt_tokens(prompt)
        end = min(len(tokens) + limit, self.context_length or math.inf)
        return self._continuation(tokens, end, sampling, rng, frozenset() if ignore_eos else self._folder.eos)

    def encode(self, prompt: str | Messages) -> list[int]:
        """The token ids of a text as it is, or of messages in the model's chat template, ready for its answer.

        A message is like `{"role": "user", "content": "Hello"}`. Without a template, the contents are joined as lines.
        """
        if not isinstance(prompt, str) and not (isinstance(prompt, Sequence) and prompt):
            raise InvalidArgument(f"encode takes a text or a list of messages, but got {prompt!r:.80}.")
        return self._text.encode(prompt)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens, in pieces of whole characters, as the tokens arrive. Special tokens are left out."""
        if not isinstance(tokens, Iterable):
            raise InvalidArgument(f"decode takes a stream or a list of token ids, but got {tokens!r:.80}.")
        return self._text.pieces(map(self._token, tokens))

    def close(self) -> None:
        """Close the session, and give the cache's memory back."""
        with self._lock:
            self._decoder = None
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _continuation(
        self, tokens: list[int], end: float, sampling: Sampling, rng: np.random.Generator, eos: frozenset[int]
    ) -> Iterator[int]:
        while len(tokens) < end:
            with self._lock:
                token = choose(self._open().logits(tokens), sampling, rng)
            if token in eos:
                return
            tokens.append(token)
            yield token

    def _sampling(self, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling:
        usual = self._folder.sampling or Sampling(temperature=0 if top_k is None and top_p is None else 1)
        return Sampling(
            _number("temperature", usual.temperature if temperature is None else temperature),
            _whole("top_k", usual.top_k if top_k is None else top_k),
            _number("top_p", usual.top_p if top_p is None else top_p, maximum=1),
        )

    def _prompt_tokens(self, prompt: Any) -> list[int]:
        """A new list, which the caller cannot change under a stream."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise InvalidArgument(f"The prompt must be text, messages or token ids, but got {type(prompt).__name__}.")
        if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)):
            prompt = self.encode(prompt)
        if not prompt:
            raise InvalidArgument("The prompt has no tokens. Give at least one.")
        if self.context_length and len(prompt) >= self.context_length:
            raise InvalidArgument(
                f"The prompt has {len(prompt)} tokens, but the model's context holds {self.context_length}, "
                f"the answer included. Shorten the prompt."
            )
        return [self._token(token) for token in prompt]

    def _token(self, token: Any) -> int:
        if not (_is_whole(token) and 0 <= token < self._vocabulary_size):
            raise InvalidArgument(
                f"A token id of this model is a whole number from 0 to {self._vocabulary_size - 1}, "
                f"but got {token!r:.80}."
            )
        return int(token)

    @once
    def _text(self) -> Text:
        require("tokenizers", title="tokenizers", feature="Generating from text", extra="generate")
        require("jinja2", title="Jinja", feature="Generating from text", extra="generate")
        return imported("splice.generate.text").Text(self._folder.path)

    def _open(self) -> Decoder:
        if self._decoder is None:
            raise SessionClosed("The generator is closed. Create a new Generator.")
        return self._decoder


def _is_whole(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _whole(name: str, value: Any) -> int:
    if not (_is_whole(value) and value >= 0):
        raise InvalidArgument(f"{name} must be a whole number from 0, but is {value!r}.")
    return int(value)


def _number(name: str, value: Any, maximum: float | None = None) -> float:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number <= (maximum or sys.float_info.max):
        span = f"from 0 to {maximum}" if maximum else "from 0"
        raise InvalidArgument(f"{name} must be a finite number {span}, but is {value!r}.")
    return float(number)
