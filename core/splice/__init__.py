"""Splice: an ONNX runtime with pluggable execution providers.

The names listed here and those in `splice.errors` are the public interface. Other modules are internal.
"""

from splice import errors
from splice.binding import IOBinding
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
from splice.errors import Unsupported
from splice.explanation import Explanation
from splice.forest import Forest, read_forest
from splice.geometry import WindowAxis, transposed_window_axes, window_axes
from splice.hookspecs import hookimpl
from splice.model.mapped import reading
from splice.optable import OpTable
from splice.options import GraphOptimizationLevel, SessionOptions
from splice.sampling import ResizeAxis, resize_axes
from splice.session import InferenceSession
from splice.signature import NodeArg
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
    "Explanation",
    "Forest",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Kernel",
    "NodeArg",
    "OpTable",
    "OrtValue",
    "Partition",
    "Provider",
    "ProviderSpec",
    "ResizeAxis",
    "SessionOptions",
    "Subgraph",
    "Timing",
    "Unsupported",
    "WindowAxis",
    "errors",
    "hookimpl",
    "read_forest",
    "reading",
    "resize_axes",
    "transposed_window_axes",
    "window_axes",
]
