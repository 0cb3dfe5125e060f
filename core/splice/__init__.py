"""Splice: an ONNX runtime with pluggable execution providers.

The names listed here and those in `splice.errors` are the public interface. Other modules are internal.
"""

from typing import TYPE_CHECKING

from splice import errors
from splice.binding import IOBinding
from splice.budget import reserve
from splice.compat import install_as_onnxruntime
from splice.compat.hints import disable_telemetry_events, enable_telemetry_events
from splice.contract import (
    API_VERSION,
    HOST,
    Body,
    Claim,
    Claimant,
    Context,
    Decline,
    Device,
    Kernel,
    Partition,
    Provider,
    ProviderSpec,
    Subgraph,
    Timing,
)
from splice.defaults import set_default_logger_severity, set_seed
from splice.errors import Unsupported
from splice.explanation import Explanation
from splice.forest import Forest, read_forest
from splice.geometry import WindowAxis, transposed_window_axes, window_axes
from splice.hookspecs import hookimpl
from splice.model.mapped import reading
from splice.optable import OpTable
from splice.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from splice.plugins.aliases import get_all_providers, get_available_providers, get_device
from splice.sampling import ResizeAxis, resize_axes
from splice.session import InferenceSession
from splice.signature import ModelMetadata, NodeArg
from splice.values import OrtValue
from splice.version import VERSION

__version__ = VERSION

__all__ = [
    "API_VERSION",
    "HOST",
    "Body",
    "Claim",
    "Claimant",
    "Context",
    "Decline",
    "Device",
    "ExecutionMode",
    "ExecutionOrder",
    "Explanation",
    "Forest",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Kernel",
    "ModelMetadata",
    "NodeArg",
    "OpTable",
    "OrtValue",
    "Partition",
    "Provider",
    "ProviderSpec",
    "ResizeAxis",
    "RunOptions",
    "SessionOptions",
    "Subgraph",
    "Timing",
    "Unsupported",
    "WindowAxis",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "hookimpl",
    "install_as_onnxruntime",
    "read_forest",
    "reading",
    "reserve",
    "resize_axes",
    "set_default_logger_severity",
    "set_seed",
    "transposed_window_axes",
    "window_axes",
]

if not TYPE_CHECKING:  # A checker would take any name for valid.
    from splice.compat.names import rare_name as __getattr__  # noqa: F401
