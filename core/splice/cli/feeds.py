"""The feeds of a command that takes --input or --dim."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from splice.cli.inputs import read_feeds
from splice.cli.samples import sample_feeds
from splice.errors import InvalidArgument
from splice.runtime.ports import Port


def check_feed_flags(arguments: Namespace) -> None:
    if arguments.input and arguments.dim:
        raise InvalidArgument("--dim shapes made-up feeds, and --input gives real ones. Use one of them.")


def chosen_feeds(arguments: Namespace, ports: Mapping[str, Port]) -> dict[str, Any]:
    """Those of the files, or else made-up ones."""
    check_feed_flags(arguments)
    return read_feeds(arguments.input, ports) if arguments.input else sample_feeds(ports, arguments.dim)
