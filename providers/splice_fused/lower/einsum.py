"""Einsum, as sums, transposes and one product for each further operand."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

import splice
from splice_fused.lower.builder import Builder, require
from splice_fused.lower.products import matmul
from splice_fused.lower.rules import REALS, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, product

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_ELLIPSIS = "..."


class _Operand(NamedTuple):
    tensor: Tensor
    labels: Sequence[str]
    """A letter for each axis. Those of an ellipsis are numbered from the last, as "-1", "-2" and so on."""

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        """The size of each label's axis, or 1 if it has none."""
        return [self.tensor.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, b: Builder, labels: Sequence[str], shape: Sequence[Size]) -> Tensor:
        """The tensor with its axes in the order of `labels`, and then in `shape`."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return b.reshape(self.tensor if order == sorted(order) else b.transpose(self.tensor, order), shape)


def _terms(equation: str) -> tuple[list[str], str]:
    """The terms of the operands, and that of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = _ELLIPSIS + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    return given.split(","), result


def _without_diagonals(node: ir.Node, ctx: splice.Context) -> str | None:
    terms, result = _terms(ctx.attributes(node)["equation"])
    for term in (*terms, result):
        letters = term.replace(_ELLIPSIS, "")
        if not _TERM.fullmatch(term) or len(set(letters)) < len(letters):
            return f"Einsum has no kernel for the term {term!r}"
    return None


def _labels(term: str, hidden: int) -> list[str]:
    before, ellipsis, after = term.partition(_ELLIPSIS)
    return [*before, *map(str, range(-hidden, 0) if ellipsis else ()), *after]


def _summed(b: Builder, x: _Operand, kept: Collection[str]) -> _Operand:
    labels = [label for label in x.labels if label in kept]
    total = b.reduce(x.tensor, [axis for axis, label in enumerate(x.labels) if label not in kept], "sum")
    return _Operand(b.reshape(total, x.sizes(labels)), labels)


def _multiplied(b: Builder, x: _Operand, y: _Operand, kept: Collection[str]) -> _Operand:
    """The product of two operands, summed over the labels that are not kept."""
    if x.tensor.constant is not None:  # On the right it is packed once.
        x, y = y, x
    alike = [label for label in x.labels if label in y.labels and x.sizes([label]) == y.sizes([label])]
    require(
        all(label in alike or 1 in (*x.sizes([label]), *y.sizes([label])) for label in x.labels),
        f"the shapes {list(x.tensor.shape)} and {list(y.tensor.shape)} do not fit its equation",
    )
    x, y = _summed(b, x, {*kept, *alike}), _summed(b, y, {*kept, *alike})
    batch = [label for label in x.labels if label in y.labels and label in kept]
    depth = [label for label in alike if label not in kept]
    rows, columns = ([label for label in one.labels if label not in other.labels] for one, other in ((x, y), (y, x)))
    labels = [*batch, *rows, *columns]
    if not depth:
        left, right = (each.arranged(b, labels, each.sizes(labels)) for each in (x, y))
        return _Operand(b.map(left.load() * right.load()), labels)
    left = x.arranged(b, [*batch, *rows, *depth], [*x.sizes(batch), product(x.sizes(rows)), product(x.sizes(depth))])
    right = y.arranged(b, [*batch, *depth, *columns], [*y.sizes(batch), left.shape[-1], product(y.sizes(columns))])
    z = matmul(b, left, right)
    return _Operand(b.reshape(z, [*z.shape[:-2], *x.sizes(rows), *y.sizes(columns)]), labels)


@rule("Einsum", REALS, check=_without_diagonals)
def einsum(b: Builder, *inputs: Tensor, equation: str) -> Tensor:
    terms, result = _terms(equation)
    require(len(terms) == len(inputs), f"its equation has {len(terms)} terms for {len(inputs)} inputs")
    hidden = [len(x.shape) - len(term.replace(_ELLIPSIS, "")) for x, term in zip(inputs, terms, strict=True)]
    operands = list(map(_Operand, inputs, map(_labels, terms, hidden)))
    wanted = _labels(result, max(hidden))
    require(
        all(len(x.labels) == len(x.tensor.shape) for x in operands)
        and set(wanted) <= {label for x in operands for label in x.labels},
        f"the shapes {[list(x.shape) for x in inputs]} do not fit its equation",
    )
    total = operands[0]
    for i, operand in enumerate(operands[1:], 2):
        total = _multiplied(b, total, operand, {*wanted, *(label for later in operands[i:] for label in later.labels)})
    total = _summed(b, total, wanted)
    return total.arranged(b, wanted, total.sizes(wanted))
