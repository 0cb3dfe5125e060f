"""Join a Ray cluster, or start one that stays on this machine."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray

from splice.errors import InvalidArgument, ProviderUnavailable

_CONNECT_SECONDS = 10


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts within this binds to loopback, reports no usage, and asks no cloud's metadata service.

    Ray's API server asks those services whatever the settings, even without the dashboard, so it is not started.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        try:
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.enter_context(patch("ray._private.node.Node.start_api_server", lambda *_, **__: None))
        except (AttributeError, ImportError):
            raise ProviderUnavailable(
                f"Splice cannot keep Ray {ray.__version__} off the network. Start Ray yourself, and give its address."
            ) from None
        yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Be connected to the Ray at `address`, or to a new one for `local`.

    A connection that the program already has is used instead, and left open.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address == "local":
            stack.enter_context(loopback_only())
            # Where it finds a TPU, Ray asks the metadata service about it.
            ray.init("local", include_dashboard=False, resources={"TPU": 0}, logging_level=logging.ERROR)
        else:
            try:
                _knock(address)
                ray.init(address, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                raise InvalidArgument(
                    f"The Ray cluster at {address!r} cannot be joined: {error}. Give the HOST:PORT that `ray start` "
                    f"printed, on one of the cluster's nodes."
                ) from None
        yield


def _knock(address: str) -> None:
    """Raise at once if nothing listens at the address. Ray itself would try for minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError("it has no port")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
