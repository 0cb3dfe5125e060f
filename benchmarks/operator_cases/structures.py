"""Sequences, optionals and control flow."""

import numpy as np
from onnx import TensorProto, helper
from onnx.parser import parse_graph

from benchmarks.operator_cases.case import Draw, Node, Typed, case

_FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)


def _sequence(d: Draw) -> Typed:
    return Typed(list(d.normal(4, *d.tokens)), helper.make_sequence_type_proto(_FLOATS))


case("SequenceEmpty", lambda d: Node())
case("SequenceConstruct", lambda d: Node(*d.normal(4, *d.tokens)))
case("SequenceErase SequenceLength", lambda d: Node(_sequence(d)))
case("SequenceAt", lambda d: Node(_sequence(d), 1))
case("SequenceInsert", lambda d: Node(_sequence(d), d.normal(*d.tokens)))
case("ConcatFromSequence", lambda d: Node(_sequence(d), axis=1))
case("SplitToSequence", lambda d: Node(d.normal(*d.tokens), 16, axis=2))
case("Optional OptionalGetElement OptionalHasElement", lambda d: Node(d.normal(*d.tokens)))


def _if(d: Draw) -> Node:
    """A node reads no input but the condition, so the branches spread that over a tensor."""
    shape = ", ".join(map(str, d.tokens))
    branch = parse_graph(f"""branch () => (float[{shape}] y) <int64[3] shape = {{{shape}}}> {{
        number = Cast<to = 1>(x0)
        y = Expand(number, shape)
    }}""")
    return Node(np.array(True), then_branch=branch, else_branch=branch)


def _loop(d: Draw) -> Node:
    body = parse_graph("""body (int64 i, bool going, float[256] state) => (bool still, float[256] next) {
        still = Identity(going)
        next = Tanh(state)
    }""")
    return Node(np.array(d.pick(2, 100)), np.True_, d.normal(256), body=body)


def _scan(d: Draw) -> Node:
    body = parse_graph("""body (float[256] state, float[256] x) => (float[256] next, float[256] y) {
        next = Add(state, x)
        y = Tanh(next)
    }""")
    return Node(d.normal(256), d.normal(d.pick(2, 100), 256), body=body, num_scan_inputs=1, outputs=2)


case("If", _if)
case("Loop", _loop)
case("Scan", _scan)
