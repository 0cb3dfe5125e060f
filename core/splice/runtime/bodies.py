"""The core's side of `splice.Body`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from splice.contract import Repetition
from splice.errors import InvalidModel
from splice.runtime.repeat import repeat
from splice.runtime.runner import Runner


class RunnableBody:
    """`inputs` has the names of its own inputs, and then of the captures."""

    def __init__(self, runner: Runner, inputs: Sequence[str], captures: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.runner, self.inputs, self.captures, self.outputs = runner, inputs, captures, outputs

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(inputs) != len(self.inputs):
            own = len(self.inputs) - len(self.captures)
            raise InvalidModel(f"A body has {own} inputs, and its node passes {len(inputs) - len(self.captures)}.")
        return self.runner.run(dict(zip(self.inputs, inputs, strict=True)))

    def repeat(self, inputs: Sequence[Any], how: Repetition, limit: int) -> tuple[int, Sequence[Any]]:
        return repeat(self.runner, self.inputs, inputs, how, limit) if len(inputs) == len(self.inputs) else (0, ())
