"""A step's arguments, in the order in which its kernel takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from splice_fused.expr import Formula
from splice_fused.generate.epilogue import Access, Epilogue
from splice_fused.layout.schedule import Argument
from splice_fused.layout.views import View
from splice_fused.sizes import same


def named(names: Any, **values: Argument) -> list[Argument]:
    """Arguments in the order of the NamedTuple that the kernel reads them with."""
    return list(names(**values))


def describe(formula: Formula, views: Sequence[View]) -> tuple[Epilogue, list[Argument]]:
    """An epilogue and its arguments. `views` are the output and the operands, of one shape that ends in columns."""
    accesses = [_access(view, is_operand=i > 0) for i, view in enumerate(views)]
    arguments: list[Argument] = [argument for view in views for argument in (view, *view.strides)]
    return Epilogue(formula, tuple(accesses), len(views[0].shape) - 1), arguments


def _access(view: View, is_operand: bool) -> Access:
    per_row = not same(view.strides[-2], 0)
    if is_operand and same(view.strides[-1], 0):
        return Access(view.dtype, "none", per_row)
    return Access(view.dtype, "unit" if view.has_dense_rows() else "any", per_row)
