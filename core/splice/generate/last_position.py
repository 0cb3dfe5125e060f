"""A rewriter that leaves only the last position's logits, which is all that generation reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

import splice
from splice.generate.nodes import SLICE_WITH_INPUTS, added, added_number
from splice.generate.ports import LOGITS
from splice.system.imports import imported

if TYPE_CHECKING:
    from onnx_ir import Model


@splice.hookimpl
def splice_rewrite(model: Model) -> None:
    """End the logits with a Slice. The session then moves that ahead of the product that makes them.

    Its axis counts from the end, so that the move needs no proof of the rank.
    """
    ir, graph = imported("onnx_ir"), model.graph
    found = [i for i, value in enumerate(graph.outputs) if value.name == LOGITS and len(value.shape or ()) == 3]
    if len(found) != 1 or model.opset_imports.get("", 0) < SLICE_WITH_INPUTS or not graph.outputs[found[0]].producer():
        return
    whole = graph.outputs[found[0]]
    assert whole.shape
    bounds = {"start": -1, "end": np.iinfo(np.int64).max, "axis": -2}
    constants = [added_number(graph, f"{LOGITS}/last/{role}", number) for role, number in bounds.items()]
    part = added(graph, f"{LOGITS}/last", "Slice", [whole, *constants])
    whole.name, part.name = f"{LOGITS}/all", LOGITS
    part.type, part.shape = whole.type, ir.Shape([whole.shape[0], None, whole.shape[2]])
    graph.outputs[found[0]] = part
