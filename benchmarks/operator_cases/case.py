"""What a case is, and what its inputs are drawn with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Choice = TypeVar("Choice")

PREFIXES = {"": "", "ai.onnx.ml": "ml.", "com.microsoft": "ms."}


class Draw:
    """Seeded inputs at one of the two sizes."""

    def __init__(self, realistic: bool) -> None:
        self._realistic = realistic
        self.rng = np.random.default_rng(0)
        self.image = self.pick((1, 8, 8, 8), (1, 64, 56, 56))  # ResNet's first stage.
        self.tokens = self.pick((1, 4, 64), (1, 128, 768))  # BERT's hidden state.
        self.scores = self.pick((1, 2, 4, 4), (1, 12, 128, 128))  # BERT's attention scores.
        self.table = self.pick((1, 8), (1000, 32))  # A batch of rows for a classical model.

    def pick(self, small: Choice, realistic: Choice) -> Choice:
        return realistic if self._realistic else small

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, np.float32)

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, high: int, *shape: int, dtype: DTypeLike = np.int64) -> Array:
        return self.rng.integers(0, high, shape).astype(dtype)

    def mask(self, *shape: int) -> Array:
        return self.rng.random(shape) < 0.5

    def bytes(self, *shape: int) -> Array:
        return self.rng.integers(0, 256, shape, np.uint8)

    def words(self, *shape: int) -> Array:
        return np.array(VOCABULARY, object)[self.integers(len(VOCABULARY), *shape)]

    def weights(self, *shape: int) -> "Constant":
        return Constant(self.normal(*shape) * np.float32(0.05))

    def byte_weights(self, *shape: int) -> "Constant":
        """Weights of 7 bits. With 8, onnxruntime's sums saturate on a CPU without VNNI."""
        return Constant(self.rng.integers(-64, 64, shape, np.int8))


VOCABULARY = [f"word{i}" for i in range(100)]


@dataclass(frozen=True)
class Constant:
    array: Array


@dataclass(frozen=True)
class Typed:
    """A feed that is not a tensor."""

    feed: Any
    type: onnx.TypeProto


class Node:
    """A node's inputs and attributes.

    An array or a `Typed` is fed, and None is an absent input. All else is a constant: a `Constant`, a numpy scalar, a
    float as float32, and an int or a list as int64.
    """

    def __init__(self, *inputs: Any, outputs: int = 1, **attributes: Any) -> None:
        self.inputs, self.outputs, self.attributes = inputs, outputs, attributes


@dataclass(frozen=True)
class Case:
    name: str
    """The operator, and after a space what sets this case apart from its others."""
    make: Callable[[Draw], Node]
    opset: int
    slack: float
    """How far a right answer may be from onnxruntime's: 1 where bytes are rounded, infinite for random numbers."""

    @property
    def operator(self) -> str:
        return self.name.split()[0]

    def build(self, draw: Draw) -> tuple[bytes, dict[str, Any]]:
        """A model of the one node, and its feeds."""
        node, graph, feeds = self.make(draw), onnx.GraphProto(name=self.operator), {}
        names = ["" if value is None else f"x{i}" for i, value in enumerate(node.inputs)]
        for name, value in zip(names, node.inputs, strict=True):
            if isinstance(value, np.ndarray):
                value = Typed(value, helper.make_tensor_type_proto(_element_type(value), value.shape))
            if isinstance(value, Typed):
                graph.input.append(helper.make_value_info(name, value.type))
                feeds[name] = value.feed
            elif value is not None:
                graph.initializer.append(numpy_helper.from_array(_constant(value), name))
        outputs = [f"y{i}" for i in range(node.outputs)]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        op_type = self.operator.rpartition(".")[2]
        domain = next(domain for domain, prefix in PREFIXES.items() if prefix + op_type == self.operator)
        graph.node.append(helper.make_node(op_type, names, outputs, domain=domain, **node.attributes))
        versions = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1} | ({domain: self.opset} if self.opset else {})
        imports = [helper.make_opsetid(*each) for each in versions.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString(), feeds


def _element_type(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _constant(value: Any) -> Array:
    if isinstance(value, Constant):
        return value.array
    return np.array(value, np.float32 if type(value) is float else None)


CASES: list[Case] = []


def case(names: str, make: Callable[[Draw], Node], *, variant: str = "", opset: int = 0, slack: float = 0) -> None:
    """Add a case for each of the operators. `opset` is the version of their domain, where the usual one will not do."""
    CASES.extend(Case(f"{name} {variant}".strip(), make, opset, slack) for name in names.split())
