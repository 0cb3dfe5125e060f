"""Let a kernel write an output over an input, where the caller has bound both to one buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from splice.contract import HOST
from splice.runtime.members import blaming
from splice.runtime.plan import Plan
from splice.runtime.steps import Compute

Shared = tuple[tuple[str, str], ...]
"""Inputs, each with the output that has the same memory."""


def overwriting(compute: Compute, plan: Plan, shared: Shared, fed: Mapping[str, str]) -> Compute:
    """The step, with a kernel that may overwrite those of the inputs that no other step reads.

    `fed` names the device of each feed that is not on the host. The kernel must read and write the pair where it lies.
    """
    partition, offer = compute.partition, getattr(compute.kernel, "overwriting", None)
    if offer is None:
        return compute
    elsewhere = {*plan.outputs, *(name for each in plan.partitions if each is not partition for name in each.inputs)}
    inputs, outputs = ({name: i for i, name in enumerate(side)} for side in (partition.inputs, partition.outputs))
    pairs = [
        (inputs[i], outputs[o])
        for i, o in shared
        if i in inputs and o in outputs and i not in elsewhere
        if partition.device == fed.get(i, HOST.name) == partition.device_of(i) == partition.device_of(o)
    ]
    if not pairs:
        return compute
    with blaming(compute.member.name, "preparing to overwrite inputs of", partition.node_names()):
        return replace(compute, kernel=offer(pairs))
