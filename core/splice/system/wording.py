"""Pieces that error messages share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from splice.errors import SpliceError
from splice.system.imports import imported

if TYPE_CHECKING:
    from onnx_ir import Node


def listed(names: Iterable[object], limit: int = 8) -> str:
    """The names in quotes, and past `limit` only how many more there are."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return (", ".join(shown[:limit]) or "none") + rest


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that proposes the nearest known name, or nothing."""
    spelled = {each.lower(): each for each in known}
    close = imported("difflib").get_close_matches(str(name).lower(), spelled, 1)
    return "".join(f" Did you mean {spelled[near]!r}?" for near in close)


def table_text(rows: Sequence[Sequence[str]]) -> str:
    """The rows as lines, with their cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shape_text(shape: Iterable[object]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 6)
    return f"{min(size, 1 << 200) / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"


def memory_text(error: MemoryError) -> str:
    if isinstance(error, SpliceError):
        return str(error)
    return f"It needs more memory than there is ({str(error) or 'an allocation failed'}). Feed smaller inputs."


def operator_name(node: Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def node_text(node: Node) -> str:
    return f"node {node.name!r} ({operator_name(node)})"
