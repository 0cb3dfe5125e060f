"""What `explain()` and `splice profile` say when the fallback does most of the work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from splice.runtime.plan import Plan
from splice.runtime.timing import Record
from splice.system.wording import listed

_HEAVY_OPERATORS = """
    Attention Conv ConvInteger ConvTranspose DeformConv DynamicQuantizeLSTM DynamicQuantizeMatMul Einsum FusedConv
    FusedGemm FusedMatMul GRU Gemm GroupQueryAttention LSTM LinearAttention MatMul MatMulInteger MatMulIntegerToFloat
    MatMulNBits MoE MultiHeadAttention QGemm QLinearConv QLinearMatMul QMoE RNN SVMClassifier SVMRegressor
    SparseAttention TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
"""
_HEAVY = frozenset(_HEAVY_OPERATORS.split())


def expected_to_dominate(plan: Plan, providers: Sequence[str]) -> str | None:
    """A remark if most heavy nodes, those of bodies included, are left to the last of several providers."""
    if len(providers) < 2:
        return None
    heavy = list(_heavy_nodes(plan))
    left = Counter(op_type for provider, op_type in heavy if provider == providers[-1])
    if 2 * left.total() <= len(heavy):
        return None
    return (
        f"The fallback, {providers[-1]}, probably takes most of a run's time: it has {left.total()} of the "
        f"{len(heavy)} heavy nodes ({listed(name for name, _ in left.most_common())}). `splice profile` measures it."
    )


def only_as_last_resort(providers: Sequence[str], left_out: Sequence[str], plan: Plan) -> str | None:
    """A warning if the fallback, which the user's list does not name, gets heavy nodes that others were not offered."""
    *named, fallback = providers
    left = Counter(op_type for provider, op_type in _heavy_nodes(plan) if provider == fallback)
    if not left or not named:
        return None
    better = [*dict.fromkeys(name.partition("@")[0] for name in named), *left_out]
    return (
        f"The slow fallback, {fallback}, runs {left.total()} heavy node{'s' if left.total() > 1 else ''} "
        f"({listed(name for name, _ in left.most_common())}), since the list of providers leaves out "
        f"{listed(left_out)}. Name that too: providers={better}."
    )


def _heavy_nodes(plan: Plan) -> Iterator[tuple[str, str]]:
    """The provider and the operator of each."""
    for partition in plan.partitions:
        yield from ((partition.provider, node.op_type) for node in partition.nodes if node.op_type in _HEAVY)
    for body in plan.bodies.values():
        yield from _heavy_nodes(body)


def measured_to_dominate(records: Sequence[Record], plan: Plan, providers: Sequence[str]) -> str | None:
    """A remark if the last of several providers took most of the time.

    A node is timed together with its bodies, so it does not count if another provider runs any part of them.
    """
    if len(providers) < 2:
        return None
    fallback = providers[-1]
    shared = {owner for (owner, _), body in plan.bodies.items() if _providers_of(body) - {fallback}}
    seconds: dict[str, float] = {}
    for provider, timing in records:
        if provider == fallback and shared.isdisjoint(timing.nodes):
            seconds[timing.name] = seconds.get(timing.name, 0) + timing.seconds
    spent, total = sum(seconds.values()), sum(timing.seconds for _, timing in records)
    if 2 * spent <= total:
        return None
    return (
        f"The fallback, {fallback}, takes {spent / total:.0%} of the time, most of all in "
        f"{max(seconds, key=seconds.__getitem__)}. `splice explain` says why no other provider runs those nodes."
    )


def _providers_of(plan: Plan) -> set[str]:
    return {partition.provider for partition in plan.partitions}.union(*map(_providers_of, plan.bodies.values()))
