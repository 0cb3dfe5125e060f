"""Have providers load their kernels: all those of a stored plan, or those that a new plan has in common with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from splice.cache.plans import State, partition_from, plan_from, settled_request
from splice.contract import Body, Context, Kernel, Partition
from splice.errors import PluginError, Unsupported
from splice.runtime.bodies import RunnableBody
from splice.runtime.job import Job
from splice.runtime.plan import Plan, PlannedPartition, PlanRequest
from splice.runtime.runner import Runner
from splice.runtime.settings import Settings
from splice.system.imports import imported
from splice.system.log import Log

Rebuild = Callable[[PlanRequest, PlannedPartition], tuple[Partition, Context]]
"""Loads the compiler, and gives a partition as it would be compiled."""


class NotLoaded(Exception):
    """A provider has failed to load a kernel, which has been logged."""


class _LoadContext:
    """The core's side of `splice.LoadContext`."""

    def __init__(
        self,
        settings: Settings,
        body: Callable[[str, str], Body],
        partition: Callable[[], tuple[Partition, Context]],
        changed: Callable[[], None],
    ) -> None:
        self.threads, self.bind_threads, self.arena = settings.threads, settings.bind_threads, settings.arena
        self.optimization_level, self.memory_limit = settings.optimization_level, settings.memory_limit
        self.cache_dir, self.portable = settings.cache_dir, settings.portable
        self.body, self.partition, self.changed = body, partition, changed


class _Values(Sequence[Any]):
    """onnx-ir's values, of serialised ValueInfoProtos. Counting them imports nothing."""

    def __init__(self, infos: Sequence[bytes]) -> None:
        self._infos = infos

    def __len__(self) -> int:
        return len(self._infos)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Values(self._infos[index])
        data = self._infos[index]
        info = imported("onnx").ValueInfoProto.FromString(data)
        return imported("onnx_ir").serde.deserialize_value_info_proto(info, None)


class Loader(NamedTuple):
    """Loads the kernels of one request."""

    settings: Settings
    job: Job
    log: Log

    def plan(self, state: State, request: PlanRequest, rebuild: Rebuild) -> Plan:
        """The whole plan, all of whose kernels were saved. Raises NotLoaded."""
        request = settled_request(request, state)
        bodies = {
            key: self.plan(each, replace(request, body=(*request.body, key), handover=None), rebuild)
            for key, each in state["bodies"].items()
        }
        runnable = {key: self._runnable(body) for key, body in bodies.items() if body.as_body}
        kernels: list[Kernel] = []
        plan = plan_from(state, request, kernels, bodies)
        for partition, saved in zip(plan.partitions, state["kernels"], strict=False):  # A branch has no kernels.
            again = partial(rebuild, request, partition)
            kernels.append(self._kernel(partition, saved, partial(_body_among, runnable), again))
        return plan

    def recall(
        self,
        state: State,
        root: PlanRequest,
        request: PlanRequest,
        types: Mapping[str, str],
        planned: PlannedPartition,
        partition: Partition,
        ctx: Context,
    ) -> tuple[PlannedPartition, Kernel] | None:
        """With the stored plan of `root` as its first two arguments, this is a `Recall`."""
        for key in request.body[len(root.body) :]:
            if key not in state["bodies"]:
                return None
            state = state["bodies"][key]
        for each, saved in zip(state["partitions"], state["kernels"], strict=False):
            if saved is None or each["outputs"] != planned.outputs:
                continue
            stored = partition_from(each)
            tensors = (*stored.inputs, *(name for node in stored.nodes for name in node.writes))
            if replace(stored, baked=planned.baked) != planned or any(types[n] != state["types"][n] for n in tensors):
                return None
            try:
                return stored, self._kernel(stored, saved, partial(_body_of, partition, ctx), lambda: (partition, ctx))
            except NotLoaded:
                return None
        return None

    def _runnable(self, body: Plan) -> Body:
        assert body.as_body
        inputs, captures, outputs = body.as_body
        return RunnableBody(Runner(body, self.job.services, self.job.warn), inputs, _Values(captures), _Values(outputs))

    def _kernel(
        self,
        planned: PlannedPartition,
        saved: Any,
        body: Callable[[str, str], Body],
        partition: Callable[[], tuple[Partition, Context]],
    ) -> Kernel:
        provider: Any = next(each.provider for each in self.job.services.members if each.name == planned.provider)
        try:
            return provider.load(saved, _LoadContext(self.settings, body, partition, self.job.changed))
        except MemoryError:
            raise
        except Exception as error:
            level = logging.INFO if isinstance(error, Unsupported) else logging.WARNING
            problem = f"{type(error).__name__}: {error}"
            self.log(level, f"Provider {planned.provider!r} could not load a kernel, so it is compiled. {problem}")
            raise NotLoaded from None


def _body_among(bodies: Mapping[tuple[str, str], Body], node: str, attribute: str) -> Body:
    if (node, attribute) not in bodies:
        raise PluginError(f"The body {attribute!r} of node {node!r} was not asked for when the kernel was compiled.")
    return bodies[node, attribute]


def _body_of(partition: Partition, ctx: Context, node: str, attribute: str) -> Body:
    return ctx.body(next(each for each in partition.nodes if each.name == node), attribute)
