"""The checks that feeds must pass, and their conversion to what kernels take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.ort.terms.sparse import SparseTensor
from splice.runtime.ports import Port, no_such_input
from splice.runtime.values import DeviceValue, FindDevice, share_dlpack
from splice.system.wording import listed, shape_text

_MAP_VALUES: dict[str, type] = {
    "float": np.float32,
    "double": np.float64,
    "int64": np.int64,
    "int32": np.int32,
    "bool": np.bool_,
}


TEXT = np.dtype(object)
_TEXT_TYPES = frozenset((str, bytes))


@dataclass(frozen=True)
class FeedChecker:
    """Holds feeds to the inputs that a run must have and those that it may have."""

    required: Mapping[str, Port]
    optional: Mapping[str, Port]
    find_device: FindDevice

    def check(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Device]]:
        """The feeds as kernels take them, and the devices of those that are not on the host.

        Arrays are read-only, contiguous and aligned. Those that already are stay in place.
        """
        required = self.required
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InvalidArgument(
                f"The feeds must be a dict from input name to array, but got {type(feeds).__name__}. "
                f"The inputs are {listed(required)}."
            )
        checked: dict[str, Any] = {}
        devices: dict[str, Device] = {}
        for name, feed in feeds.items():
            port = required.get(name) or self.optional.get(name)
            if port is None:
                raise no_such_input(name, required)
            if type(feed) is not np.ndarray:
                feed = self._shared(feed, port)
            elif feed.dtype is port.dtype and feed.shape == port.accepted[0] and feed.flags.carray:
                checked[name] = view = (as_strings(feed) if feed.dtype is TEXT else feed).view()
                view.setflags(write=False)
                continue
            if isinstance(feed, DeviceValue):
                checked[name] = _resident(feed, port)
                devices[name] = feed._device
            else:
                checked[name] = self._value(feed, port)
        if not required.keys() <= checked.keys():
            checked = {name: None for name, port in required.items() if port.type.startswith("optional")} | checked
            if missing := [name for name in required if name not in checked]:
                raise InvalidArgument(f"The feeds lack {listed(missing)}. Feed every input: {listed(required)}.")
        return checked, devices

    def check_one(self, name: str, feed: Any) -> None:
        """Raise if a run would refuse this feed."""
        port = self.required.get(name) or self.optional.get(name)
        if port is None:
            raise no_such_input(name, self.required)
        if type(feed) is not np.ndarray:
            feed = self._shared(feed, port)
        elif feed.dtype is port.dtype and feed.shape == port.accepted[0]:
            return
        if isinstance(feed, DeviceValue):
            _resident(feed, port)
        else:
            self._value(feed, port)

    def _shared(self, feed: Any, port: Port) -> Any:
        """Another library's tensor as an array, or as a DeviceValue if it lies on a device."""
        if not isinstance(feed, (DeviceValue, np.ndarray)) and hasattr(feed, "__dlpack__"):
            try:
                feed = DeviceValue(*share_dlpack(feed, self.find_device))
            except InvalidArgument as error:
                if not hasattr(feed, "__array__"):  # That way knows more types.
                    raise InvalidArgument(f"Input {port.name!r}: {error}") from None
        return feed._tensor if isinstance(feed, DeviceValue) and feed._device.name == HOST.name else feed

    def _value(self, feed: Any, port: Port) -> Any:
        """A feed of any kind on the host: a tensor, a sparse one, an optional, a sequence or a map."""
        if port.dtype is not None:
            array = feed if type(feed) is np.ndarray else self._array(feed, port, port.dtype)
            return as_tensor(array, port, port.dtype)
        if port.type.startswith("sparse"):
            return _sparse(feed, port)
        if port.element and port.type.startswith("optional"):
            return None if feed is None else self._value(feed, port.element)
        if port.element:
            if not isinstance(feed, list | tuple):
                raise InvalidArgument(f"Input {port.name!r} is a {port.type}. Feed a list, not {type(feed).__name__}.")
            return [self._value(item, port.element) for item in feed]
        if port.type.startswith("map"):
            return _map(feed, port)
        return as_tensor(np.asarray(feed), port, feed.dtype) if isinstance(feed, np.ndarray) else feed

    def _array(self, feed: Any, port: Port, dtype: np.dtype[Any]) -> Any:
        try:
            shared = self._shared(feed, port)
            array = shared._array() if isinstance(shared, DeviceValue) else np.asarray(shared)
            if isinstance(feed, list | tuple | int | float) and not isinstance(feed, np.generic):
                array = _python_numbers(array, dtype)
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:
            raise InvalidArgument(f"Input {port.name!r} cannot be read as an array of {dtype.name}: {error}") from None
        if array.dtype.kind == "O" and dtype.kind != "O":
            raise InvalidArgument(
                f"Input {port.name!r} must be an array of {dtype.name}, but got {type(feed).__name__}."
            )
        return array


def _python_numbers(array: Any, dtype: np.dtype[Any]) -> Any:
    """Python's numbers in the input's type, if they keep their values there. They have no width of their own."""
    if array.size == 0 or (dtype.kind == "f" and array.dtype.kind in "biuf"):
        return array.astype(dtype)
    if dtype.kind in "biu" and array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype)
            if (converted == array).all():
                return converted
    if dtype.kind in "iu" and array.dtype.kind in "iu":
        return np.array(array.tolist(), dtype)  # It raises, and names the number that does not fit.
    return array


def _map(feed: Any, port: Port) -> dict[Any, Any]:
    """A dict whose values have the declared type, which Python's numbers lack."""
    kind = _MAP_VALUES.get(port.type.split("(")[-1].rstrip(")"), str)
    what = f"Input {port.name!r} is a {port.type}"
    if isinstance(feed, list | tuple) and any(isinstance(item, Mapping) for item in feed):
        raise InvalidArgument(f"{what}, which holds one row, and got a list of dicts. Feed each in a run of its own.")
    try:
        given = dict(feed)
        if issubclass(kind, np.floating) and {float}.issuperset(map(type, given.values())):
            return dict(zip(given, np.fromiter(given.values(), kind, len(given)).flat, strict=True))
        return {key: _map_value(value, kind) for key, value in given.items()}
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"{what}. Feed a dict of those: {error}.") from None


def _map_value(value: Any, kind: type) -> Any:
    converted = kind(value)
    spells_an_integer = isinstance(value, str) and issubclass(kind, np.integer)
    if issubclass(kind, np.integer | np.bool_) and not spells_an_integer and converted != value:
        raise ValueError(f"{value!r} does not fit that type")
    return converted


def _sparse(feed: Any, port: Port) -> SparseTensor:
    if not isinstance(feed, SparseTensor):
        raise InvalidArgument(
            f"Input {port.name!r} is a {port.type}, but got {type(feed).__name__}. "
            f"Make one with SparseTensor.sparse_coo_from_numpy or sparse_csr_from_numpy."
        )
    if feed.data_type() != port.type:
        raise InvalidArgument(f"Input {port.name!r} must be a {port.type}, but got {feed!r}. Convert its values.")
    _check_shape(tuple(feed.dense_shape()), port)
    return feed


def as_tensor(array: Any, port: Port, dtype: np.dtype[Any]) -> Any:
    """The array as kernels take it, if it suits the port."""
    if dtype.kind == "O" and array.dtype.type is np.void and not array.dtype.names:
        array = _raw_strings(array, port)
    if array.dtype != dtype:
        is_text = dtype.kind == "O" and array.dtype.kind in "SUT"
        if not is_text and array.dtype.newbyteorder("=") != dtype:
            raise _wrong_type(array, port, dtype)
        array = (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(dtype)
    if port.shape == () and array.shape == (1,):  # As onnxruntime allows.
        array = array.reshape(())
    _check_shape(array.shape, port)
    port.accepted[0] = array.shape
    if dtype.kind == "O":
        array = as_strings(array)
    flags = array.flags
    array = array.view() if flags.c_contiguous and flags.aligned else array.copy()
    array.flags.writeable = False
    return array


def as_strings(array: Any) -> Any:
    """The objects as strings. A gap in a pandas column, NaN or None, is spelled out as on onnxruntime."""
    if _TEXT_TYPES.issuperset(map(type, array.flat)):
        return array
    texts = [each if isinstance(each, bytes) else str(each) for each in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _raw_strings(array: Any, port: Port) -> Any:
    """numpy's raw bytes as strings. Unlike its other strings, they keep the zeros at their end."""
    try:
        return np.array([each.tobytes().decode() for each in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"Input {port.name!r} must be text in UTF-8, but is not: {error}.") from None


def _wrong_type(array: Any, port: Port, dtype: np.dtype[Any]) -> InvalidArgument:
    if dtype.kind == "O":
        wanted, spelling = "string", "str"
    else:
        wanted, spelling = dtype.name, f"{'np' if hasattr(np, dtype.name) else 'ml_dtypes'}.{dtype.name}"
    return InvalidArgument(
        f"Input {port.name!r} must be {wanted}, but got {array.dtype.name}. Convert it with .astype({spelling})."
    )


def _resident(feed: DeviceValue, port: Port) -> Any:
    """The tensor of a feed that lies on a device."""
    if port.dtype is None or feed._dtype() != port.dtype:
        raise InvalidArgument(f"Input {port.name!r} must be a {port.type}, but got {feed!r}. Convert it.")
    stated = getattr(feed._tensor, "shape", feed._known_shape)  # Without one, it would have to be downloaded.
    if stated is not None and (shape := tuple(stated)) != port.accepted[0]:
        _check_shape(shape, port)
        port.accepted[0] = shape
    return feed._tensor


def _check_shape(shape: tuple[int, ...], port: Port) -> None:
    if port.shape is None or shape == port.shape:
        return
    same_rank = len(shape) == len(port.shape)
    if not same_rank or any(type(want) is int and want != got for want, got in zip(port.shape, shape, strict=True)):
        resizing = "" if port.dtype is None else ", or change it with session.resize"
        raise InvalidArgument(
            f"Input {port.name!r} must have shape {shape_text(port.shape)}, but got {shape_text(shape)}. "
            + (f"Feed that shape{resizing}." if same_rank else "Reshape the array.")
        )
