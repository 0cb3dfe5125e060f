import operator

from hypothesis import given
from hypothesis import strategies as st

from splice_fused.sizes import Trace, hint, larger, smaller

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (smaller, min),
    (larger, max),
    *[(f, f) for f in (lambda a, b: a // b if b != 0 else 0, lambda a, b: a if a < b else b + 1)],
]
numbers = st.integers(-6, 12)
trees = st.recursive(
    st.sampled_from("ab") | numbers, lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner), max_leaves=8
)


def evaluate(tree, names, plain):
    if isinstance(tree, tuple):
        (on_sizes, on_ints), left, right = tree
        operation = on_ints if plain else on_sizes
        return operation(evaluate(left, names, plain), evaluate(right, names, plain))
    return names.get(tree, tree)


@given(trees, numbers, numbers)
def test_a_traced_size_is_right_wherever_its_guards_hold(tree, a, b):
    trace = Trace()
    size = evaluate(tree, {"a": trace.atom("a", (), a), "b": trace.atom("b", (), b)}, plain=False)
    function = trace.formula("a, b", [size], guarded=True).compiled(threads=1)
    assert function(a, b) == (hint(size),) == (evaluate(tree, {"a": a, "b": b}, plain=True),)
    for x in range(-3, 8):
        for y in range(-3, 8):
            assert function(x, y) in (None, (evaluate(tree, {"a": x, "b": y}, plain=True),))
