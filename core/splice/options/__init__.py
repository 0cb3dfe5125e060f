"""What a user can set on a session and on a run."""

from splice.options.check import check_options
from splice.options.requests import ProviderArgument, Request, read_requests
from splice.options.run import RunOptions
from splice.options.session import GraphOptimizationLevel, SessionOptions
from splice.ort.terms.options import ExecutionMode, ExecutionOrder

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "ProviderArgument",
    "Request",
    "RunOptions",
    "SessionOptions",
    "check_options",
    "read_requests",
]
