"""Inputs that moves of several families need."""

import numpy as np

from fuzz.patterns import exact

MS = "com.microsoft."


def whole(g, dtype, *shape, limit=None):
    """Random integers, over the type's range or to `limit` on either side of 0."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return g.rng.integers(max(low, -limit) if limit else low, limit or high, shape, dtype, endpoint=True)


def given(g, array):
    return g.pick([g.feed, g.constant])(array)


def small(g, integers, factor):
    return g.add("Mul", g.add("Cast<to = 1>", integers), g.number(factor))


def divisor(g, width):
    return g.pick([n for n in (1, 2, 3, 4) if width % n == 0])


def exact_bytes(g):
    """An exact value as bytes, with its scale and zero point. One rounding that flips would spread."""
    settings = g.constant(np.float32(1 / 32)), g.constant(np.uint8(g.pick([120, 128])))
    return g.add("QuantizeLinear", exact(g), *settings), *settings
