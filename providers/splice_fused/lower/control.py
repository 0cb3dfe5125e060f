"""If. Its branches become primitives of the same flow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused import primitives as p
from splice_fused.lower.builder import Builder
from splice_fused.lower.graph import lower_calls
from splice_fused.lower.recipe import Recipe
from splice_fused.lower.rules import rule
from splice_fused.primitives import Tensor


@rule("If", ("bool",), outputs=None, pure=False, double=True)
def if_(b: Builder, condition: Tensor, *captured: Tensor, then_branch: Recipe, else_branch: Recipe) -> list[Tensor]:
    """`captured` are the inputs of the first branch, and then of the second."""
    flag, count = b.scalar(condition).payload, len(then_branch.inputs)
    branches = {True: (then_branch, captured[:count]), False: (else_branch, captured[count:])}

    @cache  # Or nested Ifs would take exponential time.
    def lowered(taken: bool) -> list[Tensor] | None:
        return _results(b, *branches[taken])

    if flag.constant is None:
        yes, no = lowered(True), lowered(False)
        if yes and no and [(x.dtype, x.shape) for x in yes] == [(x.dtype, x.shape) for x in no]:
            return [b.add(p.Choice([flag, x, y], Tensor(x.shape, x.dtype))) for x, y in zip(yes, no, strict=True)]
    # These shapes do not suit both branches. If the condition follows from sizes, it becomes a guard of the program.
    if results := lowered(b.holds(flag)):
        return results
    raise Unsupported(f"a branch of node {b.node!r} cannot run on these shapes")


def _results(b: Builder, branch: Recipe, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """What the branch gives, or None if it cannot be lowered. Errors and profiles know its primitives as the If's."""
    node, first = b.node, len(b.primitives)
    try:
        return lower_calls(b, branch, inputs)
    except (InvalidArgument, Unsupported):
        return None
    finally:
        b.node = node
        for primitive in b.primitives[first:]:
            primitive.node = node
