"""LoRA adapters: weights in a file of their own, which a run takes in place of a model's overridable initializers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral

from splice.ort.adapter_file import FORMAT_VERSION, Contents, read, write
from splice.ort.terms.adapters import Adapter
from splice.ort.terms.errors import Misuse
from splice.session.values import OrtValue


class LoraAdapter(Adapter):
    """The parameters of an `.onnx_adapter` file, for `RunOptions.add_active_adapter`."""

    def Load(self, file_path: str | os.PathLike[str]) -> None:
        """Read the file, which is not needed afterwards."""
        self._parameters, self._path = read(file_path).parameters, os.fsdecode(file_path)


class AdapterFormat:
    """The contents of an `.onnx_adapter` file, to read or to write."""

    def __init__(self) -> None:
        self._versions = Contents()
        self._values: dict[str, OrtValue] = {}

    @staticmethod
    def read_adapter(file_path: str | os.PathLike[str]) -> AdapterFormat:
        """Read a file."""
        adapter, contents = AdapterFormat(), read(file_path)
        adapter._versions = replace(contents, parameters={})
        adapter._values = {name: OrtValue(array) for name, array in contents.parameters.items()}
        return adapter

    def export_adapter(self, file_path: str | os.PathLike[str]) -> None:
        """Write a file, whole or not at all."""
        arrays = {name: value.numpy() for name, value in self._values.items()}
        write(file_path, replace(self._versions, parameters=arrays))

    def get_format_version(self) -> int:
        """The version of the file format."""
        return FORMAT_VERSION

    def get_adapter_version(self) -> int:
        """The number that its author gave the adapter."""
        return self._versions.adapter_version

    def set_adapter_version(self, adapter_version: int) -> None:
        """Number the adapter."""
        self._versions = replace(self._versions, adapter_version=_version(adapter_version))

    def get_model_version(self) -> int:
        """The version of the model that it was made for. No run checks it."""
        return self._versions.model_version

    def set_model_version(self, model_version: int) -> None:
        """Note the version of the model that it is made for."""
        self._versions = replace(self._versions, model_version=_version(model_version))

    def get_parameters(self) -> dict[str, OrtValue]:
        """The tensors, by the name of the model's input."""
        return dict(self._values)

    def set_parameters(self, params: Mapping[str, OrtValue]) -> None:
        """Replace all the tensors. They are read when the file is written."""
        if not isinstance(params, Mapping):
            raise Misuse(f"set_parameters takes a dict from name to OrtValue, but got {type(params).__name__}.")
        for name, value in params.items():
            if not (isinstance(name, str) and isinstance(value, OrtValue) and value.is_tensor()):
                raise Misuse(f"The parameter {name!r} must be a named tensor. Use OrtValue.ortvalue_from_numpy.")
        self._values = dict(params)


def _version(number: int) -> int:
    if not isinstance(number, Integral) or not -(2**31) <= number < 2**31:
        raise Misuse(f"A version must be a whole number of 32 bits, but got {number!r}.")
    return int(number)
