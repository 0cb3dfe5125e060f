"""The model as it is trained: its changing weights are inputs, and the nodes after them run under autograd."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from splice.contract import HOST
from splice.errors import InvalidArgument
from splice.model.load import Source, graphs_of
from splice.options import Request, SessionOptions
from splice.plan.compiler import Compiler
from splice.plugins.config import built_in
from splice.plugins.devices import GPU_PROVIDER
from splice.plugins.lineup import Member, close_all, start
from splice.plugins.registry import Registry
from splice.prepare.fold import RANDOM
from splice.prepare.pipeline import Prepared
from splice.report.explanation import Explanation
from splice.runtime.engine import make_preparer, start_providers
from splice.runtime.feeds import Port, check_feeds, declared_port, no_such_input
from splice.runtime.steps import Compute, Plan, owned
from splice.runtime.uploads import Uploads
from splice.system.log import Log
from splice.system.memory import few_collections
from splice.system.wording import listed, suggestion
from splice.training.normalise import keep_only, unused_name
from splice.training.reach import check_reach
from splice.training.wiring import Wiring, is_move

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ON_LOGITS = {"Softmax": "LogSoftmax", "Sigmoid": "Identity"}
MAX_PLANS = 4


def wide(array: Any) -> Any:
    """Small gradients vanish in 16 bits, so training computes in float32."""
    is_half = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if is_half else array


@dataclass(frozen=True)
class Target:
    """A tensor that the loss reads."""

    name: str
    class_axis: int | None = None


class TrainingGraph:
    def __init__(
        self,
        source: Source,
        changing: Collection[str],
        normalising: Collection[str],
        device: str,
        options: SessionOptions,
        requests: Sequence[Request],
    ) -> None:
        """`changing` names weights and statistics, and `normalising` the nodes that own the latter."""
        graph = source.skeleton.graph
        self.inputs = {info.name: declared_port(info) for info in graph.input if info.name not in source.weights}
        self.outputs = {info.name: declared_port(info) for info in graph.output}
        self._source, self._changing = _with_inputs(source, changing), changing
        self._watched: set[str] = set()
        torch_provider: Any = start(Registry(built_in()).find(GPU_PROVIDER), {"device": device}).provider
        self.provider = torch_provider._for_training(self._watched, normalising)
        self.torch_device = self.provider.torch_device
        lineup, partitioner = start_providers(options, requests)
        self.close = weakref.finalize(self, close_all, lineup.members)
        self._own = Member("autograd", self.provider, self.provider.device, None)
        # Only functions that torch takes whole stay whole, since any node may turn out to need a gradient.
        self._preparer = make_preparer(options, [Member(GPU_PROVIDER, torch_provider, HOST, None)])
        self.warn = partial(Log(options.log_severity_level), logging.WARNING)
        self._compiler = Compiler(self._preparer, [self._own, *lineup.members], partitioner, self.warn, Uploads())
        self._plans: dict[tuple[str, ...], Plan] = {}
        self.threads = self._preparer.settings.threads

    def target(self, output: str, undone: str | None) -> Target:
        """If the output comes from the operator `undone`, a tensor like it that gives the loss stably."""
        graph = self._source.skeleton.graph
        wiring, tail = Wiring(graph), list[onnx.NodeProto]()
        node = wiring.makers.get(output)
        while node and is_move(node, 0) and len(node.output) == 1 and node not in tail:
            tail.append(node)
            node = wiring.makers.get(node.input[0])
        if not node or node.domain or node.op_type not in (undone, "LogSoftmax" * (undone == "Softmax")):
            return Target(output)
        name, taken = (
            node.input[0],
            {*wiring.makers, *self.inputs, *self._source.weights, *(n.name for n in graph.node)},
        )
        for original in (node, *reversed(tail)):
            copy = graph.node.add()
            copy.CopyFrom(original)
            copy.op_type = _ON_LOGITS.get(original.op_type, original.op_type)
            copy.input[0], copy.name = name, (name := unused_name(f"{original.name}_for_loss", taken))
            copy.output[0] = name
        axes = [each.i for each in node.attribute if each.name == "axis"]
        in_place = all(each.op_type in ("Identity", "Cast") for each in tail)
        return Target(name, axes[0] if axes and in_place else None)

    def check_names(self, names: Sequence[str]) -> None:
        known = {*self.outputs, *(name for node in self._source.skeleton.graph.node for name in node.output)}
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise InvalidArgument(
                    f"The model has no output or tensor {name!r}.{suggestion(name, known)} "
                    f"Its outputs are {listed(self.outputs)}."
                )

    def plan(self, names: Sequence[str], trained: Sequence[str] = ()) -> Plan:
        """It checks that a gradient reaches each of `trained`."""
        if (plan := self._plans.pop(key := tuple(names), None)) is None:
            with few_collections():
                plan = self._compiler.plan(prepared := self._prepare(names))
            steps = [step for step in plan.steps if isinstance(step, Compute) and step.member is not self._own]
            others = (node for step in steps for node in step.partition.nodes)
            check_reach(
                prepared.graph, trained, {n: plan.declines.get((str(n.name), self._own.name), "") for n in others}
            )
        self._plans[key] = plan
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def explain(self, plan: Plan) -> Explanation:
        return Explanation(plan, (), self._source.skeleton.graph.name, [each.name for each in self._compiler.members])

    def resize(self, ports: Mapping[str, Port]) -> None:
        self.inputs, self._plans = {**self.inputs, **ports}, {}

    def compute(self, plan: Plan, feeds: Mapping[str, Any], state: Mapping[str, Tensor], on_host: bool) -> list[Any]:
        """Only the inputs that the plan reads need be fed."""
        required = {name: port for name, port in self.inputs.items() if name in plan.feeds}
        if isinstance(feeds, Mapping):
            for name in feeds.keys() - self.inputs.keys():
                raise no_such_input(name, self.inputs)
        checked, sides = check_feeds(feeds, required, self.inputs)
        given = {name: wide(sides.get(name, HOST).download(feed)) for name, feed in checked.items()}
        device = self._own.device
        assert plan.rewired
        wired = plan.rewired(
            tuple((name, device) for name in state), (HOST if on_host else device,) * len(plan.outputs)
        )
        results, seen = wired.run({**given, **state}), set[int]()
        if not on_host:
            return results
        ports = map(self.outputs.get, plan.output_names)
        return [
            y.astype(port.dtype) if port and port.dtype is not None else owned(y, seen)
            for y, port in zip(results, ports, strict=True)
        ]

    def _prepare(self, names: Sequence[str]) -> Prepared:
        declared = {info.name: declared_port(info).shape for info in self._source.skeleton.graph.input}
        shapes = {name: declared[name] for name in self._changing} | {n: port.shape for n, port in self.inputs.items()}
        prepared = self._preparer.prepare(self._source, shapes, names, resized=True)
        after = {value for value in prepared.graph.inputs if value.name in self._changing}
        for node in prepared.graph.nodes:
            if depends := not after.isdisjoint(prepared.graph.reads[node]):
                after.update(node.outputs)
            if depends or node.op_type in RANDOM:
                self._watched.add(str(node.name))
        return prepared


def _with_inputs(source: Source, changing: Collection[str]) -> Source:
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    keep_only(model.graph.input, {info.name for info in model.graph.input} - source.weights.keys())
    for name in changing:
        array = source.weights[name]
        model.graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        )
    for graph in graphs_of(model.graph):
        _widen(graph)
    return Source(model, {name: wide(array) for name, array in source.weights.items() if name not in changing})


def _widen(graph: onnx.GraphProto) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in _HALVES:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _HALVES:
            tensor.CopyFrom(numpy_helper.from_array(wide(numpy_helper.to_array(tensor)), tensor.name))
