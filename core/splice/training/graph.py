"""The model as it is trained: its changing weights are inputs, and the nodes after them run under autograd."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import helper
from torch import Tensor

from splice.contract import HOST
from splice.contract.training import Trainable
from splice.errors import InvalidArgument, PluginError
from splice.model.ports import declared_port
from splice.model.source import Source, graphs_of
from splice.operators.random import RANDOM
from splice.options import Request, SessionOptions
from splice.plan.compiler import ModelCompiler
from splice.plugins.devices import find_device
from splice.plugins.lineup import line_up
from splice.plugins.start import start
from splice.prepare.draft import Prepared
from splice.prepare.pipeline import Preparer
from splice.report.explanation import Explanation
from splice.runtime.feeds import FeedChecker
from splice.runtime.job import Job
from splice.runtime.members import Member
from splice.runtime.plan import PlanRequest
from splice.runtime.ports import Port, no_such_input
from splice.runtime.results import owned
from splice.runtime.runner import Runner
from splice.runtime.uploads import Uploads
from splice.session.opening import allows_fallback, registry_of, settings_of
from splice.system.garbage import few_collections
from splice.system.log import Log
from splice.system.recent import Recent
from splice.system.wording import listed, suggestion
from splice.training.normalise import keep_only
from splice.training.precision import wide, widen
from splice.training.reach import check_reach

AUTOGRAD = "autograd"  # What `explain()` calls the provider of the nodes that need a gradient.
MAX_PLANS = 4


class TrainingGraph:
    """Plans and runs the model. `changing` names weights and statistics, and `normalising` the latter's nodes."""

    def __init__(
        self,
        source: Source,
        changing: Collection[str],
        normalising: Collection[str],
        device: str,
        options: SessionOptions,
        requests: Sequence[Request],
    ) -> None:
        graph = source.skeleton.graph
        self.inputs = {info.name: declared_port(info) for info in graph.input if info.name not in source.weights}
        self.outputs = {info.name: declared_port(info) for info in graph.output}
        self.source = _with_inputs(source, changing)
        self._changing = changing
        self._watched: set[str] = set()
        self._runners: Recent[tuple[str, ...], Runner] = Recent(MAX_PLANS)

        registry = registry_of(options)
        spec, spec_options = registry.for_part("training")
        trainer = start(spec, spec_options | {"device": device})
        self._closers = [weakref.finalize(self, trainer.close)]
        if not isinstance(trainer.provider, Trainable):
            raise PluginError(
                f"Provider {trainer.name!r} has no method for_training. "
                f"Name another as `training` in {registry.config.path}."
            )
        self.provider = trainer.provider.for_training(self._watched, normalising)
        lineup = line_up(registry, requests, allows_fallback(options), options._restrictions)
        self._closers.append(weakref.finalize(self, lineup.close))

        settings, log = settings_of(options), Log(options.log_severity_level)
        self.threads = settings.threads
        self.warn = partial(log, logging.WARNING)
        # Only functions that the trainer takes whole stay whole, since any node may turn out to need a gradient.
        preparer = Preparer(settings, [trainer], lineup.folder)
        members = [Member(AUTOGRAD, self.provider, self.provider.device, trainer.turn), *lineup.members]
        self._compiler = ModelCompiler(self.source, preparer, members, registry.partition, log, Uploads())

    def close(self) -> None:
        for close in self._closers:
            close()

    def check_names(self, names: Sequence[str]) -> None:
        known = {*self.outputs, *(name for node in self.source.skeleton.graph.node for name in node.output)}
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise InvalidArgument(
                    f"The model has no output or tensor {name!r}.{suggestion(name, known)} "
                    f"Its outputs are {listed(self.outputs)}."
                )

    def plan(self, names: Sequence[str], trained: Sequence[str] = ()) -> Runner:
        """The plan that computes these tensors. Making it checks that a gradient reaches each of `trained`."""
        return self._runners.get(tuple(names), partial(self._compile, names, trained))

    def explain(self, runner: Runner) -> Explanation:
        providers = [member.name for member in self._compiler.members]
        return Explanation(runner.plan, (), self.source.skeleton.graph.name, providers)

    def resize(self, ports: Mapping[str, Port]) -> None:
        self.inputs = {**self.inputs, **ports}
        self._runners = Recent(MAX_PLANS)

    def compute(
        self, runner: Runner, feeds: Mapping[str, Any], state: Mapping[str, Tensor], on_host: bool
    ) -> list[Any]:
        """Run a plan, for arrays or else for tensors with gradients. Only the inputs that it reads need be fed."""
        plan, device = runner.plan, self.provider.device
        for name in feeds if isinstance(feeds, Mapping) else ():
            if name not in self.inputs:
                raise no_such_input(name, self.inputs)
        read = set(plan.inputs)
        required = {name: port for name, port in self.inputs.items() if name in read}
        checked, devices = FeedChecker(required, self.inputs, find_device).check(feeds)
        given = {name: wide(devices.get(name, HOST).download(feed)) for name, feed in checked.items()}
        schedule = runner.between(dict.fromkeys(state, device), [HOST if on_host else device] * len(plan.outputs))
        results = schedule.run({**given, **state})
        if not on_host:
            return results
        seen: set[int] = set()
        return [
            y.astype(port.dtype) if port and port.dtype is not None else owned(y, seen)
            for y, port in zip(results, map(self.outputs.get, plan.outputs), strict=True)
        ]

    def _compile(self, names: Sequence[str], trained: Sequence[str]) -> Runner:
        declared = {info.name: declared_port(info).shape for info in self.source.skeleton.graph.input}
        shapes = {name: declared[name] for name in self._changing} | {n: port.shape for n, port in self.inputs.items()}
        request = PlanRequest(tuple(shapes.items()), tuple(names), resized=True)
        with few_collections():
            prepared = self._compiler.prepare(request)
            self._watch(prepared)
            plan = self._compiler.build(request, prepared, Job(self._compiler.services(), self.warn))
            runner = Runner(plan, self._compiler.services(), self.warn)
        elsewhere = {name for each in plan.partitions if each.provider != AUTOGRAD for name in each.node_names()}
        reasons = {
            node: plan.declines.get((str(node.name), AUTOGRAD), "")
            for node in prepared.graph.nodes
            if node.name in elsewhere
        }
        check_reach(prepared.graph, trained, reasons)
        return runner

    def _watch(self, prepared: Prepared) -> None:
        """Note the nodes that must run under autograd: those after a changing weight, and the random ones."""
        after = {value for value in prepared.graph.inputs if value.name in self._changing}
        for node in prepared.graph.nodes:
            depends = not after.isdisjoint(prepared.graph.reads[node])
            if depends:
                after.update(node.outputs)
            if depends or node.op_type in RANDOM:
                self._watched.add(str(node.name))


def _with_inputs(source: Source, changing: Collection[str]) -> Source:
    """The model in float32, with the changing weights as inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    keep_only(model.graph.input, {info.name for info in model.graph.input} - source.weights.keys())
    for name in changing:
        array = source.weights[name]
        model.graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        )
    for graph in graphs_of(model.graph):
        widen(graph)
    return Source(model, {name: wide(array) for name, array in source.weights.items() if name not in changing})
