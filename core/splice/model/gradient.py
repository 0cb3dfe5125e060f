"""The training domain's Gradient operator, which is about the graph around it and so cannot be a provider's.

It is rewritten into a copy of the forward nodes and, going backwards, one `Slope` node per input of each. A Slope
takes the output's gradient, the output and the inputs, and has the forward node's attributes. The schemas of `Slope`,
`Ones` and `Total` are in `splice.operators.contrib.gradients`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx
from onnx.helper import make_node

from splice.errors import InvalidModel
from splice.operators.contrib.gradients import DOMAIN


def expand_gradients(model: onnx.ModelProto) -> None:
    def is_gradient(node: onnx.NodeProto) -> bool:
        return node.op_type == "Gradient" and node.domain == "ai.onnx.preview.training"

    nodes = model.graph.node
    if any(map(is_gradient, nodes)):
        expanded = [each for node in nodes for each in (_backwards(node, nodes) if is_gradient(node) else [node])]
        graph = onnx.GraphProto(node=expanded)
        del nodes[:]
        nodes.extend(graph.node)
        model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))


def _backwards(gradient: onnx.NodeProto, nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    settings = {attribute.name: attribute for attribute in gradient.attribute}
    xs, zs = ([name.decode() for name in settings[key].strings] if key in settings else [] for key in ("xs", "zs"))
    if "y" not in settings or len(gradient.input) != len(xs) + len(zs) or not any(gradient.output):
        raise InvalidModel(f"The Gradient node {gradient.name!r} needs a y, and an input for each of its xs and zs.")
    prefix = "+".join(gradient.output) + "/"
    names = dict(zip(xs + zs, gradient.input, strict=True))  # From the forward graph's to the copy's.
    varying = set(xs)
    forward = []
    for node in nodes:
        if node.op_type != "Gradient" and names.keys() & node.input and not names.keys() & node.output:
            names.update((name, prefix + name) for name in node.output if name)
            copy = make_node(
                node.op_type, [names.get(n, n) for n in node.input], [names.get(n, n) for n in node.output]
            )
            copy.domain = node.domain
            copy.attribute.extend(node.attribute)
            yield copy
            if varying & set(node.input):
                varying.update(node.output)
                forward.append((node, copy))

    y = settings["y"].s.decode()
    shares = defaultdict(list, {y: [prefix + "seed"]})
    yield make_node("Ones", [names.get(y, y)], shares[y], domain=DOMAIN)
    for node, copy in reversed(forward):
        for index, output in enumerate(node.output):
            if not shares[output]:
                continue
            total = f"{prefix}d({output})"
            yield make_node("Total", [names[output], *shares[output]], [total], domain=DOMAIN)
            for position, name in enumerate(node.input):
                if name in varying:
                    shares[name].append(f"{total}/{position}")
                    of = f"{node.domain}.{node.op_type}[{index}]" if node.domain or index else node.op_type
                    inputs = [total, names[output], *copy.input]
                    slope = make_node("Slope", inputs, shares[name][-1:], domain=DOMAIN, of=of, position=position)
                    slope.attribute.extend(node.attribute)
                    yield slope
    for name, output in zip(xs, gradient.output, strict=False):
        if output:
            yield make_node("Total", [names[name], *shares[name]], [output], domain=DOMAIN)
