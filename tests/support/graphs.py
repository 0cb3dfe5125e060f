"""Seeded random graphs of what the fused provider runs, with shared and exposed inner values and open sizes."""

import numpy as np

from support.models import graph, ints, session


class RandomGraph:
    """Nodes are tried on the numpy provider as they are added, so the graph is valid for its first feeds."""

    def __init__(self, seed, nodes=12):
        self.rng = rng = np.random.default_rng(seed)
        shape = [(2, 9, 7, 10), (1, 24, 6, 5), (3, 17, 33), (5, 70), (2, 3, 1, 19), (2, 16, 12)][rng.integers(6)]
        self.feeds = {"x": rng.standard_normal(shape).astype(np.float32)}
        self.values, self.weights, self.lines = dict(self.feeds), {}, []
        while len(self.lines) < nodes:
            name = list(self.values)[-1] if rng.random() < 0.7 else self.pick(list(self.values))
            self.pick(MOVES)(self, name, self.values[name].shape)
        *inner, last = list(self.values)[1:]
        outputs = [last, *(name for name in inner if rng.random() < 0.2)]
        self.text = "\n".join(self.lines)
        self.model = graph(self.text, self.feeds, " ".join(outputs), dynamic=rng.random() < 0.5, **self.weights)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def weight(self, *shape, scale=1):
        return self.constant((self.rng.standard_normal(shape) * scale).astype(np.float32))

    def add(self, op, *inputs):
        name = f"v{len(self.lines)}"
        line = f"{name} = {op}({', '.join(inputs)})"
        feeds = {each: (self.values | self.weights)[each] for each in inputs}
        (value,) = session(graph(line, feeds, name), "numpy", log_severity_level=4).run(None, feeds)
        self.lines.append(line)
        self.values[name] = value
        return name


def unary(g, x, shape):
    g.add(g.pick(["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "HardSwish", "LeakyRelu", "Identity"]), x)


def binary(g, x, shape):
    alike = [name for name, value in g.values.items() if value.shape == shape]
    partial = [size if g.rng.random() < 0.5 else 1 for size in shape[g.rng.integers(len(shape) + 1) :]]
    inputs = [x, g.pick(alike) if g.rng.random() < 0.6 else g.weight(*partial)]
    g.add(g.pick(["Add", "Add", "Sub", "Mul", "Max"]), *g.rng.permutation(inputs))


def window(g, sizes):
    kernel = [min(size, g.pick([1, 2, 3, 3, 3])) for size in sizes]
    pads = [int(g.rng.integers(taps)) for taps in kernel * 2]
    return kernel, f"kernel_shape = {kernel}, pads = {pads}, strides = {[g.pick([1, 1, 1, 2]) for _ in sizes]}"


def conv(g, x, shape):
    if len(shape) in (3, 4):
        group = g.pick([1, 1, 1, *(n for n in (2, 3, shape[1]) if shape[1] % n == 0)])
        filters = group * (g.pick([1, 2, 5]) if group > 1 else g.pick([3, 16, 21, 40, 72]))
        kernel, attributes = window(g, shape[2:])
        weights = g.weight(filters, shape[1] // group, *kernel, scale=(group / shape[1] / np.prod(kernel)) ** 0.5)
        g.add(f"Conv<group = {group}, {attributes}>", x, weights, *[g.weight(filters)] * g.pick([0, 1]))


def pool(g, x, shape):
    if len(shape) in (3, 4):
        g.add(g.pick(["MaxPool<{}>", "AveragePool<{}>", "GlobalAveragePool"]).format(window(g, shape[2:])[1]), x)


def matmul(g, x, shape):
    if len(shape) > 1 and g.rng.random() < 0.4:
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        g.add("MatMul", g.add("Tanh", x), g.add(f"Transpose<perm = {order}>", x))
    elif shape:
        batch = shape[1:-2] if g.rng.random() < 0.3 else ()
        g.add("MatMul", x, g.weight(*batch, shape[-1], g.pick([1, 7, 16, 40]), scale=shape[-1] ** -0.5))


def statistic(g, x, shape):
    if shape:
        axes = g.rng.permutation(len(shape))[: g.rng.integers(1, 3)]
        op = g.pick(["Softmax", "LogSoftmax", "LayerNormalization", "ReduceMean", "ReduceMax", "ReduceSum"])
        if op.startswith("Reduce"):
            reduced = g.add(f"{op}<keepdims = {(keep := g.pick([0, 1, 1]))}>", x, g.constant(ints(*axes)))
            if keep and g.rng.random() < 0.7:
                g.add("Sub", x, reduced)
        elif op == "LayerNormalization":
            g.add(f"{op}<axis = {axes[0]}, epsilon = 0.1>", x, g.weight(*shape[axes[0] :]))
        else:
            g.add(f"{op}<axis = {axes[0]}>", x)


def move(g, x, shape):
    if not shape:
        return
    axis = int(g.rng.integers(len(shape)))
    match g.rng.integers(6):
        case 0:
            g.add(f"Transpose<perm = {g.rng.permutation(len(shape)).tolist()}>", x)
        case 1:
            dims = [[0] * axis + [-1], [-1, *shape[axis:]], [*shape[:axis], 1, *shape[axis:]], list(shape[::-1])]
            g.add("Reshape", x, g.constant(ints(*g.pick(dims))))
        case 2:
            start, end, step = g.pick([(shape[axis] // 2, 99, 1), (0, 2**63 - 1, 2), (-1, -(2**63), -1), (-2, 99, 1)])
            g.add(
                "Slice", x, *(g.constant(ints(value)) for value in (start, end + shape[axis] * (end == 99), axis, step))
            )
        case 3:
            indices = g.rng.integers(-shape[axis], shape[axis], g.pick([(), (1,), (4,), (2, 3)]))
            g.add(f"Gather<axis = {axis}>", x, g.constant(indices))
        case 4 if np.prod(shape) < 5000:
            g.add("Expand", x, g.constant(ints(2, *(3 if size == 1 else 1 for size in shape))))


def concat(g, x, shape):
    if shape and np.prod(shape) < 20000:
        axis = int(g.rng.integers(len(shape)))
        rest = shape[:axis] + shape[axis + 1 :]
        alike = [
            n for n, v in g.values.items() if v.ndim == len(shape) and v.shape[:axis] + v.shape[axis + 1 :] == rest
        ]
        g.add(f"Concat<axis = {axis}>", *g.rng.permutation([x, *(g.pick(alike) for _ in range(g.pick([1, 2])))]))


MOVES = [unary, binary, binary, conv, conv, pool, matmul, statistic, move, move, concat]
