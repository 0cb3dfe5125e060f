"""A provider under observation. The core shields users from some breaches of the contract; here they show."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Node

from splice.contract import HOST, Claim, Context, Decline, Device, Kernel, Partition, ProviderSpec
from splice.errors import SpliceError
from splice.plugins.start import start
from splice.runtime.members import Member
from splice.testing.judge import Tolerance, difference

_SAME = Tolerance(slack=0)


class Breach(SpliceError):
    """The provider broke the contract. `kind` is that of the failure."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Declined(SpliceError):
    """The provider declined the case's operator."""


class _Results(NamedTuple):
    """A kernel's outputs, and copies of what they held when it returned them."""

    tensors: list[Any]
    contents: list[Any]


class Watch:
    """A provider that wraps another, for one session, and checks each of its calls.

    While `strided`, arrays arrive as other providers may leave them.
    """

    def __init__(self, spec: ProviderSpec, options: dict[str, Any], whole: str) -> None:
        """`whole` is an operator that counts as declined even if the nodes of its function are claimed."""
        self._spec, self._options, self._whole = spec, options, whole
        self.strided, self.checking = False, True
        self.operators: set[str] = set()
        self._last_results: dict[object, _Results] = {}
        """Those of each kernel's last run."""

    def spec(self) -> ProviderSpec:
        self._member: Member = start(self._spec, self._options)
        own = self.own_device = self._member.device
        self.device = own if own == HOST else replace(own, upload=lambda array: own.upload(self._handed(array)))
        return replace(self._spec, create=lambda: self, precision=self._member.precision)

    def forget_results(self) -> None:
        """Stop watching the last run's results, before the caller changes them, as is its right."""
        self._last_results.clear()

    def close(self) -> None:
        self._member.close()

    def infer_outputs(self, node: Node, ctx: Context) -> Any:
        infer = getattr(self._member.provider, "infer_outputs", None)
        return infer(node, ctx) if infer else None

    def claim(self, free: Sequence[Node], ctx: Context) -> Iterable[Claim | Decline]:
        with _unchanged(free, ctx, "claim"):
            answers = list(self._member.provider.claim(free, ctx))
        if [node.op_type for node in free] == [self._whole] and all(isinstance(each, Decline) for each in answers):
            raise Declined
        return answers

    def compile(self, partition: Partition, ctx: Context) -> Kernel:
        with _unchanged(partition.nodes, ctx, "compile"):
            kernel = self._member.provider.compile(partition, ctx)
        self.operators.update(node.op_type for node in partition.nodes)
        hosted = {value for claim in partition.claims for value in claim.on_host}
        input_devices = [HOST if value in hosted else self.own_device for value in partition.inputs]
        output_devices = [HOST if value in hosted else self.own_device for value in partition.outputs]
        key = object()

        def watched(given: Sequence[Any]) -> Sequence[Any]:
            if not self.checking:
                return kernel(given)
            inputs = [
                self._handed(x) if device == HOST and ctx.constant(value) is None else x
                for x, value, device in zip(given, partition.inputs, input_devices, strict=True)
            ]
            seen = _contents(inputs, input_devices)
            with _unchanged(partition.nodes, ctx, "a kernel"):
                outputs = kernel(inputs)
            if found := difference(_contents(inputs, input_devices), seen, _SAME):
                raise Breach("changed input", f"the kernel wrote to its input: {found.detail}")
            last = self._last_results.get(key)
            if last and difference(_contents(last.tensors, output_devices), last.contents, _SAME):
                raise Breach("reused output", "a run overwrote a result of the run before")
            if isinstance(outputs, list | tuple) and len(outputs) == len(output_devices):
                self._last_results[key] = _Results(list(outputs), _contents(outputs, output_devices))
            return outputs

        return watched

    def _handed(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return strided(value) if self.strided else value.copy()


def strided(array: Any) -> Any:
    """A copy of the array that is column-major, runs backwards and has gaps."""
    if not array.ndim:
        return array.copy()
    view = np.zeros([2 * size for size in array.shape], array.dtype, order="F")[(slice(None, None, -2),) * array.ndim]
    view[...] = array
    return view


def _contents(tensors: Sequence[Any], devices: Sequence[Device]) -> list[Any]:
    pairs = zip(tensors, devices, strict=True)
    arrays = [x if x is None else device.download(x) for x, device in pairs]
    return [copy.deepcopy(x) if isinstance(x, np.ndarray | list) else None for x in arrays]


@contextmanager
def _unchanged(nodes: Sequence[Node], ctx: Context, doer: str) -> Iterator[None]:
    before = _fingerprint(nodes, ctx)
    yield
    for node, old, new in zip(nodes, before, _fingerprint(nodes, ctx), strict=True):
        if changed := [part for part in old if old[part] != new[part]]:
            raise Breach("changed graph", f"{doer} changed the {changed[0]} of node {node.name!r}")


def _fingerprint(nodes: Sequence[Node], ctx: Context) -> list[dict[str, Any]]:
    def plain(setting: Any) -> Any:
        if isinstance(setting, np.ndarray):
            return setting.shape, setting.tolist() if setting.dtype.kind == "O" else hash(setting.tobytes())
        return repr(setting) if isinstance(setting, int | float | str | list | tuple) else id(setting)

    prints = []
    for node in nodes:
        values = [value for value in (*node.inputs, *node.outputs) if value]
        prints.append(
            {
                "operator": (node.name, node.op_type, node.domain),
                "graph": (id(node.graph), node.graph and len(node.graph)),
                "connections": (list(map(id, node.inputs)), [len(value.uses()) for value in values]),
                "attributes": [(k, plain(a.value)) for k, a in node.attributes.items()]
                + [(k, plain(setting)) for k, setting in ctx.attributes(node).items()],
                "values": [(value.name, value.dtype, value.shape and value.shape.dims) for value in values],
                "weights": [(id(value.const_value), plain(ctx.constant(value))) for value in values],
                "metadata": (dict(node.metadata_props), node.doc_string),
            }
        )
    return prints
