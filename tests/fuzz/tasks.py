"""What detectors, volume models, graph networks, decoders and classical pipelines add to the usual layers."""

import numpy as np

from fuzz.patterns import alike, exact, scalar
from fuzz.quantised import QUANTISED

ML = "ai.onnx.ml."


def _floats(g, count, scale=1):
    return "[" + ", ".join(f"{each:.4f}" for each in g.normal(count, scale=scale)) + "]"


def volume(g, x, shape):
    x = g.add("Unsqueeze", x, g.ints(*g.rng.permutation(5)[: 5 - len(shape)])) if len(shape) < 5 else x
    channels, sizes = g.array(x).shape[1], [g.pick([1, 2, 3]) for _ in range(3)]
    pads = [g.pick([0, size // 2]) for size in sizes * 2]
    window = f"kernel_shape = {sizes}, strides = {[g.pick([1, 1, 2]) for _ in sizes]}, pads = {pads}"
    scale, groups = max(channels * np.prod(sizes), 1) ** -0.5, g.usually(1, channels)
    match g.rng.integers(5):
        case 0:
            g.add(f"MaxPool<{window}>", x)
        case 1:
            g.add(f"AveragePool<{window}, count_include_pad = {g.pick([0, 1])}>", x)
        case 2:
            g.add(f"ConvTranspose<{window}>", x, g.weight(channels, 3, *sizes, scale=scale))
        case _:
            filters = groups * g.pick([1, 8])
            weights = g.weight(filters, channels // groups, *sizes, scale=scale)
            more = f"group = {groups}, dilations = {[g.usually(1, 2), 1, 1]}"
            g.add(f"Conv<{window}, {more}>", x, weights, *g.optional(g.weight(filters)))


def einsum(g, x, shape):
    sizes = dict(zip("abcdefgh", shape, strict=False)) | {"y": g.pick([1, 5]), "z": g.pick([2, 17])}
    terms, inputs = ["abcdefgh"[: len(shape)]], [x]
    for _ in range(g.pick([0, 1, 1, 1, 2])):
        terms.append("".join(g.rng.permutation(list(sizes))[: g.pick([1, 2, 2, 3])]))
        inputs.append(g.pick([g.constant, g.feed])(g.normal(*(sizes[letter] for letter in terms[-1]), scale=0.3)))
    result = "".join(letter for letter in g.rng.permutation(sorted(set("".join(terms)))) if g.chance(0.65))
    equation = ",".join(terms) + g.usually(f"->{result}", "")
    if all(term[0] == "a" for term in (*terms, result or " ")) and "->" in equation and g.chance(0.5):
        equation = equation.replace("a", "...")
    g.add(f'Einsum<equation = "{equation}">', *inputs)


def top_k(g, x, shape):
    x = exact(g)
    x = g.add("Round", x) if g.chance(0.3) else x
    axis = int(g.rng.integers(g.array(x).ndim))
    k = g.pick([g.constant, g.constant, g.feed])(g.rng.integers(1, g.array(x).shape[axis] + 1, 1))
    g.add_many(2, f"TopK<axis = {axis}, largest = {g.pick([0, 1])}>", x, k)


def boxes(g, x, shape):
    images, count = g.pick([1, 2]), g.pick([1, 7, 40])
    corners = g.feed(np.float32(g.rng.integers(1, 12, (images, count, 4))))
    scores = g.feed(g.normal(images, g.pick([1, 3]), count))
    limits = [g.ints(g.pick([1, 5, 2**40])), scalar(g, g.pick([0.013, 0.417])), scalar(g, 0.1)][: g.pick([1, 2, 3, 3])]
    kept = g.add(f"NonMaxSuppression<center_point_box = {g.pick([0, 1])}>", corners, scores, *limits)
    if g.chance(0.6):
        chosen = g.add("Gather<axis = 1>", kept, g.constant(np.int64(2)))
        g.add("Mul", g.add("Gather<axis = 1>", corners, chosen), scalar(g, 0.1))


def sample(g, x, shape):
    if len(shape) != 4:
        return
    if g.chance(0.5):
        grid = g.feed(np.float32(g.rng.uniform(-1.3, 1.3, (shape[0], g.pick([1, 5]), g.pick([3, 17]), 2))))
        mode, padding = g.pick(["bilinear", "bilinear", "nearest"]), g.pick(["zeros", "border"])
        g.add(f'GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {g.pick([0, 1])}>', x, grid)
        return
    count, way = g.pick([1, 4]), g.pick(["half_pixel", "output_half_pixel"])
    starts = g.rng.uniform(-3, [2 * shape[3], 2 * shape[2]], (count, 2))
    rois = g.feed(np.float32(np.hstack([starts, starts + g.rng.uniform(0.1, 12, (count, 2))])))
    settings = f'mode = "{g.pick(["avg", "max"])}", sampling_ratio = {g.pick([0, 2])}, spatial_scale = 0.5'
    settings += f', output_height = 2, output_width = 3, coordinate_transformation_mode = "{way}"'
    g.add(f"RoiAlign<{settings}>", x, rois, g.feed(g.rng.integers(shape[0], size=count)))


def scatter(g, x, shape):
    count, reduction = g.pick([1, 6]), g.pick(["add", "add", "mul", "max", "min"])
    rows, updates = g.rng.integers(-shape[0], shape[0], count), g.weight(count, *shape[1:])
    if g.chance(0.3):
        g.add(f'ScatterND<reduction = "{reduction}">', x, g.feed(rows[:, None]), updates)
        return
    indices = g.add("Expand", g.feed(rows.reshape(-1, *[1] * (len(shape) - 1))), g.ints(count, *shape[1:]))
    indices = g.usually(indices, g.feed(g.rng.integers(shape[0], size=(count, *shape[1:]))))
    g.add("GatherElements", g.add(f'ScatterElements<reduction = "{reduction}">', x, indices, updates), indices)


def loop(g, x, shape):
    """Enough trips for native ones: with a state that grows, an early end, or sizes that are read from a list."""
    other, b = alike(g, shape), f"b{len(g.lines)}"
    trips, stop = g.pick([6, 9, 20]), g.feed(np.int64(g.pick([3, 7, 99])))
    going = g.pick([f"Identity({b}c)", f"Less({b}i, {stop})"])
    ends = g.feed(g.rng.integers(0, shape[0] + 1, trips))
    step = g.pick(
        [
            f"{b}u = Mul({b}s, {other}) {b}t = Tanh({b}u) {b}y = Neg({b}t)",
            f"{b}t = Concat<axis = {g.pick([0, -1])}>({b}s, {other}) {b}y = ReduceMax<keepdims = 0>({b}t)",
            f"""{b}e = Gather({ends}, {b}i) {b}f = Unsqueeze({b}e, {b}z) {b}p = Slice({other}, {b}z, {b}f, {b}z)
            {b}y = ReduceSum({b}p, {b}z) {b}t = Identity({b}s)""",
        ]
    )
    constants = f"{b}z = Constant<value = int64[1] {{0}}>()"
    body = f"step (int64 {b}i, bool {b}c, {b}s) => ({b}d, {b}t, {b}y) {{ {constants} {b}d = {going} {step} }}"
    limits = g.constant(np.int64(trips)), g.constant(np.array(True))
    g.add_many(2, f"Loop<body = {body}>", *limits, x, captures=[other, stop, ends])


def scan(g, x, shape):
    b, axis = f"b{len(g.lines)}", int(g.rng.integers(len(shape)))
    body = f"step ({b}s, {b}x) => ({b}t, {b}y) {{ {b}u = Add({b}s, {b}x) {b}t = Tanh({b}u) {b}y = Mul({b}t, {b}x) }}"
    settings = f"num_scan_inputs = 1, scan_input_axes = [{axis}], scan_input_directions = [{g.pick([0, 1])}]"
    g.add_many(2, f"Scan<body = {body}, {settings}>", g.weight(*shape[:axis], *shape[axis + 1 :]), x, captures=[x])


def classical(g, x, shape):
    x = g.add("Flatten<axis = -1>", x) if len(shape) != 2 else x
    width, transform = shape[-1], f'post_transform = "{g.pick(["NONE", "SOFTMAX", "LOGISTIC"])}"'
    kernel = f'kernel_type = "{g.pick(["LINEAR", "POLY", "RBF", "SIGMOID"])}", kernel_params = [0.05, 0.5, 2.0]'
    kernel += f", support_vectors = {_floats(g, 5 * width)}"
    match g.rng.integers(6):
        case 0:
            g.add(f'{ML}Normalizer<norm = "{g.pick(["L1", "L2"])}">', x)
        case 1:
            weights = f"coefficients = {_floats(g, 3 * width, width**-0.5)}, intercepts = {_floats(g, 3)}"
            g.add_many(2, f"{ML}LinearClassifier<{weights}, classlabels_ints = [4, 2, 9], {transform}>", x)
        case 2:
            weights = f"coefficients = {_floats(g, width, width**-0.5)}, intercepts = {_floats(g, 1)}"
            g.add(f"{ML}LinearRegressor<{weights}>", x)
        case 3:
            g.add(f"{ML}SVMRegressor<{kernel}, n_supports = 5, coefficients = {_floats(g, 5)}, rho = [0.1]>", x)
        case 4:
            codes = g.feed(g.rng.integers(-2, 6, g.pick([(3,), (2, 19)])))
            codes = g.add(f"{ML}LabelEncoder<keys_int64s = [1, -2, 4], values_int64s = [0, 3, 1]>", codes)
            g.add(f"{ML}OneHotEncoder<cats_int64s = [3, 0, 1]>", codes)
        case _:
            g.add(f"{ML}ArrayFeatureExtractor", x, g.ints(*g.rng.integers(width, size=3)))


def doubles(g, x, shape):
    y = g.add("Cast<to = 11>", x)
    for _ in range(g.pick([1, 2, 3])):
        depth = g.array(y).shape[-1]
        weights = np.float64(g.normal(depth, g.pick([1, 5, 40]), scale=max(depth, 1) ** -0.5))
        match g.rng.integers(5):
            case 0:
                y = g.add(g.pick(["Tanh", "Sigmoid", "Relu", "Softmax", "Transpose"]), y)
            case 1:
                y = g.add(g.pick(["Add", "Mul", "Max"]), y, g.constant(weights[:, 0]))
            case 2:
                y = g.add(g.pick(["ReduceMean", "ReduceMax", "CumSum"]), y, g.ints(g.rng.integers(len(shape))))
            case _:
                y = g.add("MatMul", y, g.pick([g.constant, g.feed])(weights))
    g.add("Cast<to = 1>", y)


TASKS = [*QUANTISED, doubles, volume, einsum, top_k, boxes, sample, scatter, loop, scan, classical]
