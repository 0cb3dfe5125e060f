"""Which weights are trained, and whether a gradient can reach each of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from splice.contract import Subgraph
from splice.errors import InvalidArgument, UnsupportedOperator
from splice.model.source import Source
from splice.system.wording import listed, node_text, suggestion
from splice.training.roles import find_weights
from splice.training.wiring import Wiring

_MEASURES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}  # They read only a shape.
# Step functions: their results stay put when an input moves a little, yet are floats or may be of an unknown type.
_STEPS = _MEASURES | {
    *("ArgMax", "ArgMin", "Bernoulli", "Ceil", "ConstantOfShape", "Equal", "Floor", "Greater", "GreaterOrEqual"),
    *("Hardmax", "IsInf", "IsNaN", "Less", "LessOrEqual", "NonMaxSuppression", "NonZero", "QuantizeLinear", "Round"),
    *("Sign", "Binarizer", "DynamicQuantizeLinear", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
}
_FIRST_INPUT_ONLY = {"CastLike", "Dropout", "Resize", "Upsample"}
_RANGE_LIMIT = 1  # This input only sets a Range's length. Its others have a gradient, which torch does not follow.


def choose(
    source: Source, patterns: Sequence[str] | None, outputs: Sequence[str], warn: Callable[[str], None]
) -> list[str]:
    """The weights to train: those that match a pattern.

    A weight that the loss does not depend on at all is left out, unless nothing else matches its pattern.
    """
    weights, relevant = find_weights(source), Wiring(source.skeleton.graph).before(outputs)
    if not weights:
        raise InvalidArgument("The model has no float weights to train. If it is quantised, train the float original.")
    matched: set[str] = set()
    for pattern in ["*"] if patterns is None else patterns:
        names = [name for name in weights if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            if others := [name for name in source.weights if fnmatchcase(name, pattern)]:
                raise InvalidArgument(
                    f"{pattern!r} matches only {listed(others, 4)}. "
                    f"Constants that are not float weights are never trained."
                )
            raise InvalidArgument(
                f"{pattern!r} matches no weight.{suggestion(pattern, weights)} The last are {listed(weights[-6:])}."
            )
        if relevant.isdisjoint(names):
            raise InvalidArgument(
                f"No gradient can reach {listed(names, 4)}: {listed(outputs)} does not depend on that. "
                f"Train other weights, or name another output."
            )
        matched.update(names)
    if idle := [name for name in weights if name in matched - relevant]:
        warn(f"{listed(idle, 4)} will not be trained, since {listed(outputs)} does not depend on that.")
    return [name for name in weights if name in matched & relevant]


def normalising_nodes(source: Source, trained: Sequence[str], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The BatchNormalizations that a gradient passes. Those of the frozen part keep their statistics."""
    wiring = Wiring(source.skeleton.graph)
    between = wiring.after(trained, lambda node, _: node.op_type not in _MEASURES) & wiring.before(outputs)
    return [
        node
        for node in wiring.nodes
        if (node.domain, node.op_type, len(node.input), len(node.output)) == ("", "BatchNormalization", 5, 1)
        and node.output[0] in between
        and all(name in source.weights for name in node.input[3:])
    ]


def check_reach(graph: Subgraph, trained: Sequence[str], not_on_torch: Mapping[ir.Node, str]) -> None:
    """Raise if no gradient can reach one of the trained weights, and name the node that is in the way.

    A step function on only some paths is right, since its gradient is 0. A node that torch cannot run never is.
    """
    live = {value for value in graph.outputs if _is_float(value)}  # A gradient arrives at these.
    blockers: dict[ir.Value, ir.Node | None] = {value: value.producer() for value in graph.outputs}
    foreign: dict[ir.Value, ir.Node] = {}  # For a value whose gradient would pass a node not on torch, that node.
    for node in reversed(graph.nodes):
        arrives = not live.isdisjoint(node.outputs) and node.op_type not in _STEPS
        outer = next((blockers[value] for value in node.outputs if value in blockers and value not in live), None)
        cut = (
            node
            if node in not_on_torch or node.op_type == "Range"
            else next((foreign[v] for v in node.outputs if v in foreign), None)
        )
        for value in graph.reads[node]:
            if arrives and _is_float(value) and _has_slope(node, value):
                live.add(value)
                if cut:
                    foreign[value] = cut
            else:  # The first such node after the weight is the one to name.
                stops_here = _is_float(value) and (node.op_type in _STEPS or not any(map(_is_float, node.outputs)))
                blockers[value] = node if stops_here or outer is None else outer
    inputs = {value.name: value for value in graph.inputs}
    for name in trained:
        weight = inputs.get(name)
        if weight in foreign:
            node = foreign[weight]
            reason = f"does not run: {not_on_torch[node]}" if node in not_on_torch else "does not differentiate"
            raise UnsupportedOperator(
                f"No gradient can reach {name!r} through {node_text(node)}, which torch {reason}. "
                f"Pass trainable=[...] with only the weights after that node."
            )
        if weight not in live:
            blocker = blockers.get(weight) if weight else None
            raise InvalidArgument(
                f"No gradient can reach {name!r}: {node_text(blocker) if blocker else 'the model'} does not pass one "
                f"on. Pass trainable=[...] with only the weights after it, or name an earlier tensor as output."
            )


def _has_slope(node: ir.Node, value: ir.Value) -> bool:
    """Whether the node's results move when this input of it does, unless it is a step function."""
    if node.op_type == "Range":
        return any(each is value for i, each in enumerate(node.inputs) if i != _RANGE_LIMIT)
    return node.op_type not in _FIRST_INPUT_ONLY or value is node.inputs[0]


def _is_float(value: ir.Value) -> bool:
    """Whether the value holds floats, or may because its type is not known."""
    return not value.dtype or value.dtype.is_floating_point()
