"""Generated graphs, on every provider and optimisation level, against the reference and onnxruntime."""

import contextlib
import itertools
import re
import shutil
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime

import splice
from fuzz import IN_PEER
from fuzz.contrib import CONTRIB
from fuzz.glue import GLUE, into_branches
from fuzz.graph import Graph
from fuzz.patterns import PATTERNS
from fuzz.shrink import shrink
from fuzz.tasks import TASKS
from splice.errors import InvalidArgument, InvalidModel
from splice.testing.case import GRAPHS, Case, save_case
from splice.testing.judge import Tolerance, difference
from splice.testing.random_graph import _MOVES as MOVES
from splice.testing.reference import reference_session
from splice.testing.written import from_text

Level = splice.GraphOptimizationLevel
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 33]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40]
PEER = "onnxruntime"
onnxruntime.set_default_logger_severity(4)


@dataclass(frozen=True)
class Subject:
    provider: str
    level: Level = Level.ORT_DISABLE_ALL
    options: tuple = ()
    threads: int = 1

    def open(self, model):
        if self.provider == PEER:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            return onnxruntime.InferenceSession(model, options)
        options = splice.SessionOptions(
            graph_optimization_level=self.level, intra_op_num_threads=self.threads, log_severity_level=4
        )
        return splice.InferenceSession(model, options, [(self.provider, dict(self.options))])

    def __str__(self):
        return " ".join([self.provider, self.level.name, *(f"{key}={value}" for key, value in self.options)])


def generate(seed):
    """A random case. It is built for its first feeds; the others have special values, or other shapes."""
    rng = np.random.default_rng(seed)
    g = Graph(rng)
    shape = [g.pick(SIZES) for _ in range(g.pick([1, 2, 3, 3, 3, 4, 4, 4, 4]))]
    shape[0] = g.pick([1, 1, 2, 3]) if len(shape) > 2 else shape[0]
    for _ in range(g.pick([1, 1, 2])):
        g.feed(g.normal(*shape))
    nodes = g.pick([2, 2, 2, 3, 3, 4, 5, 9])
    while len(g.lines) < nodes:
        x = list(g.values)[-1] if g.chance(0.7) else g.pick(list(g.values))
        with contextlib.suppress(InvalidArgument, InvalidModel, ValueError, IndexError, ZeroDivisionError):
            g.pick(g.pick([MOVES, MOVES, PATTERNS, PATTERNS, GLUE, CONTRIB, TASKS]))(g, x, g.values[x].shape)
    read = {word for line in g.lines for word in line.partition("=")[2].translate(_SPACED).split()}
    outputs = [name for name in g.made if name not in read or g.chance(0.1)]
    dynamic = g.chance(0.5)
    if seed % 11 == 0:
        into_branches(g, outputs)
    model = from_text("\n".join(g.lines), g.feeds, outputs, g.weights, dynamic)

    special = g.feeds["x0"].copy()
    special.flat[rng.integers(special.size, size=2)] = rng.choice(SPECIAL, 2)
    if re.search(b"Einsum|GridSample|RoiAlign|MatMulNBits", model):
        special[np.isinf(special)] = np.nan  # Times a weight that may round to 0, or summed in any order, it is either.
    runs = [g.feeds, g.feeds | {"x0": special}]
    if dynamic:
        axis = rng.integers(len(shape))
        other = [g.pick([0, 1, size + 1, 2 * size + 3]) if i == axis else size for i, size in enumerate(shape)]
        runs.append(g.feeds | {name: g.normal(*other) for name, x in g.feeds.items() if _is_like(x, special)})
    return Case(f"graph {seed}", GRAPHS, model, runs)


_SPACED = str.maketrans("(),", "   ")


def _is_like(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def subjects(case, seed):
    """What the case is run on. A level is left out where it has nothing to do: no node to fold, or no convolution."""
    graph = onnx.ModelProto.FromString(case.model).graph
    weights = {"", *(tensor.name for tensor in graph.initializer)}
    folds = any(node.op_type == "Shape" or weights.issuperset(node.input) for node in graph.node)
    levels = [Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_ALL]
    if folds:
        levels.insert(1, Level.ORT_ENABLE_BASIC)
    target = (("target", {0: "avx2", 1: "sse2"}.get(seed % 16)),)
    guarded = (*target, ("guard_pages", True))
    threads = 2 if seed % 7 == 0 else 1
    found = [Subject("fused", level, guarded, threads) for level in levels]
    if any(node.op_type == "Conv" for node in graph.node):
        found.append(Subject("fused", Level.ORT_ENABLE_EXTENDED, guarded, threads))
    if seed % 3 == 0:  # Only the real arena shows a buffer that is reused too early.
        found.append(Subject("fused", Level.ORT_ENABLE_ALL, target, threads))
    found += [Subject("torch", level) for level in levels]
    if folds:
        found.append(Subject("numpy", Level.ORT_ENABLE_ALL))
    return [*found, Subject(PEER)]


def answers(session, runs):
    """The outputs for each set of feeds, or None for feeds that the graph cannot take."""
    found = []
    for feeds in runs:
        try:
            found.append(session.run(None, feeds))
        except InvalidArgument:
            found.append(None)
    return found


def fault(case, subject, expected=None):
    """What is wrong and with which feeds, or None."""
    expected = expected or answers(reference_session(case.model), case.feeds)
    if subject.provider == PEER:
        return _third_opinion(case, subject, expected[0])
    try:
        session = subject.open(case.model)
        results = answers(session, case.feeds)
    except Exception as error:
        return f"{type(error).__name__}: {error}", None
    for which, (got, want) in enumerate(zip(results, expected, strict=True)):
        if want is None:
            continue
        if found := "it refused the feeds" if got is None else _wrong(got, want, case, which, subject.provider):
            return found, which
        if found := false_size(session, want):
            return found, which
    return None


def false_size(session, results):
    """The first output whose shape is not what `get_outputs` states, or None. It states no shape by an empty list."""
    for stated, result in zip(session.get_outputs(), results, strict=True):
        if stated.shape and isinstance(result, np.ndarray):
            sizes = zip(stated.shape, result.shape, strict=False)
            if len(stated.shape) != result.ndim or any(isinstance(a, int) and a != b for a, b in sizes):
                return f"get_outputs states {stated.shape} for {stated.name}, which is {list(result.shape)}"
    return None


def _third_opinion(case, subject, want):
    """Where onnxruntime differs from the reference, on ordinary values alone: it drops NaN in many operators."""
    # Without VNNI its int8 sums saturate, and an empty input to a recurrent layer aborts the process.
    if re.search(b"MatMulInteger|QLinearConv|QLinearMatMul|QGemm", case.model) or (
        re.search(b"LSTM|GRU", case.model) and not all(y.size for y in want)
    ):
        return None
    # With weights of no rows, its QAttention never writes the projections, and reads what the memory held.
    if b"QAttention" in case.model and any(
        tensor.dims[:1] == [0] and len(tensor.dims) == 2
        for tensor in onnx.ModelProto.FromString(case.model).graph.initializer
    ):
        return None
    IN_PEER.value = True
    try:
        got = subject.open(case.model).run(None, case.feeds[0])
    except Exception:  # It lacks the operator for this type, or refuses empty tensors.
        return None
    finally:
        IN_PEER.value = False
    found = _wrong(got, want, case, 0)
    return (found, 0) if found else None


def _wrong(got, want, case, which, provider=None):
    """The first difference, or None.

    Floats must agree to 1e-4 of the largest value or of 1, or as well as the reference does with itself.
    For the latter the feeds are moved by a few roundings. That tells a badly conditioned graph from a fault.
    """
    # A weight that underflows to 0 turns an infinity into NaN. So does torch's taking a chunk of tokens at once.
    if b"Softmax" in case.model or (provider == "torch" and b"LinearAttention" in case.model):
        pairs = zip(got, want, strict=True)
        got = [np.where(np.isnan(a) & np.isinf(b), b, a) if _is_like(a, b) else a for a, b in pairs]
    scales = [np.abs(y[np.isfinite(y)]).max(initial=1) if y.dtype.kind == "f" else 0 for y in want]

    def first(allowances):
        found = (difference(a, b, Tolerance(fixed=(0, atol))) for a, b, atol in zip(got, want, allowances, strict=True))
        return next((f"output {i}: {each.kind}: {each.detail}" for i, each in enumerate(found) if each), None)

    allowances = [1e-4 * scale for scale in scales]
    if not first(allowances):
        return None
    rng, session = np.random.default_rng(0), reference_session(case.model)
    for _ in range(4):
        feeds = {
            name: np.asarray(x * rng.uniform(1 - 1e-6, 1 + 1e-6, x.shape), x.dtype) if x.dtype.kind == "f" else x
            for name, x in case.feeds[which].items()
        }
        for i, (moved, y) in enumerate(zip(session.run(None, feeds), want, strict=True)):
            if y.dtype.kind == "f":
                with np.errstate(invalid="ignore"):
                    change = np.abs(moved - y)
                allowances[i] = max(allowances[i], 4 * change[np.isfinite(change)].max(initial=0))
    return first(allowances)


def faults(seed):
    """The faults of one seed, each with its subject and the case cut down to the feeds that show it."""
    case = generate(seed)
    expected = answers(reference_session(case.model), case.feeds)
    assert expected[0] is not None, f"The reference refuses the feeds for which {case.name} was built."
    for subject in subjects(case, seed):
        if found := fault(case, subject, expected):
            detail, which = found
            yield subject, detail, case if which is None else replace(case, feeds=[case.feeds[which]])


def findings(seed, folder):
    """One line for each provider that fails. Its case is shrunk and saved in `folder`."""
    for _, group in itertools.groupby(faults(seed), lambda each: each[0].provider):
        subject, detail, case = next(group)
        small = shrink(case, lambda each, subject=subject: fault(each, subject))
        place = folder / f"{seed}-{subject.provider}"
        shutil.rmtree(place, ignore_errors=True)
        save_case(small, (), place)
        operators = " ".join(node.op_type for node in onnx.ModelProto.FromString(small.model).graph.node)
        yield f"{subject}: [{operators}] {(fault(small, subject) or [detail])[0]}"
