import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import splice
from splice.cli import main
from support.cards import CHAIN, Card, homes, reasons, run_chain, spec
from support.models import alone, model, normal, session

STATIC = spec(static_shapes=True)


def test_each_shape_is_compiled_once_and_none_before_it_arrives():
    compiled = []
    opened = alone(CHAIN, (STATIC, {"compiled": compiled}))
    assert compiled == [] and "when feeds arrive" in str(opened.explain())
    assert opened.get_outputs()[0].shape == ["n", 32]
    for rows in (3, 2, 3, 2):
        assert run_chain(opened, rows) == ["card"] * 5
    assert compiled == [(3, 32), (2, 32)]


def test_only_the_latest_plans_are_kept_and_the_user_is_told():
    compiled = []
    opened = session(CHAIN, (STATIC, {"compiled": compiled}))
    for rows in (*range(1, 10), 9, 1):
        run_chain(opened, rows)
    assert [shape[0] for shape in compiled] == [*range(1, 10), 1]
    assert "Pad the feeds" in opened.explain().to_dict()["warnings"][0]


def test_resize_compiles_at_once():
    compiled = []
    opened = session(CHAIN, (STATIC, {"compiled": compiled}))
    opened.resize({"x": [5, 32]})
    assert compiled == [(5, 32)] and homes(opened) == ["card"] * 5


def test_inner_tensors_and_bindings_get_fixed_shapes_too():
    compiled, x = [], normal(2, 32)
    opened = alone(CHAIN, (STATIC, {"compiled": compiled}))
    a, b = opened.run(["a", "b"], {"x": x})
    np.testing.assert_array_equal(b, np.maximum(a, 0))
    binding = opened.io_binding()
    binding.bind_cpu_input("x", normal(7, 32))
    binding.bind_output("y")
    opened.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == (7, 32) and set(compiled) == {(2, 32), (7, 32)}


def test_a_shape_that_depends_on_values_is_not_offered():
    text = "(float[n] x, bool[n] m) => (float[k] y) { [early] a = Neg(x)  b = Compress(a, m)  [late] y = Neg(b) }"
    opened = session(model(text), STATIC)
    assert opened.run(None, {"x": np.float32([1, 2, 3]), "m": np.array([1, 0, 1], bool)})[0].tolist() == [1, 3]
    assert homes(opened) == ["card", "numpy", "numpy"] and "fixed shapes" in reasons(opened)["late"]


def test_a_kernel_is_never_given_another_shape_than_it_was_compiled_for():
    twice = splice.OpTable("twice")
    twice.op("Twice", domain="test", infer=lambda node, ctx: [(np.float32, [2])])(lambda x: np.tile(x, 2)[: int(x[0])])
    seen = []
    watching = (STATIC, {"after": lambda node, y: seen.append(y.shape) or y})
    opened = session(model("(float[2] x) => (float[k] y) { a = test.Twice(x)  y = Neg(a) }"), watching, twice.spec())
    for _ in range(8):  # Results are checked only in the first runs.
        opened.run(None, {"x": np.float32([2, 5])})
    assert opened.run(None, {"x": np.float32([3, 5])})[0].tolist() == [-3, -5, -3]
    assert set(seen) == {(2,)} and "compiled for 'a' as [2]" in str(opened.explain())


def test_wrong_feeds_are_refused_before_anything_is_compiled():
    with pytest.raises(splice.errors.InvalidArgument, match="must have shape"):
        session(CHAIN, STATIC).run(None, {"x": normal(2, 31)})


@pytest.mark.parametrize(
    "command, expected",
    [
        (["run"], "[5, 32]"),
        (["explain"], "1 partition"),
        (["bench", "--seconds", "0.01"], "[5, 32]"),
        (["profile"], "in all"),
    ],
)
def test_commands_take_dim(command, expected, tmp_path, capsys):
    (path := tmp_path / "chain.onnx").write_bytes(CHAIN)
    assert main([*command, str(path), "--dim", "n=5"]) == 0
    assert expected in capsys.readouterr().out
    assert main([*command, str(path), "--dim", "m=5"]) == 1
    assert "The open dimensions are 'n'" in capsys.readouterr().err


def test_shapes_stay_fixed_after_an_expand_as_torch_exports_it():
    data = model(
        """(float[n, 2] x, float[1, 2] row) => (float[n, 2] y) {
            rows = Shape <end = 1> (x)  sizes = Concat <axis = 0> (rows, keep)  rank = Shape(sizes)
            ones = ConstantOfShape <value = int64[1] {1}> (rank)  marks = Mul(ones, keep)
            kept = Equal(sizes, marks)  target = Where(kept, ones, sizes)
            wide = Expand(row, target)  y = Add(x, wide) }""",
        keep=[-1],
    )
    compiled = []
    opened = session(data, (STATIC, {"compiled": compiled}))
    feeds = {"x": np.ones((3, 2), np.float32), "row": np.float32([[1, 2]])}
    assert opened.run(None, feeds)[0].tolist() == [[2, 3]] * 3
    assert compiled == [(3, 2)] and homes(opened)[-1] == "card"


def test_a_known_shape_runs_while_another_is_compiled():
    compiling, has_run = threading.Event(), threading.Event()

    class Slow(Card):
        def compile(self, partition, ctx):
            if partition.outputs[0].shape[0] == 2:
                compiling.set()
                assert has_run.wait(5)
            return super().compile(partition, ctx)

    opened = alone(CHAIN, spec(kind=Slow, static_shapes=True))
    run_chain(opened, 3)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_chain, opened, 2)
        compiling.wait(5)
        run_chain(opened, 3)
        has_run.set()
        assert other.result() == ["card"] * 5
