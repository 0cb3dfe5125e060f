import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from splice.cli import main
from support.models import model

X = np.float32([[1, -2.5, 3], [40, 5, 0.125]])


@pytest.fixture
def splice(tmp_path, monkeypatch, capsys):
    """A function that runs a command in a folder of small models, and returns its output or its error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.onnx").write_bytes(model("(float[n, 3] x) => (y) { y = Identity(x) }"))
    (tmp_path / "two.onnx").write_bytes(model("(float[n, 3] a, float[n, 3] b) => (y) { d = Sub(a, b) y = Asinh(d) }"))
    (tmp_path / "ids.onnx").write_bytes(model("(int64[n, m] x) => (y) { y = Identity(x) }"))
    (tmp_path / "column.onnx").write_bytes(model("(float[n] x) => (y) { y = Neg(x) }"))
    (tmp_path / "odd.onnx").write_bytes(model("(float[n, 3] x) => (y) { y = test.Odd(x) }"))
    np.save("x.npy", X)

    def run(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_the_demo_reads_all_ten_digits_and_shows_partitions_and_times(splice):
    shown = splice("demo")
    assert [line.split()[::2] for line in shown.splitlines() if "%)" in line] == [list("01234"), list("56789")]
    assert "Partition 1: fused" in shown
    assert [line.split()[0] for line in shown.splitlines() if line.endswith(" ms")] == ["fused", "numpy"]


def test_providers_and_explain(splice):
    assert [line.split()[0] for line in splice("providers").splitlines()[1:3]] == ["fused", "numpy"]
    assert "no kernel for Asinh" in splice("explain two.onnx")
    assert [each["provider"] for each in json.loads(splice("explain two.onnx --json"))["partitions"]] == [
        "fused",
        "numpy",
    ]


@pytest.mark.parametrize(
    "inputs", ["x.npy ones.npy", "b=ones.npy --input x.npy", "both.npz", "b.pb x.npy", "b=ones.npy a=both.npz"]
)
def test_files_reach_inputs_by_order_or_name(splice, inputs):
    np.save("ones.npy", np.ones_like(X))
    np.savez("both.npz", b=np.ones_like(X), a=X)
    onnx.save_tensor(onnx.numpy_helper.from_array(np.ones_like(X), "b"), "b.pb")
    splice(f"run two.onnx --input {inputs} --provider numpy --output out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], np.arcsinh(X - 1), rtol=1e-6)


def test_top_lists_each_rows_best_scores(splice):
    lines = splice("run one.onnx --input x.npy --top 2").splitlines()
    assert [" ".join(line.split()) for line in lines[1:]] == ["row 0", "2 3", "0 1", "row 1", "0 40", "1 5"]


@pytest.mark.parametrize(
    "text",
    [
        b"1 -2.5 3\n40 5 .125",
        b"x\n[[1,-2.5,3],[4e1,5,0.125]]\n",
        b"[[ 1.  -2.5  3. ]\n [40.  5.  0.125]]",
        b"\xef\xbb\xbfMeasured in 2024\r\na;b;c\r\n1;-2.5;3\r\n;;\r\n\r\n40;5;0.125\r\n",
        b'"1","-2.5","3",\n"40","5","0.125",\n',
        b"1, -2.5, 3, 40, 5, 0.125",
        b"# one per line\n1\n-2.5\n3\n40\n5\n0.125\n",
        "1\t\N{MINUS SIGN}2.5\t3\n40\t5\t0.125".encode("utf-16"),
    ],
)
def test_numbers_as_people_save_them(splice, tmp_path, text):
    (tmp_path / "x.txt").write_bytes(text)
    splice("run one.onnx --input x.txt --output out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], X, strict=True)


def test_a_number_beyond_every_float_is_infinity_with_a_warning(splice, caplog):
    Path("x.txt").write_text("inf 2 -1e999")
    splice("run one.onnx --input x.txt --output out.npz")
    assert np.load("out.npz")["y"].tolist() == [[np.inf, 2, -np.inf]]
    assert "-1e999 is too large" in caplog.text


def test_integers_in_text_stay_exact(splice, tmp_path):
    (tmp_path / "x.txt").write_text("9007199254740993 2.0")
    splice("run ids.onnx --input x.txt --output out.npz")
    assert np.load("out.npz")["y"].tolist() == [[2**53 + 1, 2]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("one", "1,5;2,5;3,5", "line 1: the comma in '1,5'"),
        ("one", '"1,5","2,5","3,5"', "the comma in"),
        ("column", "2,25", "the comma in '2,25' may be a decimal mark"),
        ("one", '1.5,"3,000.5"', "the comma in '3,000.5'"),
        ("one", "1,,2,3", "empty cell"),
        ("one", "1\t\t2\t3", "empty cell"),
        ("one", "1 2 3\n4 five 6", "line 2: 'five' is not a number"),
        ("one", "NA 2 3\n4 5 6", "line 1: 'NA' is not a number"),
        ("one", "a,b,c\n#DIV/0!,2,3\n4,5,6", "line 2: '#DIV/0!' is not a number"),
        ("ids", "oops,2\n4,5", "line 1: 'oops' is not a number"),
        ("one", "1 2 3\n4 5", "line 2 ends a row of 2"),
        ("one", "1 2\n3 4\n5 6", "as [3, 2], and input 'x' takes [n, 3]"),
        ("one", "[[1, 2, 3], [4, 5, 6]", "brackets do not match"),
        ("one", "1,(2.5),3", "a minus for a negative number"),
        ("one", "1 2 1e60", "1e60, which does not fit the float32"),
        ("one", "", "holds no numbers"),
        ("ids", "1 2.5", "2.5, which does not fit the int64"),
    ],
)
def test_text_that_could_be_misread_is_refused(splice, tmp_path, name, text, message):
    (tmp_path / "x.txt").write_text(text)
    assert message in splice(f"run {name}.onnx --input x.txt", status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain absent.onnx", "absent.onnx does not exist"),
        ("explain x.npy", "x.npy is a numpy array, not a model"),
        ("explain odd.onnx", "Odd (test, opset 1)"),
        ("run one.onnx", "Add --input x=FILE"),
        ("run one.onnx --input absent.npy", "absent.npy does not exist"),
        ("run one.onnx --input z=x.npy", "no input 'z'"),
        ("run one.onnx --input x.npy x.npy", "No input is left"),
        ("run one.onnx --input pickled.npy", "never loaded"),
        ("run one.onnx --input turned.npy", "must have shape [n, 3]"),
        ("run ids.onnx --input x.npy", "must be int64, but got float32"),
        ("run one.onnx --input x.npy --provider gpu", "no provider 'gpu'"),
        ("run one.onnx --input x.npy --output absent/out.npz", "cannot be written"),
    ],
)
def test_a_mistake_gives_a_short_message_and_a_failure(splice, command, message):
    np.save("pickled.npy", np.array([{}]))
    np.save("turned.npy", X.T)
    assert message in splice(command, status=1)


def test_a_first_row_with_gaps_is_no_title_and_a_header_of_numbers_is_told(splice, caplog):
    Path("gaps.csv").write_text("?,?,3\n1,2,3\n")
    assert "line 1: '?' is not a number" in splice("run one.onnx --input gaps.csv", 1)
    Path("pandas.csv").write_text("0,1,2\n5.1,3.5,1.4\n")
    splice("run one.onnx --input pandas.csv")
    assert "line 1 is read as numbers" in caplog.text


@pytest.mark.parametrize("within", [False, True])
def test_new_provider_fills_an_empty_folder_and_keeps_it(splice, monkeypatch, within):
    folder = Path("empty").resolve()
    folder.mkdir()
    before = folder.stat()
    monkeypatch.chdir(folder if within else folder.parent)
    splice(f"new-provider acme {'.' if within else 'empty'}")
    assert sorted(os.listdir(folder)) == ["README.md", "pyproject.toml", "src", "tests"]
    assert os.path.samestat(before, folder.stat())


def test_output_in_a_legacy_code_page_has_escapes(splice):
    Path("names.onnx").write_bytes(model('(float[n, 3] x) => ("é語") { "é語" = Neg(x) }'))
    command = [sys.executable, "-c", "import sys, splice.cli; sys.exit(splice.cli.main())", "run", "names.onnx"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*command, "--input", "x.npy", "--provider", "numpy"], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"\xe9\\u8a9e" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a shell")
@pytest.mark.parametrize(
    ("redirection", "status", "said"), [(">&-", 0, ""), (">/dev/full", 1, "No space left on device")]
)
def test_output_that_is_closed_or_full(splice, redirection, status, said):
    Path("語.onnx").write_bytes(model('(float[1, 3] x) => ("語") { "語" = Neg(x) }'))
    script = f'"$0" -c "import sys, splice.cli; sys.exit(splice.cli.main())" explain 語.onnx {redirection}'
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr.count("\n")) == (status, status)
    assert said in done.stderr
