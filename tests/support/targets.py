"""The vector targets that this CPU can run."""

from splice.errors import InvalidArgument
from splice_fused.native.target import TARGETS, host_target


def _runs(name):
    try:
        return bool(host_target(name))
    except InvalidArgument:
        return False


RUNNABLE = list(filter(_runs, TARGETS)) or [None]
