"""Plans and signatures as plain values, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, fields, replace
from typing import Any

from splice.cache.plain import encoded
from splice.contract import Kernel
from splice.runtime.plan import BodyPorts, Choice, Plan, PlannedNode, PlannedPartition, PlanRequest, Withheld
from splice.runtime.ports import ModelMetadata, Port, Signature

CHOICE = "choice for "
"""Begins the name of a record that is no plan, but the outcome of measured placement."""

State = dict[str, Any]
"""A plan's fields but for its request. Each kernel is what its provider has saved, or None."""


def request_name(request: PlanRequest) -> str:
    """What the compiler settles is part of the answer, and is stored with it."""
    return encoded(astuple(request if request.handover else replace(request, settled=())))[0]


def choice_name(request: PlanRequest) -> str:
    return CHOICE + request_name(request)


def choice_from(state: Any) -> Choice:
    withheld, candidates, steps = state
    return Choice(tuple(Withheld(*each) for each in withheld), candidates, steps)


def settled_request(request: PlanRequest, state: State) -> PlanRequest:
    return replace(request, settled=tuple(Withheld(*each) for each in state["settled"]))


def main_request(signature: Signature) -> PlanRequest:
    """The request with which a session opens."""
    return PlanRequest(tuple((name, port.shape) for name, port in signature.inputs.items()), signature.outputs)


def signature_state(signature: Signature) -> list[Any]:
    inputs, overridable = (list(map(_port_state, each.values())) for each in (signature.inputs, signature.overridable))
    tensors = {name: list(made) for name, made in signature.tensors.items()}
    return [inputs, overridable, signature.overrides_intended, signature.outputs, tensors, astuple(signature.metadata)]


def signature_from(state: list[Any]) -> Signature:
    inputs, overridable = ({port.name: port for port in map(_port_from, each)} for each in state[:2])
    intended, outputs, tensors, metadata = state[2:]
    return Signature(inputs, overridable, intended, outputs, tensors, ModelMetadata(*metadata))


def plan_state(plan: Plan, save: Callable[[PlannedPartition, Kernel], Any]) -> State:
    state = {each.name: getattr(plan, each.name) for each in fields(plan) if each.name != "request"}
    return state | {
        "partitions": list(map(_partition_state, plan.partitions)),
        "kernels": list(map(save, plan.partitions, plan.kernels)),
        "bodies": {key: plan_state(body, save) for key, body in plan.bodies.items()},
        "ports": list(map(_port_state, plan.ports)),
        "declines": [[*key, reason] for key, reason in plan.declines.items()],
        "settled": plan.request.settled,
    }


def plan_from(
    state: State, request: PlanRequest, kernels: list[Kernel], bodies: Mapping[tuple[str, str], Plan]
) -> Plan:
    """The plan, whose `kernels` may be filled in afterwards."""
    converted: State = {
        "partitions": list(map(partition_from, state["partitions"])),
        "kernels": kernels,
        "bodies": bodies,
        "ports": list(map(_port_from, state["ports"])),
        "declines": {(node, provider): reason for node, provider, reason in state["declines"]},
        "as_body": state["as_body"] and BodyPorts(*state["as_body"]),
    }
    return Plan(request, **{key: each for key, each in (state | converted).items() if key != "settled"})


def saved_kernels(state: State) -> Iterator[Any]:
    """What was saved of each kernel of the plan and its bodies."""
    yield from state["kernels"]
    for body in state["bodies"].values():
        yield from saved_kernels(body)


def _partition_state(partition: PlannedPartition) -> State:
    nodes = [
        [each.name, each.op_type, [*each.reads], [*each.writes], each.note, each.domain] for each in partition.nodes
    ]
    return {each.name: getattr(partition, each.name) for each in fields(partition)} | {"nodes": nodes}


def partition_from(state: State) -> PlannedPartition:
    nodes = [
        PlannedNode(name, op_type, tuple(reads), tuple(writes), note, domain)
        for name, op_type, reads, writes, note, domain in state["nodes"]
    ]
    converted: State = {"nodes": nodes}
    return PlannedPartition(**state | converted)


def _port_state(port: Port) -> list[Any]:
    return [port.name, port.type, port.dtype, port.shape, port.element and _port_state(port.element)]


def _port_from(state: list[Any]) -> Port:
    name, kind, dtype, shape, element = state
    return Port(name, kind, dtype, shape, element and _port_from(element))
