"""The things that a step of a run can do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splice.contract import HOST, Device, Kernel
from splice.errors import InvalidArgument, NodeFailure, PluginError, SpliceError, Unsupported
from splice.runtime.members import Member, blaming, failure
from splice.runtime.plan import PlannedPartition
from splice.runtime.result_checks import ShapeCheck, check_type


class Party(NamedTuple):
    """Whom to name if a transfer fails: the provider and the node that need the tensor, or have made it."""

    provider: str
    node: str | None = None

    @contextmanager
    def answering(self, doing: str) -> Iterator[None]:
        """Entering it costs microseconds, so a step does that only once it has an exception to raise again."""
        doing += f" for node {self.node!r}" if self.node else ""
        try:
            with blaming(self.provider, doing):
                yield
        except Unsupported as refusal:
            problem = f"Provider {self.provider!r} raised Unsupported while {doing}: {refusal}."
            fix = f"options.restrict_provider({self.provider!r}, exclude_nodes=[{self.node!r}])"
            advice = f" It must decline the node in `claim`; until it does, use {fix}." if self.node else ""
            raise PluginError(problem + advice) from refusal


class Transfer(NamedTuple):
    """Copies a tensor from one device to another."""

    tensor: str
    source: Device
    target: Device
    party: Party
    direct: Callable[[Any], Any] | None = None
    """The copy between two devices, neither of which is the host."""
    check: Callable[[Any], None] | None = None
    """Checks a tensor that a kernel has made on a device. That can be done only on the host."""

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        try:
            if self.direct:
                return [self.direct(inputs[0])]
            array = self.source.download(inputs[0])
            if self.check:
                self.check(array)
            return [self.target.upload(array)]
        except Exception:
            with self.party.answering(f"moving {self.tensor!r} from {self.source.name} to {self.target.name}"):
                raise


class Prefetch(NamedTuple):
    """Lets a device begin a download."""

    tensor: str
    device: Device
    party: Party

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        try:
            if self.device.prefetch:
                self.device.prefetch(inputs[0])
        except Exception:
            with self.party.answering(f"prefetching {self.tensor!r}"):
                raise
        return ()


@dataclass(frozen=True)
class Compute:
    """Runs a partition's kernel, and holds it to the contract."""

    partition: PlannedPartition
    member: Member
    kernel: Kernel
    fall_back: Callable[[list[Any], Unsupported], Sequence[Any]]
    shapes: ShapeCheck

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        try:
            if self.member.static_shapes:
                self.shapes.check_fixed_inputs(inputs)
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
        self.checked(outputs)
        if self.shapes.runs_left > 0:
            self.shapes.check_run(inputs, outputs)
        return outputs

    def checked(self, outputs: Any) -> Sequence[Any]:
        """What the kernel returned, if that is a value of the right type for each output."""
        partition = self.partition
        types = partition.output_types
        if not isinstance(outputs, (list, tuple)) or len(outputs) != len(types):
            raise PluginError(f"A kernel of provider {self.member.name!r} must return a list of {len(types)}.")
        if partition.device == HOST.name:
            for i, output in enumerate(outputs):
                if type(output) is not np.ndarray or output.dtype is not types[i]:
                    check_type(partition, i, output)
            return outputs
        on_host = partition.on_host
        for i, name in enumerate(partition.outputs):
            if outputs[i] is None or name in on_host:
                check_type(partition, i, outputs[i])
        return outputs

    def check_download(self, position: int, array: Any) -> None:
        """Raise unless the output at that position, now on the host, has the type and shape that the model gives it."""
        check_type(self.partition, position, array)
        self.shapes.check_download(position, array)


Action = Transfer | Prefetch | Compute
