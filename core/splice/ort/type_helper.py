"""onnxruntime's `TypeHelper`: from type strings such as `tensor(float)` to numpy's, torch's and ONNX's types."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import onnx

from splice.errors import InvalidArgument
from splice.runtime.ports import NodeArg
from splice.session import InferenceSession

_NUMBERS = {f"tensor({name.lower()})": number for name, number in onnx.TensorProto.DataType.items() if number}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _NUMBERS:
            raise InvalidArgument(f"{ort_type!r} is not the type of a tensor, such as 'tensor(float)'.")
        return _NUMBERS[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _scalar_type(onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise InvalidArgument(f"torch has no type {name}.")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        try:
            return _scalar_type(np.dtype(str(torch_type).removeprefix("torch.")))
        except TypeError:
            raise InvalidArgument(f"numpy has no type {torch_type}.") from None

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {each.name: TypeHelper.ort_type_to_onnx_type(each.type) for each in _ports(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {each.name: TypeHelper.ort_type_to_numpy_type(each.type) for each in _ports(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {each.name: TypeHelper.ort_type_to_torch_type(each.type) for each in _ports(ort_session)}


def _ports(session: InferenceSession) -> list[NodeArg]:
    return session.get_inputs() + session.get_outputs()


def _scalar_type(dtype: np.dtype[Any]) -> type:
    return bool if dtype.kind == "b" else dtype.type


def _type_among(ports: list[NodeArg], name: str) -> str:
    types = {port.name: port.type for port in ports}
    if name not in types:
        raise InvalidArgument(f"{name!r} is not among {list(types)}.")
    return types[name]
