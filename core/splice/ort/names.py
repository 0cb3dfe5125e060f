"""What onnxruntime's modules hold, as Splice answers it."""

from __future__ import annotations

from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from splice import errors
from splice.ort import adapters, hints
from splice.ort.arguments import check_and_normalize_provider_args
from splice.ort.logger import set_default_logger_callback
from splice.ort.terms import assignment, devices, sparse
from splice.ort.terms.missing import MISSING, absent
from splice.session.vector import OrtValueVector
from splice.version import VERSION

STANDS_FOR = "1.23.0"  # The version in `site` too.

_OWN = {
    **{name: value for name, value in vars(hints).items() if name.startswith("Ort") or value is hints._ignore},
    **{
        each.__name__: each
        for each in (
            adapters.AdapterFormat,
            adapters.LoraAdapter,
            assignment.OrtEpAssignedNode,
            assignment.OrtEpAssignedSubgraph,
            devices.OrtDevice,
            devices.OrtDeviceMemoryType,
            devices.OrtDeviceVendorId,
            devices.OrtMemoryInfoDeviceType,
            devices.get_ort_device_type,
            sparse.SparseBlockSparseView,
            sparse.SparseCooView,
            sparse.SparseCsrView,
            OrtValueVector,
            check_and_normalize_provider_args,
            set_default_logger_callback,
        )
    },
    "get_version_string": lambda: STANDS_FOR,
    "get_build_info": lambda: f"Splice {VERSION} Build Info: onnxruntime-interface={STANDS_FOR}",
    "has_collective_ops": lambda: False,
}
ERRORS: dict[str, type[Exception]] = {
    "Fail": errors.Fail,
    "InvalidArgument": errors.InvalidArgument,
    "NoSuchFile": errors.NoSuchFile,
    "NoModel": errors.NoSuchFile,
    "InvalidProtobuf": errors.InvalidProtobuf,
    "InvalidGraph": errors.InvalidModel,
    "NotImplemented": errors.UnsupportedOperator,
    "RuntimeException": errors.NodeFailure,
    "EPFail": errors.ProviderError,
    **{  # Nothing in Splice matches these.
        name: type(name, (errors.Fail,), {})
        for name in "DeviceReset EngineError ModelLoadCanceled ModelLoaded ModelRequiresCompilation NotFound".split()  # noqa: SIM905
    },
}


def rare_name(name: str, splice: ModuleType) -> Any:
    """One of the names that `import splice as ort` has beside those that it lists. That module passes itself."""
    if name in _OWN and name[0] != "_":
        return _OWN[name]
    if name == "SessionIOBinding":
        return splice.IOBinding
    if name == "capi":
        return SimpleNamespace(**dict.fromkeys(["onnxruntime_pybind11_state", "_pybind_state"], _State(splice)))
    if name not in MISSING["splice"]:
        raise AttributeError(f"module 'splice' has no attribute {name!r}")
    if name[0].islower():
        raise absent("splice", name)
    return _placeholder(name)


class _State:
    """Stands for onnxruntime's native module."""

    def __init__(self, splice: ModuleType) -> None:
        self._splice = splice

    def __getattr__(self, name: str) -> Any:
        return ERRORS[name] if name in ERRORS else getattr(self._splice, name)


@cache
def _placeholder(name: str) -> type:
    """A class that cannot be used, but can be imported and named in annotations and in `isinstance`."""

    def refuse(cls: type, *arguments: Any, **keywords: Any) -> NoReturn:
        raise absent("splice", name)

    return type("Missing", (type,), {"__call__": refuse, "__getattr__": refuse})(name, (), {})
