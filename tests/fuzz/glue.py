"""What lies between the layers of real models: shape arithmetic, masks, integers, indices and control flow."""

import re

import numpy as np

from fuzz.patterns import alike, exact, scalar


def sizes(g, x, shape):
    measured, axis = g.add("Shape", x), int(g.rng.integers(len(shape)))
    size = g.add("Gather", measured, g.constant(np.int64(axis)))
    match g.rng.integers(5):
        case 0:
            g.add("Reshape", x, g.add("Concat<axis = 0>", g.add("Unsqueeze", size, g.ints(0)), g.ints(-1)))
        case 1:
            end = g.add(g.pick(["Div", "Sub", "Mod", "Min"]), g.add("Unsqueeze", size, g.ints(0)), g.ints(2))
            g.add("Slice", x, *[g.ints(0), end][:: g.usually(1, -1)], g.ints(axis))
        case 2:
            steps = g.add("Range", g.constant(np.int64(0)), size, g.constant(np.int64(g.usually(1, 2))))
            g.add(f"Gather<axis = {axis}>", x, steps)
        case 3:
            g.add("Add", x, g.add("ConstantOfShape<value = float[1] {0.5}>", measured))
        case _:
            g.add("Mul", x, g.add("Sqrt", g.add("Cast<to = 1>", size)))


def mask(g, x, shape):
    source = exact(g)
    flags = g.add(g.pick(["Greater", "Less", "Equal"]), source, g.number(g.pick([0, 0.5])))
    if g.chance(0.3):
        flags = g.add(g.pick(["And", "Or"]), g.add("Not", flags), g.add("Less", source, g.number(1)))
    if g.chance(0.3):
        g.add("Cast<to = 1>", flags)
    else:
        g.add("Where", flags, *g.rng.permutation([alike(g, g.array(source).shape), g.number(-2)]))


def integers(g, x, shape):
    dtype = g.pick([np.int64, np.int64, np.int32, np.uint8, np.int8])
    value = g.feed(g.rng.integers(-100, 100, shape[-2:]).astype(dtype))
    for _ in range(g.pick([1, 2, 3])):
        op = g.pick(["Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod = 1>", "Max", "Min", "BitwiseXor"])
        value = g.add(op, value, g.constant(g.rng.choice([-7, -2, 3, 5], g.pick([(), shape[-1:]])).astype(dtype)))
    g.add("Add", x, g.add("Mul", g.add("Cast<to = 1>", value), scalar(g, 0.01)))


def index(g, x, shape):
    axis, given = int(g.rng.integers(len(shape))), g.pick([g.feed, g.feed, g.constant])
    match g.rng.integers(4):
        case 0:
            indices = g.rng.integers(-shape[axis], shape[axis], g.pick([(), (0,), (5,), (2, 3)]))
            g.add(f"Gather<axis = {axis}>", x, given(indices.astype(g.pick([np.int32, np.int64]))))
        case 1:
            g.add(f"GatherElements<axis = {axis}>", x, given(g.rng.integers(-shape[axis], shape[axis], shape)))
        case 2:
            rows = g.rng.permutation(shape[0])[: g.pick([1, 2])].reshape(-1, 1)
            g.add("ScatterND", x, g.constant(rows), g.weight(len(rows), *shape[1:]))
        case _:
            g.add(f"ArgMax<axis = {axis}, keepdims = {g.pick([0, 1])}>", exact(g))


def rearrange(g, x, shape):
    axis = int(g.rng.integers(len(shape)))
    match g.rng.integers(7):
        case 0:
            cut = int(g.rng.integers(shape[axis] + 1))
            parts = g.add_many(2, f"Split<axis = {axis}>", x, g.ints(cut, shape[axis] - cut))
            g.add(f"Concat<axis = {axis}>", g.add("Relu", parts[1]), parts[0])
        case 1:
            g.add("Tile", x, g.ints(*(g.pick([1, 1, 2]) for _ in shape)))
        case 2:
            g.add(f"Flatten<axis = {axis}>", x)
        case 3:
            g.add("Unsqueeze", x, g.ints(axis))
        case 4:
            g.add(f"Trilu<upper = {g.pick([0, 1])}>", x, g.constant(np.int64(g.pick([-1, 0, 2]))))
        case 5:
            g.add(f"CumSum<reverse = {g.pick([0, 1])}>", x, g.constant(np.int64(axis)))
        case _:
            g.add("Slice", x, g.ints(1), g.ints(g.pick([1, 1, 2])), g.ints(axis))


def arithmetic(g, x, shape):
    match g.rng.integers(6):
        case 0:
            g.add(g.pick(["Log", "Sqrt", "Reciprocal"]), g.add("Add", g.add("Abs", x), g.number(0.5)))
        case 1:
            g.add(g.pick(["Softplus", "Elu", "Selu", "Softsign", "Mish", "Sin", "Cos", "Atan"]), x)
        case 2:
            g.add("Clip", x, *(g.pick(["", scalar(g, bound), scalar(g, bound)]) for bound in (-1, g.usually(1, -2))))
        case 3:
            g.add(g.pick(["Floor", "Ceil", "Round", "Sign"]), exact(g))
        case 4:
            g.add("PRelu", x, g.weight(*shape[-1:]))
        case _:
            op = g.pick(["ReduceMin", "ReduceL2", "ReduceL1", "ReduceSumSquare", "ReduceLogSumExp"])
            g.add(f"{op}<keepdims = {g.pick([0, 1])}>", x, g.ints(g.rng.integers(len(shape))))


def control(g, x, shape):
    other, own = alike(g, shape), f"b{len(g.lines)}"
    if g.chance(0.5):
        first = f"yes () => ({own}y) {{ {own}y = Mul({x}, {other}) }}"
        second = f"no () => ({own}n) {{ {own}n = Tanh({x}) }}"
        flag = g.pick([g.feed, g.constant])(np.array(g.chance(0.5)))
        g.add_many(1, f"If<then_branch = {first}, else_branch = {second}>", flag, captures=[x, other])
    else:
        ports = f"(int64 {own}i, bool {own}c, {own}s) => ({own}d, {own}t)"
        body = f"step {ports} {{ {own}d = Identity({own}c) {own}t = Add({own}s, {other}) }}"
        g.add_many(1, f"Loop<body = {body}>", g.constant(np.int64(g.pick([0, 1, 3]))), "", x, captures=[other])


def into_branches(g, outputs):
    """Move the last nodes into both branches of an If. The second negates its floats."""
    first = int(g.rng.integers(len(g.lines)))
    tail = "\n".join(g.lines[first:])
    inner = {name for line in g.lines[first:] for name in re.findall(r"v\d+", line.partition("=")[0])}
    results = [name for name in outputs if name in inner]

    def branch(mark, on_floats):
        nodes = re.sub(r"\bv\d+\b", lambda found: mark + found[0] if found[0] in inner else found[0], tail)
        for name in results:
            nodes += f" {mark}r{name} = {on_floats if name in g.values else 'Identity'}({mark}{name})"
        return f"{mark} () => ({', '.join(f'{mark}r{name}' for name in results)}) {{ {nodes} }}"

    both = f"then_branch = {branch('t', 'Identity')}, else_branch = {branch('e', 'Neg')}"
    g.lines[first:] = [f"flag = Not({g.feed(g.chance(0.5))})", f"{', '.join(results)} = If<{both}>(flag)"]


GLUE = [sizes, sizes, mask, integers, index, rearrange, rearrange, arithmetic, arithmetic, control]
