"""Statically quantised layers. Scales are powers of two, so floats round nothing and all must give the same bytes."""

import numpy as np

from fuzz.patterns import exact, scalar

MS = "com.microsoft."


def _settings(g, *steps):
    kind = g.pick([np.uint8, np.uint8, np.int8])
    return scalar(g, 2.0 ** -g.pick(steps)), g.constant(kind(g.pick([0, 7, 120])))


def _weights(g, *shape):
    """Bytes and their zero point, in one of the ranges for which there are kernels."""
    if g.chance(0.2):
        return g.constant(g.rng.integers(0, 256, shape, np.uint8)), np.uint8(g.pick([128, 3]))
    limit = g.pick([127, 127, 60])
    return g.constant(g.rng.integers(-limit, limit, shape, np.int8)), np.int8(g.usually(0, 2))


def _window(g, rank, size):
    strides, pads = [g.pick([1, 1, 2]) for _ in range(rank)], [g.pick([0, size // 2]) for _ in range(2 * rank)]
    return f"kernel_shape = {[size] * rank}, strides = {strides}, pads = {pads}"


def _convolution(g, shape):
    """The shape of a convolution's weights, and its attributes."""
    rank, size = len(shape) - 2, g.pick([1, 3])
    groups = g.pick([1, 1, shape[1], 2 if shape[1] % 2 == 0 else 1])
    filters = groups * (1 if groups == shape[1] > 1 else g.pick([3, 16, 20]))
    return (filters, shape[1] // groups, *[size] * rank), f"<group = {groups}, {_window(g, rank, size)}>"


def _rounded(g, x, settings):
    return g.add("DequantizeLinear", g.add("QuantizeLinear", x, *settings), *settings)


def _layer(g, x, step):
    """A convolution or a Gemm whose weights and bias lie behind DequantizeLinear."""
    shape = g.array(x).shape
    sizes, op = ((g.pick([3, 16, 40]), shape[-1]), "Gemm<transB = 1>")
    if len(shape) > 2:
        sizes, attributes = _convolution(g, shape)
        op = f"Conv{attributes}"
    scales = np.float32(2.0 ** -g.rng.integers(8, 10, g.pick([(), sizes[:1]])))
    stored, zero = _weights(g, *sizes)
    weights = g.add("DequantizeLinear<axis = 0>", stored, g.constant(scales), g.constant(np.full(scales.shape, zero)))
    bias = g.constant(g.rng.integers(-999, 999, sizes[0], np.int32))
    biases = [g.add("DequantizeLinear<axis = 0>", bias, g.constant(scales * step * g.usually(1, 2)))] * g.pick(
        [0, 1, 1]
    )
    return g.add(op, x, weights, *biases)


def chain(g, x, shape):
    """The QDQ form."""
    settings = _settings(g, 5, 6)
    x = _rounded(g, exact(g), settings)
    for _ in range(g.pick([1, 2, 3])):
        shape, after = g.array(x).shape, _settings(g, 4, 5)
        match g.rng.integers(7) if len(shape) > 1 else 0:
            case 0:
                y = g.add("Add", x, _rounded(g, x, _settings(g, 3, 4)))
            case 1:
                y = g.add(f"Concat<axis = {g.pick([0, 1, -1])}>", x, _rounded(g, x, after))
            case 2 if len(shape) > 2:
                y, after = (
                    g.add(f"MaxPool<{_window(g, len(shape) - 2, g.pick([2, 3]))}>", x),
                    g.usually(settings, after),
                )
            case 3:
                x = g.add("Flatten", x)
                y = _layer(g, x, g.array(settings[0]))
            case _:
                y = _layer(g, x, g.array(settings[0]))
        x, settings = _rounded(g, g.usually(y, g.add("Relu", y)) if g.chance(0.3) else y, after), after


def operators(g, x, shape):
    """The form with an operator for each quantised layer."""
    before = _settings(g, 5, 6)
    after = scalar(g, 2.0 ** -g.pick([3, 4])), before[1]
    q = g.add("QuantizeLinear", exact(g), *before)
    shape = g.array(q).shape
    match g.rng.integers(6) if len(shape) > 1 else 0:
        case 0:  # onnxruntime adds the zero point before it rounds, so an odd one would turn each tie the other way.
            after = after[0], g.constant(g.array(before[1]) & 126)
            y = g.add(f"{MS}{g.pick(['QLinearAdd', 'QLinearMul'])}", q, *before, q, *before, *after)
        case 1:
            y = g.add(f"{MS}QLinearConcat<axis = -1>", *after, q, *before, q, *after)
        case 2:
            stored, zero = _weights(g, *g.pick([(), shape[:-2]]), shape[-1], g.pick([1, 5, 20]))
            stored = g.feed(g.array(stored)) if g.chance(0.5) else stored
            y = g.add("QLinearMatMul", q, *before, stored, scalar(g, 2**-8), g.constant(zero), *after)
        case _ if len(shape) == 2:
            stored, zero = _weights(g, 20, shape[1])
            bias = g.constant(g.rng.integers(-999, 999, 20, np.int32))
            y = g.add(f"{MS}QGemm<transB = 1>", q, *before, stored, scalar(g, 2**-8), g.constant(zero), bias, *after)
        case _:
            sizes, attributes = _convolution(g, shape)
            stored, zero = _weights(g, *sizes)
            bias = g.optional(g.constant(g.rng.integers(-999, 999, sizes[0], np.int32)))
            weights = stored, scalar(g, 2**-8), g.constant(zero)
            y = g.add(f"QLinearConv{attributes}", q, *before, *weights, *after, *bias)
    g.add("DequantizeLinear", y, *after)


def extreme(g, x, shape):
    """One byte for each row."""
    x = exact(g)
    _rounded(g, g.add(g.pick(["ReduceMax", "ReduceMin"]), x, g.ints(-1)), _settings(g, 4, 5))


QUANTISED = [chain, chain, chain, operators, operators, extreme]
