"""Names for nodes."""

from collections.abc import Sequence

import onnx


def node_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """A unique name for each node: its own, unless it has none or an earlier node has it."""
    taken = {node.name for node in nodes}
    names: dict[str, None] = {}
    for i, node in enumerate(nodes):
        name = node.name
        if not name or name in names:
            name = f"{node.name or node.op_type}_{i}"
            while name in taken:
                name += "_"
            taken.add(name)
        names[name] = None
    return list(names)
