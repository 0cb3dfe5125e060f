"""Sparse tensors, in onnxruntime's three formats. They stay in the host's memory."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from splice.contract import HOST
from splice.ort.terms.devices import OrtDevice
from splice.ort.terms.errors import HostOnly, Misuse

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}  # Where ONNX's name is not numpy's.
_HOST_ONLY = "Splice keeps sparse tensors in the host's memory, and computes with them there."


class OrtSparseFormat(enum.IntEnum):
    """How a sparse tensor says where its values lie."""

    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4

    def __call__(self) -> Self:
        """The member itself. `format` is a method of onnxruntime's `SparseTensor`, and a property of its results."""
        return self


@dataclass(frozen=True)
class _Indexed:
    _indices: NDArray[Any]

    def indices(self) -> NDArray[Any]:
        return _read_only(self._indices)


class SparseCooView(_Indexed):
    """For each value a row and a column, or its position in the flattened tensor."""


class SparseBlockSparseView(_Indexed):
    """The blocks' rows, and their columns."""


@dataclass(frozen=True)
class SparseCsrView:
    """The column of each value, and the value at which each row starts."""

    _inner: NDArray[Any]
    _outer: NDArray[Any]

    def inner(self) -> NDArray[Any]:
        return _read_only(self._inner)

    def outer(self) -> NDArray[Any]:
        return _read_only(self._outer)


_Layout = SparseCooView | SparseCsrView | SparseBlockSparseView
_View = TypeVar("_View", bound=_Layout)
_FORMATS = {
    SparseCooView: OrtSparseFormat.ORT_SPARSE_COO,
    SparseCsrView: OrtSparseFormat.ORT_SPARSE_CSRC,
    SparseBlockSparseView: OrtSparseFormat.ORT_SPARSE_BLOCK_SPARSE,
}


class SparseTensor:
    """The feed or the result for a `sparse_tensor` of a model. Make one with a static method.

    It shares the memory of contiguous arrays of numbers, and hands them out read-only.
    """

    _shape: tuple[int, ...]
    _values: NDArray[Any]
    _layout: _Layout

    def __init__(self, sparse_tensor: SparseTensor) -> None:
        if not isinstance(sparse_tensor, SparseTensor):
            raise Misuse("A SparseTensor is made by sparse_coo_from_numpy or sparse_csr_from_numpy.")
        vars(self).update(vars(sparse_tensor))

    @staticmethod
    def sparse_coo_from_numpy(
        dense_shape: Sequence[int], values: NDArray[Any], coo_indices: ArrayLike, ort_device: OrtDevice
    ) -> SparseTensor:
        """`coo_indices` has a row and a column for each value, or its position in the flattened tensor."""
        values, indices = _checked_values(values, 1), _integers(coo_indices, "coo_indices")
        if indices.size not in (values.size, 2 * values.size):
            raise Misuse(f"There are {indices.size} coo_indices for {values.size} values. Give one or two for each.")
        layout = SparseCooView(indices.reshape((-1, 2) if indices.size == 2 * values.size else -1))
        return _made(dense_shape, values, layout, ort_device)

    @staticmethod
    def sparse_csr_from_numpy(
        dense_shape: Sequence[int],
        values: NDArray[Any],
        inner_indices: ArrayLike,
        outer_indices: ArrayLike,
        ort_device: OrtDevice,
    ) -> SparseTensor:
        """A matrix by rows. The indices are what scipy calls `indices` and `indptr`."""
        values = _checked_values(values, 1)
        inner, outer = _integers(inner_indices, "inner_indices"), _integers(outer_indices, "outer_indices")
        made = _made(dense_shape, values, SparseCsrView(inner.reshape(-1), outer.reshape(-1)), ort_device)
        if len(made._shape) != 2:
            raise Misuse(f"The CSR format holds a matrix, but dense_shape is {made.dense_shape()}. Use COO.")
        if inner.size != values.size:
            raise Misuse(f"There are {inner.size} inner_indices for {values.size} values. Give one for each.")
        rows = made._shape[0]
        if outer.size != rows + 1 and (outer.size or values.size):
            raise Misuse(f"There are {outer.size} outer_indices for {rows} rows. Give one for each, and the end.")
        return made

    @staticmethod
    def blocksparse_from_numpy(
        dense_shape: Sequence[int], values: NDArray[Any], indices: ArrayLike, ort_device: OrtDevice
    ) -> SparseTensor:
        """Blocks of values. The axes of `values` after the first two count the blocks; `indices` is [2, blocks]."""
        values, indices = _checked_values(values), _integers(indices, "indices", np.int32)
        if values.size and (values.ndim < 3 or indices.shape != (2, math.prod(values.shape[2:]))):
            raise Misuse(
                f"The values have shape {list(values.shape)} and the indices {list(indices.shape)}. "
                f"They must be [height, width, blocks] and [2, blocks]."
            )
        return _made(dense_shape, values, SparseBlockSparseView(indices), ort_device)

    def values(self) -> NDArray[Any]:
        """The elements that are stored."""
        return _read_only(self._values)

    def as_coo_view(self) -> SparseCooView:
        """An object with the method `indices()`, if the format is COO."""
        return self._view(SparseCooView)

    def as_csrc_view(self) -> SparseCsrView:
        """An object with the methods `inner()` and `outer()`, if the format is CSR."""
        return self._view(SparseCsrView)

    def as_blocksparse_view(self) -> SparseBlockSparseView:
        """An object with the method `indices()`, if the format is that of blocks."""
        return self._view(SparseBlockSparseView)

    get_coo_data, get_csrc_data, get_blocksparse_data = as_coo_view, as_csrc_view, as_blocksparse_view

    @property
    def format(self) -> OrtSparseFormat:
        """Its format. `format()` gives the same."""
        return _FORMATS[type(self._layout)]

    def dense_shape(self) -> list[int]:
        """The dimensions of the tensor that it stands for."""
        return list(self._shape)

    def data_type(self) -> str:
        """The type in words, such as `sparse_tensor(float)`."""
        name = self._values.dtype.name
        return f"sparse_tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"

    def device_name(self) -> str:
        """Where it lies, which is "cpu"."""
        return HOST.name

    def to_cuda(self, ort_device: OrtDevice) -> NoReturn:
        """Raises NotOffered: sparse tensors stay on the host."""
        raise HostOnly(f"{_HOST_ONLY} Feed it as it is.")

    def __repr__(self) -> str:
        return f"SparseTensor({self._values.dtype.name}{self.dense_shape()}, {self._values.size} values)"

    def _get_c_tensor(self) -> Self:
        """The tensor itself. Programs reach through onnxruntime's wrapper by this name."""
        return self

    def _view(self, kind: type[_View]) -> _View:
        if not isinstance(self._layout, kind):
            raise Misuse(f"The tensor's format is {self.format.name}, not {_FORMATS[kind].name}. Ask format() first.")
        return self._layout


def sparse_of(dense: NDArray[Any]) -> SparseTensor:
    """The elements that are neither zero nor empty strings, with their positions in the flattened array."""
    positions = np.flatnonzero(dense)
    return _made(dense.shape, dense.reshape(-1)[positions], SparseCooView(positions), OrtDevice.make(HOST.name, 0))


def _made(dense_shape: Sequence[int], values: NDArray[Any], layout: _Layout, device: OrtDevice) -> SparseTensor:
    if not isinstance(device, OrtDevice):
        raise Misuse(f"ort_device must be an OrtDevice, but is {device!r}. Pass OrtDevice.make('cpu', 0).")
    if device.device_type() != OrtDevice.cpu():
        raise HostOnly(f"{_HOST_ONLY} Pass OrtDevice.make('cpu', 0).")
    shape = _integers(dense_shape, "dense_shape")
    if shape.ndim != 1 or (shape < 0).any():
        raise Misuse(f"dense_shape must be a list of sizes, but is {dense_shape!r}.")
    made = SparseTensor.__new__(SparseTensor)
    made._shape, made._values, made._layout = tuple(shape.tolist()), values, layout
    return made


def _checked_values(values: NDArray[Any], rank: int | None = None) -> NDArray[Any]:
    if not isinstance(values, np.ndarray):
        raise Misuse(f"values must be a numpy array, but got {type(values).__name__}.")
    if rank is not None and values.ndim != rank:
        raise Misuse(f"values must have one axis, but has shape {list(values.shape)}. Flatten it.")
    if values.dtype.kind in "SUT":
        return (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).astype(object)
    return np.asarray(values, values.dtype.newbyteorder("="), order="C")


def _integers(given: ArrayLike, name: str, dtype: type = np.int64) -> NDArray[Any]:
    try:
        array = np.asarray(given)
        with np.errstate(invalid="ignore"):
            converted: NDArray[Any] = np.asarray(array, dtype, order="C")
        if array.dtype == dtype or (converted == array).all():
            return converted
    except (TypeError, ValueError, OverflowError):
        pass
    raise Misuse(f"{name} must be whole numbers that fit {np.dtype(dtype).name}, but is {given!r:.80}.")


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
