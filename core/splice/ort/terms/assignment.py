"""Which provider runs which node, and where the inputs and outputs lie, as onnxruntime reports them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from splice.contract import HOST
from splice.ort.terms.providers import CPU, CUDA, DNNL


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)


def assigned_subgraphs(plan: Any, providers: Sequence[str], names: Container[str]) -> Iterator[OrtEpAssignedSubgraph]:
    """The partitions of a plan, after those of its bodies. onnxruntime's own providers take each node by itself.

    `providers` are the names by which the session lists them. A node has no name unless that is among the model's
    `names`: the plan makes the others up.
    """
    for body in plan.bodies.values():
        yield from assigned_subgraphs(body, providers, names)
    for partition in plan.partitions:
        provider = _listed_as(partition.provider, partition.device, providers)
        nodes = tuple(
            OrtEpAssignedNode(node.name if node.name in names else "", node.domain, node.op_type)
            for node in partition.nodes
        )
        groups = [(node,) for node in nodes] if provider in (CPU, CUDA, DNNL) else [nodes]
        yield from (OrtEpAssignedSubgraph(provider, group) for group in groups)


def input_devices(plan: Any) -> dict[str, str]:
    """The device on which each tensor is first read."""
    return {name: each.device_of(name) for each in reversed(plan.partitions) for name in each.inputs}


def output_devices(plan: Any) -> dict[str, str]:
    """The device on which each tensor is made."""
    return {name: each.device_of(name) for each in plan.partitions for name in each.outputs}


def _listed_as(provider: str, device: str, listed: Sequence[str]) -> str:
    if provider in listed:
        return provider
    wanted = (CUDA,) if device != HOST.name and CUDA in listed else (CPU, DNNL)
    return next((name for name in listed if name in wanted), provider)
