import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splice.cache.plain import NotPlain, decoded, encoded

KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
VALUES = st.recursive(
    KEYS | st.floats() | st.frozensets(st.integers(0, 7)).map(lambda items: frozenset(sorted(items))),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=12,
)
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def again(value):
    return decoded(*encoded(value))


@given(VALUES)
def test_a_value_comes_back_with_its_types(value):
    assert repr(again(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        *(GRID, GRID[::-1, :, ::2], GRID[:0], np.array(1.5), GRID > 3, GRID.astype(">f4"), np.array(["ab", "c"])),
        *(GRID.astype(ml_dtypes.bfloat16), np.array([1, -2], ml_dtypes.int4), np.array([["a", "\0é"]], object)),
    ],
)
def test_an_array_comes_back(array):
    np.testing.assert_array_equal(again(array), array, strict=True)


@pytest.mark.parametrize("array", [GRID.T, GRID.transpose(1, 2, 0), np.broadcast_to(GRID[0, 0], (10**6, 4))])
def test_a_transposed_or_broadcast_array_keeps_its_strides(array):
    assert again(array).strides == array.strides
    np.testing.assert_array_equal(again(array), array, strict=True)


@pytest.mark.parametrize("value", [np.float64(0.1), np.int8(-3), np.True_, np.dtype(ml_dtypes.bfloat16), np.dtype("O")])
def test_numpys_scalars_and_types_come_back(value):
    assert (type(again(value)), again(value)) == (type(value), value)


@pytest.mark.parametrize("value", [print, {"a": [object()]}, np.array([int], object), {1, 2}])
def test_anything_else_is_refused(value):
    with pytest.raises(NotPlain):
        encoded(value)
