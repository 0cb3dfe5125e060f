import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from splice import errors
from splice.model.files import ModelFiles
from splice.model.load import load
from splice.training import TrainingSession
from splice.training.normalise import normalised
from splice.training.roles import find_weights
from support.models import ints, model, normal, oracle
from support.training import LABELS, LINEAR, NOISY, WEIGHTS, X, linear

FEEDS, LOGITS = {"x": X}, torch.tensor(X @ WEIGHTS["w"] + WEIGHTS["b"])
SOFT = np.float32(np.eye(3)[LABELS] * 0.7 + 0.1)


@pytest.mark.parametrize(
    ("loss", "ending", "labels", "want"),
    [
        ("cross_entropy", "Identity", LABELS, functional.cross_entropy),
        ("cross_entropy", "Softmax", LABELS, functional.cross_entropy),
        ("cross_entropy", "LogSoftmax", LABELS.astype(np.uint8), lambda z, y: functional.cross_entropy(z, y.long())),
        ("cross_entropy", "Softmax", SOFT, functional.cross_entropy),
        ("cross_entropy", "Identity", np.where(LABELS, LABELS, -100), functional.cross_entropy),
        ("bce_with_logits", "Identity", SOFT, functional.binary_cross_entropy_with_logits),
        ("bce_with_logits", "Sigmoid", SOFT, functional.binary_cross_entropy_with_logits),
        ("mse", "Softmax", SOFT, lambda z, y: functional.mse_loss(z.softmax(1), y)),
        ("l1", "Identity", SOFT, functional.l1_loss),
        (functional.huber_loss, "Identity", SOFT, functional.huber_loss),
    ],
)
def test_losses(loss, ending, labels, want):
    session = TrainingSession(linear(f"y = {ending}(z)"), loss, "sgd", 0.5)
    logits = LOGITS.clone().requires_grad_()
    expected = want(logits, torch.tensor(labels))
    expected.backward()
    assert session.step(FEEDS, labels) == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(session.get_weights()["b"], WEIGHTS["b"] - 0.5 * logits.grad.sum(0).numpy(), atol=1e-6)


def test_a_softmax_that_is_sure_and_wrong_still_learns_also_behind_a_reshape():
    data = linear("u = Unsqueeze(z, axes) s = Softmax<axis = 1>(u) y = Flatten(s)", axes=ints(2, 3))
    want = functional.cross_entropy(torch.tensor(X * 300 @ WEIGHTS["w"] + WEIGHTS["b"]), torch.tensor(LABELS))
    assert TrainingSession(data).step({"x": X * 300}, LABELS) == pytest.approx(want.item(), rel=1e-4)


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1]])
def test_the_labels_shape_tells_the_axis_of_classes(order):
    data = linear(f"r = Reshape(z, dims) y = Transpose<perm = {order}>(r)", dims=ints(4, 8, 3))
    want = functional.cross_entropy(LOGITS, torch.tensor(LABELS)).item()
    assert TrainingSession(data).step(FEEDS, LABELS.reshape(4, 8)) == pytest.approx(want, rel=1e-5)


def test_an_output_of_the_graph_as_the_loss():
    text = """(float[n, 4] x, int64[n] t) => (float[n, 3] z, float cost)
        { p = MatMul(x, w) z = Add(p, b) cost = SoftmaxCrossEntropyLoss(z, t) }"""
    own, built_in = TrainingSession(model(text, **WEIGHTS), "cost"), TrainingSession(LINEAR)
    for _ in range(3):
        assert own.step(FEEDS | {"t": LABELS}) == pytest.approx(built_in.step(FEEDS, LABELS), rel=1e-5)
    np.testing.assert_allclose(own.run(["z"], FEEDS), built_in.run(None, FEEDS), atol=1e-5)


@pytest.mark.parametrize("cuts", [[8, 16, 24], [1, 4, 20]])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_four_virtual_steps_equal_one_large_step(optimizer, cuts):
    large, small = (TrainingSession(LINEAR, optimizer=optimizer, learning_rate=rate) for rate in (0.1, 9))
    small.setup_virtual_batch(4, learning_rate=0.1)
    for _ in range(3):
        before = small.get_weights()
        large.step(FEEDS, LABELS)
        for rows in np.split(np.arange(32), cuts):
            np.testing.assert_equal(small.get_weights(), before)
            small.step({"x": X[rows]}, LABELS[rows])
        np.testing.assert_allclose(small.get_weights()["w"], large.get_weights()["w"], atol=1e-6)


def test_switching_modes_drops_a_virtual_batch_and_one_turns_it_off():
    session = TrainingSession(LINEAR)
    session.setup_virtual_batch(2)
    for switch in (session.eval, session.train, session.train):
        session.step(FEEDS, LABELS)
        np.testing.assert_equal(session.get_weights(), WEIGHTS)
        switch()
    session.setup_virtual_batch(0)
    session.step(FEEDS, LABELS)
    assert (session.get_weights()["b"] != WEIGHTS["b"]).all()


def test_train_mode_drops_and_normalises_and_eval_mode_changes_nothing():
    session, twin = TrainingSession(NOISY), TrainingSession(NOISY)
    assert (session.is_train, session.is_eval) == (True, False)
    session.eval()
    np.testing.assert_allclose(session.run(None, FEEDS), oracle(NOISY, FEEDS), atol=1e-5)
    assert session.step(FEEDS, LABELS) == session.step(FEEDS, LABELS)
    session.train()
    for each in (session, twin):
        each.setup_virtual_batch(2, momentum=0.25)
    assert session.step(FEEDS, LABELS) == twin.step(FEEDS, LABELS)
    np.testing.assert_allclose(session.get_weights()["mean"], 0.75 * LOGITS.mean(0), atol=1e-5)
    (normed, y), (_, again) = (session.run(["normed", "y"], FEEDS) for _ in range(2))
    np.testing.assert_allclose(normed.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(y[y != 0], normed[y != 0] / 0.75, rtol=1e-6)
    assert 0.1 < (y == 0).mean() < 0.4
    assert (y != again).any()


@pytest.mark.parametrize(
    ("loss", "x", "message"),
    [("cross_entropy", X * np.inf, "loss is nan"), (lambda y, _: (y * 0).sum().sqrt(), X, "gradient of 'w'")],
)
def test_what_is_not_finite_changes_nothing(loss, x, message):
    session = TrainingSession(NOISY, loss)
    before = session.get_weights()
    with pytest.raises(errors.NotFinite, match=message):
        session.step({"x": x}, LABELS)
    np.testing.assert_equal(session.get_weights(), before)


def test_a_bad_step_does_not_spoil_a_virtual_batch():
    sessions = [TrainingSession(NOISY) for _ in range(2)]
    for session in sessions:
        session.setup_virtual_batch(2)
        session.step(FEEDS, LABELS)
    with pytest.raises(errors.NotFinite):
        sessions[0].step({"x": X * np.nan}, LABELS)
    for session in sessions:
        session.step(FEEDS, LABELS)
    np.testing.assert_equal(*(session.get_weights() for session in sessions))


@pytest.mark.parametrize(
    ("ending", "node"),
    [
        ("y = Round(z)", "Round"),
        ("i = ArgMax(z) y = Cast<to = 1>(i)", "ArgMax"),
        ("q = QuantizeLinear(z, s) y = DequantizeLinear(q, s)", "QuantizeLinear"),
        ("m = com.microsoft.CDist(z, z) y = MatMul(m, z)", "CDist"),
        ("y = If(c)<then_branch = a () => (p) { p = Relu(z) }, else_branch = b () => (q) { q = Neg(z) }>", "If"),
    ],
)
def test_a_weight_that_no_gradient_reaches_is_refused_with_the_node_named(ending, node):
    with pytest.raises(errors.SpliceError, match=rf"No gradient can reach 'w'.* node '({node})_\d'"):
        TrainingSession(linear(ending, s=np.float32(0.1), c=np.array(True)))


def test_a_step_function_beside_another_path_is_no_obstacle():
    assert TrainingSession(linear("r = Round(z) y = Add(r, z)")).step(FEEDS, LABELS) > 0


def test_constants_that_are_not_weights_are_never_trained():
    angles = np.arange(5)[:, None] / 100 ** (np.arange(2) / 2)
    constants = {
        **{"c0": normal(4), "c1": normal(4), "c2": np.float32(1e-5), "c3": np.float32([0.3])},  # Preprocessing, scales.
        "c4": np.triu(np.full((5, 4), -1e9, np.float32), 1),
        "c5": np.tril(np.ones((5, 4), np.float32)),
        "c6": np.float32(np.concatenate([np.sin(angles), np.cos(angles)], 1)),
        "c7": np.float32(np.cos(np.tile(angles, 2))),
        **{"c8": normal(5), "c9": normal(5) ** 2, "c10": normal(1, 4)},
    }
    shapes = [(4, 4), (4,), (4,), (4,), (5,), (5,), (4, 1), (1,)]
    weights = {f"w{i}": normal(*shape) for i, shape in enumerate(shapes)}
    text = """(float[n, 5, 4] x, float[5, 1] t) => (y) {
        a = Mul(x, c0) b = Add(a, c1) u = Transpose(w0) c = MatMul(b, u) d = Add(c, w1) e = Mul(d, w2) f = Add(w3, e)
        g = Add(f, c2) h = Mul(g, c3) i = Add(h, c4) j = Mul(i, c5) k = Add(j, c6) l = Add(k, c7)
        m = BatchNormalization(l, w4, w5, c8, c9) r = MatMul(t, c10) s = Sin(r) v = Cos(r) o = Sum(m, s, v)
        p = MatMul(o, w6) y = Add(p, w7) }"""
    data = model(text, **constants, **weights)
    assert find_weights(normalised(load(ModelFiles(data)))) == list(weights)
    with pytest.raises(errors.InvalidArgument, match="never trained"):
        TrainingSession(data, trainable=["c2"])


def test_weights_in_constant_nodes_and_functions_and_of_sixteen_bits(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18, "own": 1]> g (float16[n, 4] x) => (float16[n, 1] y)
        { w = Constant<value = float16[4, 1] {0, 0, 0, 0}>() y = own.Layer(x, w) }
        <domain: "own", opset_import: ["": 18]> Layer (a, b) => (c) { c = MatMul(a, b) }"""
    session = TrainingSession(onnx.parser.parse_model(text).SerializeToString(), "mse", "sgd", 0.2)
    feeds = {"x": X.astype(np.float16)}
    for _ in range(60):
        session.step(feeds, X @ [1, 2, 3, 4])
    np.testing.assert_allclose(session.get_weights()["w"], np.float16([[1], [2], [3], [4]]), atol=0.01, strict=True)
    session.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(
        oracle(tmp_path / "m.onnx", feeds)[0], session.run(None, feeds)[0], atol=0.02, strict=True
    )


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"ww": WEIGHTS["w"]}, "Did you mean 'w'"),
        ({"w": WEIGHTS["w"].T}, r"float32\[4, 3\], but got float32\[3, 4\]"),
        ({"w": WEIGHTS["w"].astype(float)}, "but got float64"),
        ({"w": WEIGHTS["w"] * np.nan}, "NaN"),
    ],
)
def test_update_weights_changes_all_or_nothing(bad, message):
    session, good = TrainingSession(LINEAR), {"b": normal(3, seed=9)}
    with pytest.raises(errors.InvalidArgument, match=message):
        session.update_weights(good | bad)
    np.testing.assert_equal(session.get_weights(), WEIGHTS)
    session.update_weights(good)
    session.get_weights()["b"][:] = 0
    np.testing.assert_allclose(session.run(None, FEEDS)[0], X @ WEIGHTS["w"] + good["b"], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"loss": "crossentropy"}, LABELS, "Did you mean 'cross_entropy'"),
        ({"optimizer": "lion"}, LABELS, "'sgd', 'adam', 'adamw'"),
        ({"learning_rate": -1}, LABELS, "learning_rate"),
        ({"trainable": ["head.*"]}, LABELS, "matches no weight.*'w', 'b'"),
        ({"momentum": 0.9}, LABELS, "sgd"),
        ({}, None, "needs an array of labels"),
        ({}, LABELS + 1, "from 0 to 2.*one is 3"),
        ({}, LABELS + 0.5, "from 0 to 2"),
        ({}, LABELS[:5], r"shape \[5\] do not fit"),
        ({}, ["cat"] * 32, "Number the classes"),
        ({"loss": "mse"}, LABELS, r"output's shape \[32, 3\]"),
        ({"loss": lambda y, _: y}, LABELS, "one number"),
        ({"loss": lambda y, _: y.detach().sum()}, LABELS, "no gradient"),
    ],
)
def test_a_wrong_call_names_the_cause(settings, labels, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        TrainingSession(LINEAR, **settings).step(FEEDS, labels)


def test_resize_opens_a_fixed_batch_and_close_ends_the_session():
    with TrainingSession(model("(float[1, 4] x) => (float[1, 3] y) { y = Gemm(x, w, b) }", **WEIGHTS)) as session:
        session.resize({"x": [None, 4]})
        with torch.inference_mode():
            assert session.step(FEEDS, LABELS) == pytest.approx(TrainingSession(LINEAR).step(FEEDS, LABELS))
    with pytest.raises(errors.SessionClosed):
        session.get_weights()
