"""Providers as the command line names and lists them."""

from __future__ import annotations

import argparse
import inspect

from splice.errors import SpliceError
from splice.plugins.registry import Listing, Registry
from splice.plugins.start import resolve, start
from splice.system.wording import table_text


def show(_: argparse.Namespace) -> None:
    """Print a table of the installed providers."""
    registry = Registry()
    rows = [("NAME", "DEVICE", "ORIGIN", "VERSION", "STATUS")]
    for listing in registry.listings():
        device, status = _state(registry, listing)
        rows.append((listing.name, device, listing.origin, listing.version or "-", " ".join(status.split())))
    print(table_text(rows))


def _state(registry: Registry, listing: Listing) -> tuple[str, str]:
    """A provider's device and status, which it is started to find out."""
    if listing.spec is None:
        if listing.problem:
            return "-", f"unavailable: {listing.problem}"
        return "-", "a rewriter" if listing.rewriters else "a partitioner"
    try:
        spec, options = resolve(registry, (listing.name, {}))
        parameters = inspect.signature(spec.create).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if needed := [each.name for each in named if each.default is each.empty and each.name not in options]:
            return spec.device.name, f"needs options: {', '.join(needed)}"
        member = start(spec, options)
        member.close()
    except SpliceError as error:
        return listing.spec.device.name, f"unavailable: {error}"
    return member.device.name, "available"
