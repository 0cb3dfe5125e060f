"""What a session states of its outputs' types and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from splice.prepare.doubts import Doubt
from splice.prepare.draft import Prepared
from splice.runtime.ports import Dims, Port


def output_ports(declared: Sequence[Port], prepared: Prepared, inputs: Sequence[Dims], resized: bool) -> list[Port]:
    """The declared outputs, put right by inference. `inputs` are the shapes that will be fed.

    A size is stated where inference proves it. Where inference guesses or cannot see, the model must declare the size,
    and inference find no other. A dimension that stays open has the model's name for it, or else that of an input's.
    """
    graph, doubts = prepared.graph, prepared.context.doubts
    names = {dim for shape in inputs for dim in shape if isinstance(dim, str)}
    is_batched = any(shape and not isinstance(shape[0], int) for shape in inputs)
    ports = []
    for port, value in zip(declared, graph.outputs, strict=True):
        if port.type.startswith("sparse"):
            ports.append(port)
            continue
        doubt, said = doubts.get(value, Doubt.NONE), port.shape
        if said and (resized or doubt < Doubt.SIZES):
            said = tuple(None if isinstance(dim, int) else dim for dim in said)
        if said and said[0] == 1 and is_batched:  # Exporters leave it from their sample.
            said = (None, *said[1:])
        if isinstance(value.type, ir.TensorType) and value.dtype:
            port = replace(port, type=f"tensor({value.dtype.name.lower()})", dtype=value.dtype.numpy())
        found = value.shape if isinstance(value.type, ir.TensorType) else None
        ports.append(replace(port, shape=said if found is None else _shape(said, found, doubt, names)))
    return ports


def _shape(said: Dims | None, found: ir.Shape, doubt: Doubt, names: set[str]) -> Dims | None:
    if said is None or len(said) != len(found):
        if doubt == Doubt.RANK:
            return None
        said = (None,) * len(found)
    return tuple(_dimension(*pair, doubt, names) for pair in zip(said, found, strict=True))


def _dimension(said: int | str | None, found: int | ir.SymbolicDim, doubt: Doubt, names: set[str]) -> int | str | None:
    size = found if isinstance(found, int) else found.value
    if isinstance(size, str) and size.isdecimal():  # A formula whose names have cancelled.
        size = int(size)
    if isinstance(size, int) and (doubt < Doubt.SIZES or size == said):
        return size
    if isinstance(said, str):
        return said
    return size if doubt == Doubt.NONE and size in names else None
