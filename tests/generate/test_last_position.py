"""The rewriter that leaves only the last position's logits."""

import numpy as np

from splice.generate import last_position
from support.models import assert_close, model, normal, oracle, session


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
