"""Reductions, products, windows and normalisations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from splice.testing.recipes.draw import LARGE, RAGGED, SMALL, SUMS, Constant, Draw, Variant, ints, recipe

_CUBE = (5, 5, 5)  # A wrong axis still gives the right shape.


def _reduction(
    d: Draw, low: float = -3, high: float = 3, long: bool = True, extremes: bool = False
) -> Iterator[Variant]:
    draw, wide = partial(d, low=low, high=high), d.dtype.itemsize >= 4
    short = SMALL if wide or extremes else (2, 1, 2)  # Small types must not overflow.
    yield Variant("small", [draw(*short), ints(1)])
    yield Variant("negative axis", [draw(*(_CUBE if wide else short)), ints(-1)], {"keepdims": 0}, since=11)
    yield Variant("two axes", [draw(*short), ints(0, 2)], {"keepdims": 0})
    yield Variant("0-d", [draw()])
    yield Variant("empty", [draw(0, 3), ints(1)])
    yield Variant("no axes", [draw(*short)], {"noop_with_empty_axes": 1})
    if long and (wide or extremes):
        yield Variant("all axes", [draw(*RAGGED)])
        yield Variant("large ragged", [draw(*LARGE), ints(1)])
        yield Variant("ragged columns", [draw(*LARGE), ints(0)])
    if d.is_float:
        yield Variant("NaN", [d.holding([nan], 19, 5, low=low, high=high), ints(1)])
        yield Variant("infinity", [d.holding([inf], 19, 5, low=low, high=high), ints(1)])
    elif d.is_integer and extremes:
        lowest, highest = d.limits
        yield Variant("extreme integers", [d.of(highest, highest - 1, lowest + 1, lowest).reshape(2, 2), ints(1)])


def _of_floats(d: Draw, low: float = -3) -> Iterator[Variant]:
    """A reduction's variants for floats. The standard does not say how an integer's root or logarithm is rounded."""
    return _reduction(d, low) if d.is_float else iter(())


@recipe("ReduceSum", tolerance=SUMS)
def _sum(d: Draw) -> Iterator[Variant]:
    yield from _reduction(d)
    yield Variant("empty axis", [d(3, 0), ints(1)])
    if d.is_integer:
        yield Variant("extreme integers", [d.of(d.limits[1] - 4, 1, 2), ints(0)])


recipe("ReduceL1", "ReduceSumSquare", tolerance=SUMS)(_reduction)
recipe("ReduceMean", "ReduceL2", "ReduceLogSumExp", tolerance=SUMS)(_of_floats)
recipe("ReduceLogSum", tolerance=SUMS)(partial(_of_floats, low=0.5))
recipe("ReduceProd", tolerance=SUMS)(partial(_reduction, low=-2, high=2, long=False))
recipe("ReduceMax", "ReduceMin")(partial(_reduction, extremes=True))


@recipe("ArgMax", "ArgMin")
def _position(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [d(*SMALL)], {"axis": 1})
    yield Variant("negative axis", [d(*_CUBE)], {"axis": -1, "keepdims": 0}, since=11)
    yield Variant("large ragged", [d(*LARGE)], {"axis": 1})
    yield Variant("ties", [d.of(1, 2, 2, 1)])
    yield Variant("last of ties", [d.of(1, 2, 2, 1)], {"select_last_index": 1})
    if d.is_integer:
        yield Variant("extreme integers", [d.of(d.limits[1] - 1, d.limits[1], d.limits[0] + 1, d.limits[0])])


@recipe("TopK")
def _top_k(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [d(*SMALL), ints(2)], outputs=2)
    yield Variant("negative axis", [d(*_CUBE), ints(3)], {"axis": -3, "largest": 0}, outputs=2)
    yield Variant("large ragged", [d(*LARGE), ints(19)], outputs=2)
    yield Variant("ties", [d.of(1, 2, 2, 1, 2), ints(4)], since=11, outputs=2)


@recipe("CumSum", tolerance=SUMS)
def _cumulative(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [d(*SMALL), Constant(np.array(1))])
    yield Variant("negative axis", [d(*_CUBE), np.array(-1)], {"exclusive": 1, "reverse": 1})
    yield Variant("ragged", [d(*RAGGED), Constant(np.array(1, np.int32))], {"exclusive": 1})
    yield Variant("empty", [d(2, 0), Constant(np.array(1))])


@recipe("Softmax", "LogSoftmax", tolerance=SUMS)
def _softmax(d: Draw) -> Iterator[Variant]:
    yield Variant("default axis", [d(*SMALL)])
    for axis in (0, 1):
        yield Variant(f"axis {axis}", [d(*_CUBE)], {"axis": axis})
    yield Variant("negative axis", [d(*_CUBE)], {"axis": -2}, since=11)
    yield Variant("large ragged", [d(*LARGE)])
    yield Variant("large values", [d(*RAGGED, low=1000, high=1008)])
    yield Variant("infinity", [d.holding([-inf], *RAGGED)])
    yield Variant("NaN", [d.holding([nan], 9, 19)])
    yield Variant("empty", [d(0, 3)])


@recipe("MatMul", tolerance=SUMS)
def _matmul(d: Draw) -> Iterator[Variant]:
    shapes = {
        "small": ((3, 5), (5, 2)),
        "ragged": ((19, 67), (67, 35)),
        "large ragged": ((131, 259), (259, 77)),
        "one row": ((1, 259), (259, 131)),
        "batches": ((2, 3, 7, 5), (2, 3, 5, 9)),
        "broadcast right": ((2, 3, 7, 5), (5, 9)),
        "broadcast left": ((7, 5), (3, 5, 9)),
        "broadcast both": ((3, 1, 7, 5), (3, 5, 9)),
        "vector right": ((2, 7, 5), (5,)),
        "vector left": ((5,), (2, 5, 7)),
        "to 0-d": ((67,), (67,)),
        "empty": ((0, 5), (5, 3)),
        "empty sum": ((2, 0), (0, 3)),
    }
    for label, (left, right) in shapes.items():
        yield Variant(label, [d(*left), d(*right)])
        yield Variant(f"{label}, constant", [d(*left), Constant(d(*right))])
    if d.is_float:
        yield Variant("NaN", [d.holding([nan], 9, 19), Constant(d(19, 7))])
    else:
        yield Variant("extreme integers", [d.of(d.limits[1] - 8, 1)[None], d.of(1, 3)[:, None]])


@recipe("Gemm", tolerance=SUMS)
def _gemm(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [d(3, 5), d(5, 2), d(3, 2)])
    yield Variant("transposed", [d(67, 19), Constant(d(35, 67)), d(19, 35)], {"transA": 1, "transB": 1})
    yield Variant("large ragged", [d(131, 259), Constant(d(77, 259)), Constant(d(77))], {"transB": 1}, since=7)
    yield Variant("broadcast of a column", [d(5, 3), d(3, 5), d(5, 1)], {"alpha": 2.0, "beta": 3.0}, since=7)
    yield Variant("no bias", [d(3, 5), Constant(d(5, 2))], since=11)
    yield Variant("empty", [d(0, 5), d(5, 2), d(2)], since=7)


_WINDOWS: dict[str, tuple[tuple[int, ...], Mapping[str, Any]]] = {
    "small": ((5, 6), {"kernel_shape": [3, 3]}),
    "large ragged": ((37, 43), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    "asymmetric padding": ((7, 9), {"kernel_shape": [3, 2], "pads": [0, 1, 2, 0], "strides": [2, 1]}),
    "same upper": ((7, 8), {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER", "strides": [1, 2]}),
    "same lower": ((7, 8), {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    "dilated": ((9, 11), {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 1, 1, 1]}),
    "pointwise": ((7, 9), {"kernel_shape": [1, 1], "strides": [2, 2]}),
    "1-D": ((67,), {"kernel_shape": [5], "pads": [2, 1]}),
    "3-D": ((4, 5, 6), {"kernel_shape": [2, 3, 2], "strides": [1, 1, 2]}),
}


@recipe("Conv", tolerance=SUMS)
def _conv(d: Draw) -> Iterator[Variant]:
    for label, (sizes, window) in _WINDOWS.items():
        yield Variant(label, [d(2, 19, *sizes), Constant(d(21, 19, *window["kernel_shape"])), Constant(d(21))], window)
    yield Variant("fed weights", [d(1, 3, 5, 6), d(4, 3, 2, 2), d(4)])
    yield Variant("grouped", [d(2, 6, 5, 6), Constant(d(9, 2, 3, 3))], {"group": 3})
    yield Variant("depthwise", [d(1, 19, 9, 11), Constant(d(19, 1, 3, 3))], {"group": 19, "pads": [1, 1, 1, 1]})
    yield Variant("depthwise, multiplied", [d(1, 5, 9, 11), Constant(d(10, 1, 3, 3))], {"group": 5, "strides": [2, 2]})
    yield Variant("NaN", [d.holding([nan], 1, 16, 13, 13), Constant(d(16, 16, 3, 3))])
    yield Variant("empty", [d(0, 3, 5, 6), Constant(d(4, 3, 2, 2))])


@recipe("ConvTranspose", tolerance=SUMS)
def _conv_transpose(d: Draw) -> Iterator[Variant]:
    for label, (sizes, window) in _WINDOWS.items():
        inputs = [d(2, 5, *sizes), Constant(d(5, 19, *window["kernel_shape"])), Constant(d(19))]
        yield Variant(label, inputs, window, since=11 if "auto_pad" in window else 1)  # type: ignore[arg-type]
    yield Variant("doubling", [d(1, 19, 5, 6), Constant(d(19, 7, 2, 2))], {"strides": [2, 2]})
    yield Variant(
        "output padding", [d(1, 3, 5), Constant(d(3, 4, 3))], {"strides": [3], "output_padding": [2], "pads": [1, 1]}
    )
    yield Variant("grouped", [d(1, 6, 4, 5), Constant(d(6, 2, 3, 3))], {"group": 3, "strides": [2, 1]})


@recipe("MaxPool", "AveragePool", tolerance=SUMS)
def _pool(d: Draw) -> Iterator[Variant]:
    for label, (sizes, window) in _WINDOWS.items():
        yield Variant(label, [d(2, 19, *sizes)], window)
    padded = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}
    yield Variant("ceil mode", [d(1, 3, 6, 8)], {**padded, "ceil_mode": 1})
    yield Variant("counted padding", [d(1, 3, 6, 7)], {**padded, "count_include_pad": 1})
    if d.is_float:
        yield Variant("negative values", [d(1, 3, 6, 7, high=-1)], padded)
        yield Variant("NaN", [d.holding([nan], 1, 3, 6, 7)], padded)


@recipe("GlobalAveragePool", "GlobalMaxPool", tolerance=SUMS)
def _global_pool(d: Draw) -> Iterator[Variant]:
    for label, shape in (("small", (2, 3, 4, 5)), ("large ragged", (1, 67, 31, 33)), ("1-D", (2, 3, 67))):
        yield Variant(label, [d(*shape)])
    yield Variant("NaN", [d.holding([nan], 2, 5, 3, 3)])


@recipe("BatchNormalization", tolerance=SUMS)
def _batch_norm(d: Draw) -> Iterator[Variant]:
    for label, shape in (("small", (2, 5, 5, 5)), ("large ragged", (1, 67, 31, 33)), ("no spatial axes", (3, 19))):
        weights = map(Constant, [d(shape[1]), d(shape[1]), d(shape[1]), d(shape[1], low=0.5)])
        yield Variant(label, [d(*shape), *weights], {"epsilon": 0.125}, since=7)


@recipe("InstanceNormalization", tolerance=SUMS)
def _instance_norm(d: Draw) -> Iterator[Variant]:
    for label, shape in (("small", (2, 5, 5, 5)), ("large ragged", (2, 19, 1031))):
        yield Variant(label, [d(*shape), Constant(d(shape[1])), Constant(d(shape[1]))], {"epsilon": 0.125})


def _row_norm(d: Draw, biases: int) -> Iterator[Variant]:
    if d.dtype == np.float64:  # Its statistics are float32 by default, so either precision is right.
        return
    for label, shape, axis in (("small", SMALL, 2), ("negative axis", _CUBE, -2), ("large ragged", LARGE, 1)):
        weights = [Constant(d(*shape[axis:])) for _ in range(1 + biases)]
        yield Variant(label, [d(*shape), *weights], {"axis": axis, "epsilon": 0.125})
    yield Variant("large mean", [d(*RAGGED, low=97, high=103), d(67)])
    yield Variant("NaN", [d.holding([nan], 9, 19), Constant(d(19))])
    yield Variant("empty", [d(0, 5), Constant(d(5))])


recipe("LayerNormalization", tolerance=SUMS)(partial(_row_norm, biases=1))
recipe("RMSNormalization", tolerance=SUMS)(partial(_row_norm, biases=0))


@recipe("Resize", tolerance=SUMS)
def _resize(d: Draw) -> Iterator[Variant]:
    def by(*scales: float) -> list[Constant]:
        factors = Constant(np.array([1, 1, *scales], np.float32))
        return [factors] if d.opset < 11 else [Constant(np.zeros(0, np.float32)), factors]

    yield Variant("doubling", [d(2, 19, 5, 7), *by(2, 2)])
    modes = ("nearest", "linear", "cubic") if d.is_float else ("nearest",)
    for mapping in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"):
        for mode in modes:
            settings = {"mode": mode, "coordinate_transformation_mode": mapping}
            yield Variant(f"{mode}, {mapping}", [d(1, 3, 6, 8), *by(2.5, 0.75)], settings)
    yield Variant("sizes", [d(1, 3, 5, 7), None, None, ints(1, 3, 15, 14)], {"nearest_mode": "floor"}, since=13)


def _recurrent(d: Draw, gates: int, states: int) -> Iterator[Variant]:
    for direction, ways in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
        shapes = [(ways, gates * 19, 5), (ways, gates * 19, 19), (ways, 2 * gates * 19)]
        weights = [Constant(d(*shape, low=-0.3, high=0.3)) for shape in shapes]
        starts = [d(ways, 3, 19, low=-1, high=1) for _ in range(states)]
        settings = {"hidden_size": 19, "direction": direction}
        yield Variant(direction, [d(4, 3, 5), *weights, None, *starts], settings, 7, 1 + states)
    yield Variant("lengths", [d(4, 3, 5), *weights, np.array([4, 1, 3], np.int32)], settings, 7, 1 + states)
    yield Variant("linear before reset", [d(4, 3, 5), *weights], {**settings, "linear_before_reset": 1}, 7)


recipe("RNN", tolerance=SUMS)(partial(_recurrent, gates=1, states=1))
recipe("GRU", tolerance=SUMS)(partial(_recurrent, gates=3, states=1))
recipe("LSTM", tolerance=SUMS)(partial(_recurrent, gates=4, states=2))


@recipe("MatMulInteger")
def _integer_product(d: Draw) -> Iterator[Variant]:
    low, high = d.limits
    for label, (m, k, n) in (("small", (3, 5, 2)), ("large ragged", (37, 259, 77)), ("one row", (1, 67, 35))):
        weights = d.rng.integers(-128, 128, (k, n)).astype(np.int8)
        yield Variant(label, [d(m, k, low=low, high=high), Constant(weights), d(low=low, high=high)])
    yield Variant("extreme integers", [d(5, 67, low=high, high=high), Constant(np.full((67, 19), -128, np.int8))])
    yield Variant("zero points by column", [d(5, 67), Constant(d(67, 19, low=low, high=high)), d(), Constant(d(19))])


@recipe("QuantizeLinear")
def _quantize(d: Draw) -> Iterator[Variant]:
    if d.is_float:
        half = Constant(d.of(0.5).reshape(()))
        for zero in (np.uint8(7), np.int8(-7)):
            x = d.holding([0.25, 0.75, -0.25, -0.75, 999, -999], *RAGGED)
            yield Variant(f"ties and saturation, {zero.dtype}", [x, half, Constant(np.array(zero))])
        yield Variant("negative axis", [d(*_CUBE), Constant(d.of(0.25, 0.5, 1, 2, 0.125))], {"axis": -1})


@recipe("DequantizeLinear")
def _dequantize(d: Draw) -> Iterator[Variant]:
    if d.dtype.itemsize <= 2 and d.is_integer:
        x, scales = d(*_CUBE, low=d.limits[0], high=d.limits[1]), d.rng.random(5, np.float32)
        yield Variant("extreme integers", [x, Constant(np.array(scales[0])), Constant(d())])
        yield Variant("negative axis", [x, Constant(scales), Constant(d(5))], {"axis": -1})
