"""What the providers fuse, as exporters write it. `usually` turns a pattern into one of its near misses."""

import numpy as np


def gelu(g, x, shape):
    if g.chance(0.6):
        inner = g.add("Div", x, g.number(g.usually(2**0.5, 1.4, 2))) if g.chance(0.5) else None
        gate = g.add("Erf", inner or g.either_way("Mul", x, g.number(g.usually(0.5**0.5, 0.7))))
    else:
        cube = g.either_way("Mul", g.add("Pow", x, g.number(g.usually(3, 2))), g.number(g.usually(0.044715, 0.05)))
        gate = g.add("Tanh", g.either_way("Mul", g.either_way("Add", x, cube), g.number(0.7978845608)))
    gate = g.either_way(g.usually("Add", "Sub"), gate, g.number(g.usually(1, 2)))
    first, second, third = g.rng.permutation([g.usually(x, alike(g, shape)), gate, g.number(g.usually(0.5, 0.4))])
    g.either_way("Mul", g.add("Mul", first, second), third)


def gate(g, x, shape):
    match g.rng.integers(3):
        case 0:
            opening = g.add("Sigmoid", x)
        case 1:
            opening = g.add(f"HardSigmoid<alpha = {g.usually(1 / 6, 0.2)}, beta = 0.5>", x)
        case _:
            clipped = g.add("Clip", g.add("Add", x, g.number(3)), *(scalar(g, v) for v in (0, g.usually(6, 5))))
            opening = g.add("Div", clipped, g.number(6))
    gated = g.either_way("Mul", g.usually(x, alike(g, shape)), opening)
    if g.chance(0.3):
        g.either_way("Mul", gated, alike(g, shape))


def norm(g, x, shape):
    axis = g.usually(-1, *range(len(shape)))

    def mean(value):
        return g.add(f"ReduceMean<keepdims = {g.usually(1, 1, 0)}>", value, g.ints(g.usually(axis, axis, 0)))

    centred = g.add("Sub", x, mean(g.usually(x, alike(g, shape)))) if g.chance(0.6) else x
    squared = g.add("Pow", centred, g.number(g.usually(2, 4))) if g.chance(0.7) else g.add("Mul", centred, centred)
    root = g.add("Sqrt", g.either_way("Add", mean(squared), g.number(g.pick([0.1, 0.01]))))
    centred = g.usually(centred, x)
    y = g.add("Div", centred, root) if g.chance(0.6) else g.either_way("Mul", centred, g.add("Reciprocal", root))
    for op in ("Mul", "Add")[: g.rng.integers(3)]:
        y = g.either_way(op, y, g.weight(*g.usually(shape[-1:], (), shape[-2:])))


def norm_operator(g, x, shape):
    channels = [g.weight(shape[1]) for _ in range(3)]
    if g.chance(0.3):
        g.add("InstanceNormalization<epsilon = 0.1>", x, *channels[:2])
    else:
        g.add("BatchNormalization", x, *channels, g.constant(np.abs(g.normal(shape[1])) + np.float32(0.3)))


def conv_block(g, x, shape):
    rank, channels, same = len(shape) - 2, shape[1], g.chance(0.6)
    if rank not in (1, 2):
        return
    taps, dilation = g.pick([1, 3, 3, 5]), g.usually(1, 2, 3)
    group = channels if g.chance(0.25) else 1
    filters = channels if same or group > 1 else g.pick([4, 17, 32, 48])
    pads, source = [dilation * (taps // 2)] * 2 * rank, x
    if g.chance(0.2):
        source = g.add("Pad", x, g.ints(0, 0, *pads[:rank], 0, 0, *pads[:rank]), scalar(g, g.usually(0, 1)))
        pads = [0] * 2 * rank
    weights = g.weight(filters, channels // group, *[taps] * rank, scale=(channels / group * taps**rank) ** -0.5)
    op = f"Conv<group = {group}, pads = {pads}, dilations = {[dilation] * rank}>"
    y = g.add(op, source, weights, *g.optional(g.weight(filters)))
    for _ in range(g.rng.integers(3)):
        match g.rng.integers(4):
            case 0:
                norm_operator(g, y, g.array(y).shape)
            case 1:
                g.either_way("Add", y, alike(g, g.array(y).shape))
            case 2:
                g.either_way(g.pick(["Add", "Mul"]), y, g.weight(*g.usually((filters, *[1] * rank), shape[-1:])))
            case _:
                g.add("Relu", y)
        y = list(g.made)[-1]


def squeeze_and_excite(g, x, shape):
    if len(shape) == 4:
        pooled = g.add("GlobalAveragePool", x) if g.chance(0.5) else g.add("ReduceMean", x, g.ints(2, 3))
        mixed = g.add("Conv", pooled, g.weight(shape[1], shape[1], 1, 1), g.weight(shape[1]))
        g.either_way("Mul", x, g.add(g.pick(["Sigmoid", "HardSigmoid"]), mixed))


def linear(g, x, shape):
    """One to three layers on one input, which may be merged."""
    for _ in range(g.pick([1, 1, 2, 3])):
        width = g.pick([1, 8, 24, 33, shape[-1]])
        if len(shape) == 2 and g.chance(0.6):
            flipped = g.pick([0, 1])
            sizes = (width, shape[1]) if flipped else (shape[1], width)
            weights = g.weight(*sizes, scale=shape[1] ** -0.5)
            op = f"Gemm<transB = {flipped}, alpha = {g.usually(1.0, 0.5)}, beta = {g.usually(1.0, 0.0, 2.0)}>"
            g.add(op, x, weights, g.weight(*g.usually((width,), (), (shape[0], 1), (shape[0], width))))
        else:
            y = g.add("MatMul", x, g.weight(shape[-1], width, scale=shape[-1] ** -0.5))
            g.either_way("Add", y, g.weight(*g.usually((width,), (), (*shape[-2:-1], 1))))


def attention(g, x, shape):
    if len(shape) != 3 or shape[1] > 70:
        return
    heads = g.pick([n for n in (1, 2, 3, 4) if shape[2] % n == 0])

    def split(value, order):
        return g.add(f"Transpose<perm = {order}>", g.add("Reshape", value, g.ints(0, 0, heads, shape[2] // heads)))

    q, k = split(x, [0, 2, 1, 3]), split(g.add("Tanh", alike(g, shape)), [0, 2, 3, 1])
    scores = g.add(g.pick(["Mul", "Div"]), g.add("MatMul", q, k), g.number(g.usually(0.9, -1, 2)))
    sizes = g.pick([(shape[0], 1, 1, shape[1]), (shape[1], shape[1]), (1, heads, shape[1], 1)])
    kept = g.rng.random(sizes) < 0.8
    given = g.pick([g.feed, g.constant])
    with_mask = g.rng.integers(3)
    if with_mask == 0:
        scores = g.either_way("Add", scores, given(np.where(kept, 0, -100).astype(np.float32)))
    elif with_mask == 1:
        scores = g.add("Where", given(kept), scores, g.number(g.usually(-100, 0)))
    weights = g.add(f"Softmax<axis = {g.usually(-1, 2, 1)}>", scores)
    merged = g.add("Transpose<perm = [0, 2, 1, 3]>", g.add("MatMul", weights, split(alike(g, shape), [0, 2, 1, 3])))
    g.add("Reshape", merged, g.ints(0, 0, -1))


def rotary(g, x, shape):
    half, axis = g.ints(g.usually(shape[-1] // 2, 1)), g.ints(-1)
    first, second = g.add("Slice", x, g.ints(0), half, axis), g.add("Slice", x, half, g.ints(2**63 - 1), axis)
    turned = g.add("Concat<axis = -1>", g.add("Neg", second), first)
    g.add("Add", g.add("Mul", x, g.weight(*shape[-2:])), g.add("Mul", turned, g.weight(*shape[-2:])))


def quantised(g, x, shape):
    """A quantised product or convolution. It takes only exact values, since one rounding that flips would spread."""
    x = exact(g)
    shape, kind = g.array(x).shape, g.pick([np.uint8, np.int8])
    bytes_, width = g.pick([127, 127, 60]), g.pick([3, 16, 40])
    if g.chance(0.4):
        q, scale, zero = g.add_many(3, "DynamicQuantizeLinear", x)
        weights = g.constant(g.rng.integers(-bytes_, bytes_, (shape[-1], width), np.int8))
        sums = g.add("MatMulInteger", q, weights, zero, *g.optional(g.constant(np.int8(g.usually(0, 3)))))
        g.add("Mul", g.add("Cast<to = 1>", sums), g.add("Mul", scale, g.number(0.004)))
        return
    settings = scalar(g, g.pick([1 / 32, 1 / 64])), g.constant(kind(g.pick([0, 7, 120])))
    x = g.add("DequantizeLinear", g.add("QuantizeLinear", x, *settings), *settings)
    convolve = len(shape) == 4 and g.chance(0.7)
    sizes = (width, shape[1], *[g.pick([1, 3])] * 2) if convolve else (shape[-1], width)
    axis = g.usually(0, 1) if convolve else g.usually(1, 0)
    scales = np.float32(g.rng.uniform(0.001, 0.004, g.pick([(), (sizes[axis],)])))
    stored = g.constant(g.rng.integers(-bytes_, bytes_, sizes, np.int8))
    weights = g.add(f"DequantizeLinear<axis = {axis}>", stored, g.constant(scales))
    g.add('Conv<auto_pad = "SAME_UPPER">' if convolve else "MatMul", x, weights)


def recurrent(g, x, shape):
    if len(shape) == 3 and shape[0] < 20:
        (op, gates), size, ways = g.pick([("LSTM", 4), ("GRU", 3)]), g.pick([3, 16, 20]), g.pick([1, 1, 2])
        direction = "bidirectional" if ways == 2 else g.usually("forward", "reverse")
        reset = g.pick([0, 1])
        more = f", linear_before_reset = {reset}" if op == "GRU" else ""
        weights = [g.weight(ways, gates * size, n, scale=n**-0.5) for n in (shape[2], size)]
        bias = g.optional(g.weight(ways, 2 * gates * size))
        g.add_many(2, f'{op}<hidden_size = {size}, direction = "{direction}"{more}>', x, *weights, *bias)


def alike(g, shape):
    return g.pick([name for name, value in g.values.items() if value.shape == shape])


def exact(g):
    return g.pick([name for name in g.values if name in g.exact])


def scalar(g, value):
    return g.constant(np.float32(value))


PATTERNS = [
    *(gelu, gate, norm, norm_operator, conv_block, conv_block, squeeze_and_excite),
    *(linear, linear, attention, rotary, quantised, recurrent),
]
