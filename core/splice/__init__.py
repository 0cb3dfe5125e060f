"""Splice: an ONNX runtime with pluggable execution providers.

The names listed here and those in `splice.errors` are the public interface. Other modules are internal.
A name's module is imported when the name is first used, so that `import splice` itself costs next to nothing.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from splice import errors as errors
from splice.system.imports import imported as _imported
from splice.system.locks import ForkSafeLock as ForkSafeLock
from splice.version import VERSION

if TYPE_CHECKING:
    from splice.contract import API_VERSION as API_VERSION
    from splice.contract import HOST as HOST
    from splice.contract import Body as Body
    from splice.contract import Branch as Branch
    from splice.contract import Claim as Claim
    from splice.contract import Claimant as Claimant
    from splice.contract import Context as Context
    from splice.contract import Decline as Decline
    from splice.contract import Device as Device
    from splice.contract import Kernel as Kernel
    from splice.contract import LoadContext as LoadContext
    from splice.contract import Partition as Partition
    from splice.contract import Provider as Provider
    from splice.contract import ProviderSpec as ProviderSpec
    from splice.contract import Quantized as Quantized
    from splice.contract import Repetition as Repetition
    from splice.contract import Subgraph as Subgraph
    from splice.contract import Timing as Timing
    from splice.contract.hooks import hookimpl as hookimpl
    from splice.errors import Unsupported as Unsupported
    from splice.operators.arguments import axis_of as axis_of
    from splice.operators.arguments import option_of as option_of
    from splice.operators.attention import AttentionForm as AttentionForm
    from splice.operators.attention import Rotation as Rotation
    from splice.operators.attention import check_attention as check_attention
    from splice.operators.attention import read_attention as read_attention
    from splice.operators.entry import OpEntry as OpEntry
    from splice.operators.forests import Forest as Forest
    from splice.operators.forests import read_forest as read_forest
    from splice.operators.halves import widened_nodes as widened_nodes
    from splice.operators.match import NodeMatch as NodeMatch
    from splice.operators.match import NodePattern as NodePattern
    from splice.operators.match import find_matches as find_matches
    from splice.operators.quantized_groups import QuantizedGroup as QuantizedGroup
    from splice.operators.quantized_groups import QuantizedValue as QuantizedValue
    from splice.operators.quantized_groups import find_quantized_groups as find_quantized_groups
    from splice.operators.sampling import ResizeAxis as ResizeAxis
    from splice.operators.sampling import resize_axes as resize_axes
    from splice.operators.table import OpTable as OpTable
    from splice.operators.windows import WindowAxis as WindowAxis
    from splice.operators.windows import transposed_window_axes as transposed_window_axes
    from splice.operators.windows import window_axes as window_axes
    from splice.options import ExecutionMode as ExecutionMode
    from splice.options import ExecutionOrder as ExecutionOrder
    from splice.options import GraphOptimizationLevel as GraphOptimizationLevel
    from splice.options import RunOptions as RunOptions
    from splice.options import SessionOptions as SessionOptions
    from splice.ort.hints import disable_telemetry_events as disable_telemetry_events
    from splice.ort.hints import enable_telemetry_events as enable_telemetry_events
    from splice.ort.install import install_as_onnxruntime as install_as_onnxruntime
    from splice.ort.providers import get_all_providers as get_all_providers
    from splice.ort.providers import get_available_providers as get_available_providers
    from splice.ort.providers import get_device as get_device
    from splice.ort.terms.sparse import OrtSparseFormat as OrtSparseFormat
    from splice.ort.terms.sparse import SparseTensor as SparseTensor
    from splice.report.explanation import Explanation as Explanation
    from splice.runtime.budget import reserve as reserve
    from splice.runtime.mapped import reading as reading
    from splice.runtime.ports import ModelMetadata as ModelMetadata
    from splice.runtime.ports import NodeArg as NodeArg
    from splice.runtime.reuse import ResultPool as ResultPool
    from splice.session import InferenceSession as InferenceSession
    from splice.session.binding import IOBinding as IOBinding
    from splice.session.values import OrtValue as OrtValue
    from splice.system.defaults import set_default_logger_severity as set_default_logger_severity
    from splice.system.defaults import set_seed as set_seed
    from splice.system.files import atomic_write as atomic_write

__version__ = VERSION

_HOMES = {
    "API_VERSION": "contract",
    "Body": "contract",
    "Branch": "contract",
    "Claim": "contract",
    "Claimant": "contract",
    "Context": "contract",
    "Decline": "contract",
    "Device": "contract",
    "HOST": "contract",
    "Kernel": "contract",
    "LoadContext": "contract",
    "Partition": "contract",
    "Provider": "contract",
    "ProviderSpec": "contract",
    "Quantized": "contract",
    "Repetition": "contract",
    "Subgraph": "contract",
    "Timing": "contract",
    "hookimpl": "contract.hooks",
    "Unsupported": "errors",
    "axis_of": "operators.arguments",
    "option_of": "operators.arguments",
    "AttentionForm": "operators.attention",
    "Rotation": "operators.attention",
    "check_attention": "operators.attention",
    "read_attention": "operators.attention",
    "OpEntry": "operators.entry",
    "Forest": "operators.forests",
    "read_forest": "operators.forests",
    "widened_nodes": "operators.halves",
    "NodeMatch": "operators.match",
    "NodePattern": "operators.match",
    "find_matches": "operators.match",
    "QuantizedGroup": "operators.quantized_groups",
    "QuantizedValue": "operators.quantized_groups",
    "find_quantized_groups": "operators.quantized_groups",
    "ResizeAxis": "operators.sampling",
    "resize_axes": "operators.sampling",
    "OpTable": "operators.table",
    "WindowAxis": "operators.windows",
    "transposed_window_axes": "operators.windows",
    "window_axes": "operators.windows",
    "ExecutionMode": "options",
    "ExecutionOrder": "options",
    "GraphOptimizationLevel": "options",
    "RunOptions": "options",
    "SessionOptions": "options",
    "disable_telemetry_events": "ort.hints",
    "enable_telemetry_events": "ort.hints",
    "install_as_onnxruntime": "ort.install",
    "get_all_providers": "ort.providers",
    "get_available_providers": "ort.providers",
    "get_device": "ort.providers",
    "OrtSparseFormat": "ort.terms.sparse",
    "SparseTensor": "ort.terms.sparse",
    "Explanation": "report.explanation",
    "ResultPool": "runtime.reuse",
    "reserve": "runtime.budget",
    "reading": "runtime.mapped",
    "ModelMetadata": "runtime.ports",
    "NodeArg": "runtime.ports",
    "InferenceSession": "session",
    "IOBinding": "session.binding",
    "OrtValue": "session.values",
    "set_default_logger_severity": "system.defaults",
    "set_seed": "system.defaults",
    "atomic_write": "system.files",
}

_RELEASED_MODULES = {"compat", "contract", "explanation", "optable", "options", "session", "signature", "values"}


def _module(name: str) -> ModuleType:
    return _imported(f"splice.{name}")


if not TYPE_CHECKING:  # A checker would take any name for valid.
    __all__ = ["ForkSafeLock", "errors", *_HOMES]

    def __getattr__(name):
        if name in _HOMES:
            globals()[name] = found = getattr(_module(_HOMES[name]), name)
            return found
        if name in _RELEASED_MODULES:
            return _module(name)
        if name.startswith("__"):
            raise AttributeError(f"module 'splice' has no attribute {name!r}")
        return _module("ort.names").rare_name(name, sys.modules[__name__])

    def __dir__():
        return sorted({*globals(), *__all__})
