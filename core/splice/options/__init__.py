"""What a user can set on a session and on a run."""

from splice.options.session import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    Request,
    RunOptions,
    SessionOptions,
    check_options,
)

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "Request",
    "RunOptions",
    "SessionOptions",
    "check_options",
]
