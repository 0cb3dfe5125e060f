"""precision="bfloat16" rounds the factors of products, and nothing else."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from splice_fused.generate import bfloats, jit
from splice_fused.generate.formats import BFLOATS
from splice_fused.generate.tile import Tile
from splice_fused.link import precision
from splice_fused.native import llvm
from splice_fused.native.target import TARGETS, host_target, runnable_targets
from support.models import Level, alone, assert_close, constants, graph, kernels, normal, oracle, programs
from support.rounding import WAYS, forced, rounded

ASKED = ("fused", {"precision": "bfloat16"})
native = pytest.mark.skipif(not host_target().bfloat_dot, reason="This CPU has no bfloat16 instruction.")


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


def run(way, data, feeds, **settings):
    with forced(way) as options:
        return alone(data, ("fused", options), intra_op_num_threads=2, **settings).run(None, feeds)


def assert_factors_are_rounded(way, body, x, w):
    """The result is float32's for the rounded numbers."""
    seen = x if way == "weights" else rounded(x)
    want = oracle(graph(body, {"x": x}, w=rounded(w)), {"x": seen})
    data = graph(body, {"x": x}, w=w, dynamic=True)
    assert_close(run(way, data, {"x": x}, graph_optimization_level=Level.ORT_ENABLE_EXTENDED), want)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 9, 5), (2, 33, 70), (29, 64, 17), (13, 1301, 130)])
@pytest.mark.parametrize("transposed", ["", "transA = 1", "transB = 1"])
def test_products(way, rows, depth, columns, transposed):
    x, w = normal(rows, depth), normal(depth, columns, seed=1)
    x, w = x.T.copy() if "A" in transposed else x, w.T.copy() if "B" in transposed else w
    assert_factors_are_rounded(way, f"y = Gemm<{transposed or 'alpha = 2.0'}>(x, w)", x, w)


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("pads = [3, 3, 3, 3], strides = [2, 2]", (2, 3, 17, 19), (20, 3, 7, 7)),
        ("pads = [1, 1, 1, 1]", (1, 33, 9, 7), (70, 33, 3, 3)),
        ("pads = [0, 0, 0, 0]", (1, 32, 3, 3), (24, 32, 3, 3)),
        ("group = 3, dilations = [2, 1]", (2, 15, 8, 6), (9, 5, 2, 3)),
        ("group = 1", (3, 7, 5, 5), (40, 7, 1, 1)),
        ("strides = [3]", (1, 600, 20), (8, 600, 4)),
        ("pads = [1, 0, 1, 1, 0, 1]", (2, 9, 4, 5, 6), (6, 9, 3, 2, 3)),
    ],
)
def test_convolutions(way, attributes, x, w):
    assert_factors_are_rounded(way, f"y = Conv<{attributes}>(x, w)", normal(*x), normal(*w, seed=1))


def test_a_value_that_another_node_reads_too_is_not_rounded_for_that_one(way):
    x, w = normal(9, 40), rounded(normal(40, 40))
    body = "a = Tanh(x) b = MatMul(a, w) c = Add(a, b) d = Relu(c) e = MatMul(d, w) y = Add(c, e)"
    a, y = run(way, graph(body, {"x": x}, "a y", w=w), {"x": x})
    seen = (lambda each: each) if way == "weights" else rounded
    c = a + seen(a) @ w
    assert_close([a], [np.tanh(x)])
    assert_close([y], [c + seen(np.maximum(c, 0)) @ w], 1e-4)


def test_what_only_products_read_is_stored_rounded_without_a_step_of_its_own():
    feeds = {"x": normal(4, 6, 32)}
    body = "a = Tanh(x) b = Transpose<perm = [0, 1, 2]>(a) c = MatMul(b, w) d = Relu(c) y = MatMul(d, w)"
    with forced("instruction") as options:
        assert kernels(alone(graph(body, feeds, w=normal(32, 32)), ("fused", options)), feeds) == [
            "Map",
            "Gemm",
            "Gemm",
        ]


@pytest.mark.parametrize(("queries", "keys", "size"), [(3, 1, 1), (7, 33, 5), (20, 70, 64), (9, 130, 81)])
@pytest.mark.parametrize("way", WAYS[:2])
def test_attention(way, queries, keys, size):
    q, k, v = normal(2, 3, queries, size) / 2, normal(2, 3, keys, size, seed=1), normal(2, 3, keys, size + 1, seed=2)
    feeds = {"q": q, "k": k, "v": v}
    body = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
    scores = rounded(q).astype(np.float64) @ rounded(k).swapaxes(2, 3)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    want = rounded(powers) @ rounded(v) / powers.sum(-1, keepdims=True)
    (got,) = run(way, graph(body, feeds, dynamic=True), feeds)
    assert_close([got], [want.astype(np.float32)], 2e-3)  # A power that lies between two numbers may go to either.
    assert np.median(np.abs(got - want)) < 1e-5


def test_positions_are_not_rounded(way):
    feeds = {"x": np.arange(2048, dtype=np.float32)[:, None]}
    data = graph("y = MatMul(x, w)", feeds, w=normal(1, 32))
    assert_close(run(way, data, feeds), oracle(data, feeds))


@pytest.mark.parametrize(
    "node",
    [
        "LinearRegressor<targets = 4, coefficients = {w}>",
        'SVMRegressor<kernel_type = "LINEAR", n_supports = 4, support_vectors = {w}, rho = [0.0],'
        " kernel_params = [1.0, 0.0, 1.0], coefficients = [1.0, 2.0, 3.0, 4.0]>",
    ],
    ids=["linear", "svm"],
)
def test_classical_models_are_not_rounded(way, node):
    feeds = {"x": normal(5, 12) + 2000}
    data = graph(f"y = ai.onnx.ml.{node.format(w=normal(48).round(3).tolist())}(x)", feeds)
    assert_close(run(way, data, feeds), oracle(data, feeds))


def test_a_recurrence_keeps_its_own_weights_in_float32(way):
    feeds = {"x": rounded(normal(5, 2, 9))}
    data = graph("y = GRU<hidden_size = 20>(x, w, r)", feeds, w=rounded(normal(1, 60, 9)), r=normal(1, 60, 20) / 4)
    assert_close(run(way, data, feeds), oracle(data, feeds))


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_what_is_not_finite_reaches_only_its_own_results(way, special):
    x, w = normal(1, 3, 6, 6), np.abs(normal(4, 3, 3, 3))
    x[0, 2, 3, 3] = special
    assert_factors_are_rounded(way, "y = Conv(x, w)", x, w)
    assert_factors_are_rounded(way, "y = MatMul(x, w)", x.reshape(12, 9), w.reshape(9, 12))


@pytest.mark.parametrize(
    ("body", "x", "w"), [("MatMul", (3, 512), (512, 256)), ("Conv", (1, 512, 4, 4), (256, 512, 1, 1))]
)
@pytest.mark.parametrize("target", [None, *runnable_targets()])
def test_the_weights_take_half_the_bytes_on_any_cpu(body, x, w, target):
    data = graph(f"y = {body}(x, w)", {"x": normal(*x)}, w=normal(*w))
    options = {"precision": "bfloat16", "target": target}
    (program,) = programs(alone(data, ("fused", options)))
    assert max(each.nbytes for each in constants(program)) == 512 * 256 * 2


def test_a_stored_plan_is_not_shared_between_precisions(tmp_path):
    x, w = normal(3, 512), normal(512, 256)
    data = graph("y = MatMul(x, w)", {"x": x}, w=w)
    errors = []
    for provider in [ASKED, "fused"] * 2:
        with alone(data, provider, cache_dir=tmp_path) as opened:
            errors.append(np.abs(opened.run(None, {"x": x})[0] - x @ w).max())
    assert errors[:2] == errors[2:] and errors[0] > 0.01 and errors[1] < 0.001


@pytest.mark.parametrize("value", ["float16", "bf16", True, ["bfloat16"]])
def test_another_precision_is_refused(value):
    with pytest.raises(InvalidArgument, match=r"precision is .* Use one of \['float32', 'bfloat16'\]"):
        alone(graph("y = Neg(x)", {"x": normal(1)}), ("fused", {"precision": value}))


@native
def test_the_instruction_is_used_only_if_it_agrees_with_its_twin(monkeypatch, caplog):
    assert precision.rounding("bfloat16", host_target(), None) == "operands"
    monkeypatch.setattr(precision, "_agrees_with_twin", precision._agrees_with_twin.__wrapped__)
    monkeypatch.setattr(bfloats, "add_products", lambda target, left, weights, total: total)
    monkeypatch.setattr(jit, "_names", {})
    monkeypatch.setattr(jit, "_generator_version", lambda: "faulty")
    assert precision.rounding("bfloat16", host_target(), None) == "weights"
    assert "gives wrong sums" in caplog.text


@pytest.mark.parametrize(("name", "feature"), [("avx512", "+avx512bf16"), ("neon", "+bf16")])
def test_the_tiles_of_other_cpus_compile(name, feature):
    target = TARGETS[name]._replace(features=f"{TARGETS[name].features},{feature}")
    tile = Tile(target.tile_vectors, BFLOATS)
    assert len(jit.object_code(tile, target, "tile")) < len(jit.object_code(tile, TARGETS[name], "tile"))


def test_an_arm_cpus_instructions_are_found(tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text("processor : 0\nFeatures : fp asimd asimddp svebf16 bf16\n")
    monkeypatch.setattr(llvm, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(llvm.llvm, "get_process_triple", lambda: TARGETS["neon"].triple)
    assert llvm.host()[2].endswith("+dotprod,+bf16")
