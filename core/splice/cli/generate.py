"""`splice generate`: the text on standard output, and its speed on standard error."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from splice.errors import InvalidArgument
from splice.generate import Generator
from splice.options import SessionOptions


def answer(arguments: Namespace) -> None:
    if arguments.raw and arguments.system is not None:
        raise InvalidArgument("--system needs the chat template, which --raw leaves out. Give only one of them.")
    options = SessionOptions(intra_op_num_threads=arguments.threads or 0)
    for name, provider_options in arguments.provider or ():
        options.append_provider(name, **provider_options)
    turns = {"system": arguments.system, "user": arguments.prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    settings = {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    with Generator(arguments.folder, options) as generator:
        prompt = generator.encode(arguments.prompt if arguments.raw else messages)
        seconds: list[float] = []
        for piece in generator.decode(_timed(generator.stream(prompt, **settings), seconds)):
            print(piece, end="", flush=True)
        print(flush=True)
        if len(prompt) + len(seconds) == generator.context_length:
            print(f"The model's context of {generator.context_length} tokens is full.", file=sys.stderr)
        print(_speed(len(prompt), seconds), file=sys.stderr)


def _timed(tokens: Iterator[int], seconds: list[float]) -> Iterator[int]:
    """The tokens. `seconds` gets the time that each took, without the time that its reader took."""
    start = time.perf_counter()
    for token in tokens:
        seconds.append(time.perf_counter() - start)
        yield token
        start = time.perf_counter()


def _speed(prompt_length: int, seconds: list[float]) -> str:
    parts = [f"{prompt_length} token(s) in, {len(seconds)} out"]
    if seconds:
        parts.append(f"the first after {seconds[0]:.2f} s")
    if later := seconds[1:]:
        parts.append(f"then {len(later) / sum(later):.1f} tokens/s")
    return "; ".join(parts)
