import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from splice import errors
from splice.cli import main
from splice.training import TrainingSession
from support.models import model, normal, oracle
from support.training import DIGITS, LABELS, LINEAR, NOISY, X, inverted_digits

FEEDS = {"x": X}
SAMPLE = Path(__file__).parent / "version1.ckpt"


def half_trained(optimizer="adamw", **settings):
    session = TrainingSession(NOISY, optimizer=optimizer, learning_rate=0.05, seed=3, **settings)
    session.setup_virtual_batch(3, 0.02, 0.8)
    for _ in range(4):
        session.step(FEEDS, LABELS)
    return session


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd", "momentum": 0.9}, {"trainable": ["s*"]}])
def test_training_that_is_resumed_equals_training_that_never_stopped(tmp_path, settings):
    first = half_trained(**settings)
    first.export(tmp_path / "state.ckpt", model_type="train")
    second = TrainingSession.load(tmp_path / "state.ckpt")
    for _ in range(7):
        assert first.step(FEEDS, LABELS) == second.step(FEEDS, LABELS)
    np.testing.assert_equal(first.get_weights(), second.get_weights())


def test_the_sample_of_version_1_opens_whole():
    """The sample is `half_trained()`. Dropout is left out of the comparison, since torch may change its generator."""
    session = TrainingSession.load(SAMPLE)
    assert (session.is_train, session._updater.steps, session._settings.virtual_momentum) == (True, 1, 0.8)
    with zipfile.ZipFile(SAMPLE) as archive:
        np.testing.assert_equal(
            session._updater.state()["w"]["exp_avg"].numpy(), np.load(archive.open("state/0/exp_avg.npy"))
        )
    session.eval()
    assert session.step(FEEDS, LABELS) == pytest.approx(2.198325, abs=1e-5)


def test_a_callable_loss_must_be_given_again(tmp_path):
    path = tmp_path / "state"
    TrainingSession(LINEAR, lambda y, _: y.sum()).export(path, "train")
    with pytest.raises(errors.InvalidArgument, match=r"load\(path, loss="):
        TrainingSession.load(path)
    assert TrainingSession.load(path, loss=lambda y, _: y.sum() * 0).step(FEEDS) == 0


def test_a_damaged_checkpoint_is_refused_or_unharmed(tmp_path):
    whole, path, want = SAMPLE.read_bytes(), tmp_path / "state", TrainingSession.load(SAMPLE).get_weights()
    flipped = [whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in range(0, len(whole), 97)]
    for data in (b"", LINEAR, whole[:-30], *flipped):
        path.write_bytes(data)
        try:
            np.testing.assert_equal(TrainingSession.load(path).get_weights(), want)
        except errors.InvalidCheckpoint as error:
            assert str(path) in str(error)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("checkpoint.json", json.dumps({"format": "splice-checkpoint", "version": 2}))
    with pytest.raises(errors.InvalidCheckpoint, match=r"version 2.*Upgrade"):
        TrainingSession.load(path)


@pytest.mark.skipif(os.name != "posix", reason="It needs SIGKILL.")
def test_a_kill_during_an_export_leaves_the_old_file_whole(tmp_path):
    program = f"""import os, signal
from splice.training import TrainingSession
session = TrainingSession.load({str(SAMPLE)!r})
os.fsync = lambda file: (os.ftruncate(file, 50), os.kill(os.getpid(), signal.SIGKILL))
for kind in ("inference", "train"):
    if not os.fork():
        session.export("old", kind)
    print(os.wait()[1])"""
    (tmp_path / "old").write_bytes(LINEAR)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.stdout.split(), (tmp_path / "old").read_bytes()) == (["9", "9"], LINEAR)


def test_the_demo_learns_inverted_digits_and_its_exports_run_in_onnxruntime(tmp_path):
    (images, labels), session = inverted_digits(), TrainingSession(DIGITS, learning_rate=3e-3)
    held_out = {"image": images[:400]}

    def accuracy(digits):
        return (digits == labels[:400]).mean()

    assert accuracy(session.run(["digit"], held_out)[0]) < 0.3
    for _ in range(12):
        for rows in np.array_split(np.arange(400, len(images)), 44):
            session.step({"image": images[rows]}, labels[rows])
    session.eval()
    digits = session.run(None, held_out)[1]
    assert accuracy(digits) > 0.95
    plain, small = tmp_path / "plain.onnx", tmp_path / "small.onnx"
    session.export(plain)
    session.export(small, quantization="weight")
    np.testing.assert_equal(oracle(plain, held_out)[1], digits)
    assert abs(accuracy(onnxruntime.InferenceSession(small).run(None, held_out)[1]) - accuracy(digits)) <= 0.01
    assert small.stat().st_size < 0.3 * plain.stat().st_size
    original = onnx.load(DIGITS)
    for saved in map(onnx.load, (plain, small)):
        onnx.checker.check_model(saved, full_check=True)
        assert (saved.graph.input, saved.graph.output) == (original.graph.input, original.graph.output)
        assert (saved.doc_string, saved.opset_import) == (original.doc_string, original.opset_import)


@pytest.mark.parametrize(("opset", "dtype"), [(9, np.float32), (18, np.float32), (18, np.float16)])
def test_int8_weights_in_any_opset_and_type(tmp_path, opset, dtype):
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    w = (normal(4, 64) * np.geomspace(1e-2, 10, 64)).astype(dtype)
    data = model(f"({kind}[n, 4] x) => ({kind}[n, 64] y) {{ y = MatMul(x, w) }}", opset, w=w)
    TrainingSession(data).export(tmp_path / "m.onnx", quantization="weight")
    (got,) = oracle(tmp_path / "m.onnx", {"x": np.eye(4, dtype=dtype)})
    assert 0 < (np.abs(got - w) / np.abs(w).max(0)).max() < 0.006


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    images, labels = inverted_digits()
    np.savez("data.npz", x=images[:330].astype(float), y=labels[:330])

    def run(more, status=0):
        assert main(["train", str(DIGITS), "data.npz", *more.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status == 1 else printed.out

    return run


def test_the_command_stopped_and_resumed_gives_the_same_model(train, monkeypatch):
    lines = train("--output whole.onnx --epochs 3 --learning-rate 0.01").splitlines()
    first, last = (float(lines[i].rpartition(" ")[2].rstrip("%")) for i in (0, -2))
    assert (lines[-2].startswith("Epoch 3/3: loss"), last > first + 30) == (True, True)

    step = TrainingSession.step

    def interrupted(session, *arguments):
        if session._settings.steps == 13:
            signal.raise_signal(signal.SIGINT)
        return step(session, *arguments)

    monkeypatch.setattr(TrainingSession, "step", interrupted)
    command = "--output parts.onnx --epochs 3 --learning-rate 0.01"
    assert "--resume" in train(command, 130)
    assert "Go on with --resume" in train(command, 1)
    assert "another batch size" in train(f"{command} --resume --batch-size 5", 1)
    assert "at step 14 of 30" in train(f"{command} --resume")
    assert Path("parts.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert sorted(os.listdir()) == ["data.npz", "parts.onnx", "whole.onnx"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": normal(5, 1, 8, 8)}, "Name the labels"),
        ({"image": normal(5, 1, 8, 8), "labels": np.arange(4)}, "one row per example"),
        ({"image": normal(5, 64), "labels": np.arange(5)}, "must have shape"),
        ({"image": np.array([{}]), "labels": np.arange(1)}, "cannot be read"),
    ],
)
def test_the_command_names_what_is_wrong_with_the_data(train, arrays, message):
    np.savez("data.npz", **arrays)
    assert message in train("--output out.onnx", 1)


@pytest.mark.parametrize("kind", ["train", "inference"])
def test_training_goes_on_and_exports_after_its_file_is_written_over(tmp_path, kind):
    weights = {"w": normal(4, 2**20 + 1), "b": np.zeros(2**20 + 1, np.float32)}  # Large enough to be mapped.
    data = model("(float[n, 4] x) => (y) { p = MatMul(x, w) y = Add(p, b) }", **weights)
    (path := tmp_path / "model.onnx").write_bytes(data)
    batch = {"x": X[:2]}, LABELS[:2]
    disturbed, calm = TrainingSession(path, trainable=["b"]), TrainingSession(data, trainable=["b"])
    assert disturbed.step(*batch) == calm.step(*batch)
    path.write_bytes(b"something else")
    assert disturbed.step(*batch) == calm.step(*batch)
    disturbed.export(tmp_path / "saved", kind)
    if kind == "train":
        assert TrainingSession.load(tmp_path / "saved").step(*batch) == calm.step(*batch)
    else:
        saved = {each.name: each for each in onnx.load(tmp_path / "saved").graph.initializer}
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(saved["w"]), weights["w"])
