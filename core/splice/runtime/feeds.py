"""A model's inputs and outputs, and the checks that feeds and new shapes must pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from splice.contract import HOST, Device
from splice.errors import InvalidArgument, InvalidModel
from splice.session.values import OrtValue
from splice.system.wording import listed, shape_text, suggestion

Dims = tuple[int | str | None, ...]
_MAP_VALUES: dict[str, type] = {"float": np.float32, "double": np.float64, "int64": np.int64}


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A dimension is a size, a name, or None; `type` reads like `tensor(float)`."""

    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    version = model.model_version if model.HasField("model_version") else 2**63 - 1  # onnxruntime's "none".
    texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
    return ModelMetadata(*texts, version, {entry.key: entry.value for entry in model.metadata_props})


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    dtype: np.dtype[Any] | None
    """None unless it is a tensor."""
    shape: Dims | None
    """None if not even the rank is known."""
    element: Port | None = None
    """Of a sequence or an optional."""
    accepted: list[tuple[int, ...] | None] = field(default_factory=lambda: [None], init=False, compare=False)
    """The last shape that passed the check."""

    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, list(self.shape or ()), self.type)


def declared_port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        text = _type_text(info.type)
    except (KeyError, ValueError):
        raise InvalidModel(f"{info.name!r} has a type that the installed onnx does not know. Upgrade onnx.") from None
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    element = None
    if (kind := info.type.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = declared_port(onnx.ValueInfoProto(name=info.name, type=getattr(info.type, kind).elem_type))
        element = replace(inner, shape=None)  # A sequence's tensors often differ from the one declared shape.
    return Port(info.name, text, dtype, dims if tensor.HasField("shape") else None, element)


def inferred_port(declared: Port, value: ir.Value, resized: bool, inputs: Iterable[Port]) -> Port:
    """An output as inference found it. A dimension that stays open has the model's name for it, or an input's."""
    port = declared
    if isinstance(value.type, ir.TensorType) and value.dtype:
        port = replace(port, type=f"tensor({value.dtype.name.lower()})", dtype=value.dtype.numpy())
    names = port.shape and tuple(None if resized and isinstance(dim, int) else dim for dim in port.shape)
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return replace(port, shape=names)
    if names is None or len(names) != len(value.shape):
        names = (None,) * len(value.shape)
    known = {dim for each in inputs for dim in each.shape or ()}
    dims = (
        dim if isinstance(dim, int) else name or (dim.value if dim.value in known else None)
        for dim, name in zip(value.shape, names, strict=True)
    )
    return replace(port, shape=tuple(dims))


def _type_text(kind: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        return onnx.TensorProto.DataType.Name(number).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def check_feeds(
    feeds: Mapping[str, Any], required: Mapping[str, Port], optional: Mapping[str, Port]
) -> tuple[dict[str, Any], dict[str, Device]]:
    """The feeds as kernels take them, and the devices of those that are not on the host.

    Arrays are read-only, contiguous and aligned. Those that already are stay in place.
    """
    if type(feeds) is not dict and not isinstance(feeds, Mapping):
        raise InvalidArgument(
            f"The feeds must be a dict from input name to array, but got {type(feeds).__name__}. "
            f"The inputs are {listed(required)}."
        )
    checked, sides = dict[str, Any](), dict[str, Device]()
    for name, feed in feeds.items():
        port = required.get(name) or optional.get(name)
        if port is None:
            raise no_such_input(name, required)
        if (
            type(feed) is np.ndarray
            and feed.dtype is port.dtype
            and feed.shape == port.accepted[0]
            and feed.flags.carray
        ):
            checked[name] = view = feed.view()
            view.setflags(write=False)
        elif type(feed) is not np.ndarray and isinstance(feed := _shared(feed, port), OrtValue):
            checked[name], sides[name] = _resident(feed, port), feed._device
        else:
            checked[name] = _value(feed, port)
    if len(checked) < len(required):
        checked = {name: None for name, port in required.items() if port.type.startswith("optional")} | checked
    if not required.keys() <= checked.keys():
        missing = [name for name in required if name not in checked]
        raise InvalidArgument(f"The feeds lack {listed(missing)}. Feed every input: {listed(required)}.")
    return checked, sides


def no_such_input(name: object, inputs: Mapping[str, Port]) -> InvalidArgument:
    return InvalidArgument(
        f"The model has no input {name!r}.{suggestion(name, inputs)} Its inputs are {listed(inputs)}."
    )


def _shared(feed: Any, port: Port) -> Any:
    """Another library's tensor as an array, or as an OrtValue if it lies on a device."""
    if not isinstance(feed, OrtValue | np.ndarray) and hasattr(feed, "__dlpack__"):
        try:
            feed = OrtValue.from_dlpack(feed)
        except InvalidArgument as error:
            if not hasattr(feed, "__array__"):  # That way knows more types.
                raise InvalidArgument(f"Input {port.name!r}: {error}") from None
    return feed._tensor if isinstance(feed, OrtValue) and feed._device == HOST else feed


def _resident(feed: OrtValue, port: Port) -> Any:
    if port.dtype is None or feed._dtype() != port.dtype:
        raise InvalidArgument(f"Input {port.name!r} must be a {port.type}, but got {feed!r}. Convert it.")
    if hasattr(feed._tensor, "shape"):  # An opaque tensor would have to be downloaded to be measured.
        _check_shape(tuple(feed._tensor.shape), port)
    return feed._tensor


def _check_shape(shape: tuple[int, ...], port: Port) -> None:
    if port.shape is None or shape == port.shape:
        return
    same_rank = len(shape) == len(port.shape)
    if not same_rank or any(type(want) is int and want != got for want, got in zip(port.shape, shape, strict=True)):
        raise InvalidArgument(
            f"Input {port.name!r} must have shape {shape_text(port.shape)}, but got {shape_text(shape)}. "
            + ("Feed that shape, or change it with session.resize." if same_rank else "Reshape the array.")
        )


def _value(feed: Any, port: Port) -> Any:
    if port.dtype is not None:
        return _tensor(feed, port, port.dtype)
    if port.element and port.type.startswith("optional"):
        return None if feed is None else _value(feed, port.element)
    if port.element:
        if not isinstance(feed, list | tuple):
            raise InvalidArgument(f"Input {port.name!r} is a {port.type}. Feed a list, not {type(feed).__name__}.")
        return [_value(item, port.element) for item in feed]
    if port.type.startswith("map"):  # Its values get the declared type, which Python's numbers lack.
        kind = _MAP_VALUES.get(port.type.split("(")[-1].rstrip(")"), str)
        try:
            return {key: kind(value) for key, value in dict(feed).items()}
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"Input {port.name!r} is a {port.type}. Feed a dict of those: {error}.") from None
    return _tensor(feed, port, feed.dtype) if isinstance(feed, np.ndarray) else feed


def _tensor(feed: Any, port: Port, dtype: np.dtype[Any]) -> Any:
    array = feed if type(feed) is np.ndarray else _to_array(feed, port, dtype)
    if array.dtype != dtype:
        text = dtype.kind == "O" and array.dtype.kind in "SUT"
        if not text and array.dtype.newbyteorder("=") != dtype:
            target = f"np.{dtype.name}" if hasattr(np, dtype.name) else f"ml_dtypes.{dtype.name}"
            raise InvalidArgument(
                f"Input {port.name!r} must be {'string' if dtype.kind == 'O' else dtype.name}, but got "
                f"{array.dtype.name}. Convert it with .astype({'str' if dtype.kind == 'O' else target})."
            )
        array = (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(dtype)
    _check_shape(array.shape, port)
    port.accepted[0] = array.shape
    flags = array.flags
    array = array.view() if flags.c_contiguous and flags.aligned else array.copy()
    array.flags.writeable = False
    return array


def _to_array(feed: Any, port: Port, dtype: np.dtype[Any]) -> Any:
    """Python numbers have no width of their own, so they take the input's if they keep their value."""
    try:
        array = np.asarray(_shared(feed, port))
        if isinstance(feed, list | tuple | int | float) and not isinstance(feed, np.generic):
            if array.size == 0 or (dtype.kind == "f" and array.dtype.kind in "biuf"):
                return array.astype(dtype)
            if dtype.kind in "biu" and array.dtype.kind in "biuf":
                with np.errstate(invalid="ignore"):
                    if ((converted := array.astype(dtype)) == array).all():
                        return converted
            if dtype.kind in "iu" and array.dtype.kind in "iu":
                return np.array(array.tolist(), dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InvalidArgument(f"Input {port.name!r} cannot be read as an array of {dtype.name}: {error}") from None
    if array.dtype.kind == "O" and dtype.kind != "O":
        raise InvalidArgument(f"Input {port.name!r} must be an array of {dtype.name}, but got {type(feed).__name__}.")
    return array


def resized_port(port: Port, shape: Sequence[Any]) -> Port:
    if not isinstance(shape, list | tuple | np.ndarray) or not all(
        dim is None or isinstance(dim, str) or (isinstance(dim, Integral) and 0 <= int(dim) < 2**63) for dim in shape
    ):
        raise InvalidArgument(
            f"The new shape of {port.name!r} must be a list of sizes, with None for one left open, but is {shape!r}."
        )
    if port.dtype is None or (port.shape is not None and len(shape) != len(port.shape)):
        raise InvalidArgument(
            f"Input {port.name!r} is a {port.type} of shape {shape_text(port.shape or ())}, so it cannot take "
            f"the shape {shape_text(shape)}. Keep the number of dimensions."
        )
    return replace(port, shape=tuple(int(dim) if isinstance(dim, Integral) else dim for dim in shape))
