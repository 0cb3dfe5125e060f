"""The two things that a step of a run can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from splice.contract import HOST, Device, Kernel
from splice.errors import InvalidArgument, NodeFailure, PluginError, SpliceError, Unsupported
from splice.runtime.members import Member, blaming, failure
from splice.runtime.plan import PlannedPartition


@dataclass(frozen=True)
class Transfer:
    """Copies a tensor between the host and a device."""

    tensor: str
    source: Device
    target: Device

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        device = self.target if self.source == HOST else self.source
        with blaming(device.name, f"moving {self.tensor!r} from {self.source.name} to {self.target.name}"):
            return [self.target.upload(self.source.download(inputs[0]))]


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
        count = len(self.partition.outputs)
        if not isinstance(outputs, (list, tuple)) or len(outputs) != count:
            raise PluginError(f"A kernel of provider {self.member.name!r} must return a list of {count}.")
        return outputs
