"""The rewriter that leaves only the last position's logits."""

import numpy as np
import pytest

from splice.generate import last_position
from support.models import assert_close, model, normal, oracle, placement, session


@pytest.mark.parametrize(
    "first",
    [
        'h, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gamma)',
        "h = If(c) <then_branch = a () => (float[1, n, 8] p) { p = Neg(x) },"
        " else_branch = b () => (float[1, n, 8] q) { q = Abs(x) }>",
    ],
)
def test_the_slice_comes_first_where_the_rank_is_not_proved(first):
    text = "(float[1, n, 8] x, bool c) => (float[1, n, 6] logits) <float[1, n, 8] h>"
    text += f"{{ {first} logits = MatMul(h, w) }}"
    data, feeds = model(text, w=normal(8, 6), gamma=normal(8)), {"x": normal(1, 3, 8), "c": np.array(True)}
    opened = session(data, "numpy", rewriters=[last_position])
    assert placement(opened)[-1][1][-2:] == ["Slice", "MatMul"]
    assert_close(opened.run(None, feeds), [oracle(data, feeds)[0][:, -1:]])


def test_its_values_do_not_take_the_names_of_a_branch(tmp_path):
    data = model(
        """(float[1, n, 8] x, bool c) => (float[1, n, 6] logits) {
            h = If(c) <then_branch = a () => (float[1, n, 8] val_0) { val_0 = Neg(x) },
                       else_branch = b () => (float[1, n, 8] val_1) { val_1 = Abs(x) }>
            logits = MatMul(h, w)
        }""",
        w=(weights := normal(8, 6)),
    )
    feeds, saved = {"x": normal(1, 3, 8), "c": np.array(True)}, str(tmp_path / "saved.onnx")
    want = [-feeds["x"][:, -1:] @ weights]
    assert_close(session(data, rewriters=[last_position], optimized_model_filepath=saved).run(None, feeds), want)
    assert_close(oracle(saved, feeds), want)
