"""The two things that a step of a run can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splice.contract import HOST, Device, Kernel
from splice.errors import InvalidArgument, NodeFailure, PluginError, SpliceError, Unsupported
from splice.runtime.members import Member, blaming, failure
from splice.runtime.plan import PlannedPartition


class WrongResultType(PluginError):
    """A kernel gave a value of another type than the model has."""


class Transfer(NamedTuple):
    """Copies a tensor between the host and a device."""

    tensor: str
    source: Device
    target: Device
    check: Callable[[Any], None] | None = None
    """Checks a tensor that a kernel has made on a device. That can be done only on the host."""

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        device = self.target if self.source == HOST else self.source
        with blaming(device.name, f"moving {self.tensor!r} from {self.source.name} to {self.target.name}"):
            array = self.source.download(inputs[0])
            if self.check:
                self.check(array)
            return [self.target.upload(array)]


@dataclass(frozen=True)
class Compute:
    """Runs a partition's kernel, and holds it to the contract."""

    partition: PlannedPartition
    member: Member
    kernel: Kernel
    fall_back: Callable[[list[Any], Unsupported], Sequence[Any]]

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        try:
            if self.member.turn is None:
                outputs = self.kernel(inputs)
            else:
                with self.member.turn:
                    outputs = self.kernel(inputs)
        except Unsupported as refusal:
            return self.fall_back(inputs, refusal)
        except SpliceError as error:
            if type(error) is InvalidArgument:
                raise NodeFailure(*error.args) from error.__cause__
            raise
        except Exception as error:
            raise failure(self.member.name, "running", self.partition.node_names(), error) from error
        return self.checked(outputs)

    def checked(self, outputs: Any) -> Sequence[Any]:
        """What the kernel returned, if that is a value of the right type for each output."""
        types = self.partition.output_types
        if not isinstance(outputs, (list, tuple)) or len(outputs) != len(types):
            raise PluginError(f"A kernel of provider {self.member.name!r} must return a list of {len(types)}.")
        for i, output in enumerate(outputs):
            if type(output) is np.ndarray and output.dtype is types[i]:
                continue
            if output is None or self.partition.device_of(self.partition.outputs[i]) == HOST.name:
                self.check(i, output)
        return outputs

    def check(self, position: int, output: Any) -> None:
        """Raise unless the output at that position, as the host sees it, has the type that the model gives it."""
        wanted, is_array = self.partition.output_types[position], isinstance(output, np.ndarray | np.generic)
        if wanted is None or (is_array and (output.dtype == wanted or {output.dtype.kind, wanted.kind} <= set("OSU"))):
            return
        name = self.partition.outputs[position]
        node = next(node for node in self.partition.nodes if name in node.writes)
        got = f"an array of {output.dtype}" if is_array else "None" if output is None else f"a {type(output).__name__}"
        raise WrongResultType(
            f"Provider {self.member.name!r} gave {got} for {name!r}, a result of node {node.name!r} ({node.op_type}), "
            f"where the model has a tensor of {'strings' if wanted.kind == 'O' else wanted}. Its kernel must return "
            f"that type; until it does, run without this provider."
        )
