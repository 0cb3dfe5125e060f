"""The feeds of a command that takes --input and --dim."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from splice.cli.inputs import read_feeds
from splice.cli.samples import sample_feeds
from splice.errors import InvalidArgument
from splice.runtime.ports import Port
from splice.system.wording import listed, suggestion


def chosen_feeds(arguments: Namespace, ports: Mapping[str, Port]) -> dict[str, Any]:
    """Those of the files, or else made-up ones. Both have the sizes of --dim."""
    sized = with_sizes(ports, arguments.dim)
    return read_feeds(arguments.input, sized) if arguments.input else sample_feeds(sized)


def with_sizes(ports: Mapping[str, Port], settings: Sequence[str]) -> dict[str, Port]:
    """The ports, with a size for each dimension that a setting, NAME=SIZE, names."""
    names = {dim: None for port in ports.values() for dim in port.shape or () if isinstance(dim, str)}
    sizes: dict[object, int] = {}
    for setting in settings:
        name, _, size = setting.rpartition("=")
        if not size.isdecimal() or name not in names:
            hint = "" if name in names else suggestion(name, names)
            raise InvalidArgument(
                f"--dim takes NAME=SIZE, but got {setting!r}.{hint} The open dimensions are {listed(names)}."
            )
        sizes[name] = int(size)
    return {
        name: replace(port, shape=port.shape and tuple(sizes.get(dim, dim) for dim in port.shape))
        for name, port in ports.items()
    }
