"""Every row once, whatever happens between runs."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import splice
from splice.batch import score
from splice.batch.outputs import Folder
from splice.cli import main
from splice.errors import InvalidArgument, NoSuchFile
from support.batch import ENCODER, assert_scored, sequences, write_inputs
from support.models import model

ROWS = 600


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("splice.batch.survey.PART_ROWS", 50)
    monkeypatch.setattr("splice.batch.scorer._ROW_GROUP", 2000)
    write_inputs(tmp_path, ROWS)


def run(**settings):
    return score("m.onnx", "in", "out", **{"keep": ["id"]} | settings)


def parts():
    return sorted(Path("out").glob("*.parquet"))


def test_the_command_shows_progress_and_ends_with_rows_and_speed(capsys):
    command = "batch m.onnx in out --keep id --column ids=ids --batch-size 7 --provider numpy"
    for last in (r"Scored 600 rows in [\d.]+ s, [\d,.]+ rows/s", r"Scored 0 rows .*; 600 were done before"):
        assert main(command.split()) == 0
        shown = capsys.readouterr()
        assert re.fullmatch(last, shown.out.strip()) and "600/600" in shown.err
    assert_scored("out", ROWS)
    assert Path("out/_SUCCESS").exists()


def test_a_rerun_makes_only_the_parts_that_are_missing_or_damaged_however_it_cuts_them():
    run()
    gone, damaged, *others = parts()[1::2]
    rows = sum(pq.read_metadata(each).num_rows for each in (gone, damaged))
    gone.unlink()
    damaged.write_bytes(damaged.read_bytes()[:100])
    stamps = [each.stat().st_mtime_ns for each in others]
    summary = run(batch_size=3)
    assert (summary.rows, summary.skipped) == (rows, ROWS - rows)
    assert [each.stat().st_mtime_ns for each in others] == stamps
    assert_scored("out", ROWS)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_command_that_is_killed_while_it_writes_loses_and_doubles_no_row():
    script = """if True:
        import itertools, os, sys, splice.batch.survey, splice.cli
        splice.batch.survey.PART_ROWS, calls = 50, itertools.count()
        os.fsync = lambda _: next(calls) == 3 and os.kill(os.getpid(), 9)
        splice.cli.main("batch m.onnx in out --keep id".split())
    """
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
        assert list(Path("out").glob(".*.part")) and not Path("out/_SUCCESS").exists()
    assert 0 < run().skipped < ROWS
    assert_scored("out", ROWS)
    assert not list(Path("out").glob(".*"))


def other_weights():
    onnx.save(onnx.ModelProto.FromString(ENCODER), "m.onnx", save_as_external_data=True, location="data")
    run()
    Path("data").write_bytes(b"\1" + Path("data").read_bytes()[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: (run(), Path("m.onnx").write_bytes(ENCODER.replace(b"Tanh", b"Relu"))), "for another model"),
        (other_weights, "for another model"),
        (lambda: (run(), shutil.copy("in/0.parquet", "in/1.parquet")), "for another input"),
        (lambda: run(keep=[]), "another --keep"),
        (lambda: (Path("out").mkdir(), Path("out/notes.txt").touch()), "did not write"),
        (lambda: Path("out").touch(), "must be a folder"),
        (lambda: (run(), Path("out/_splice.json").write_text("{")), "damaged"),
        (lambda: (run(), shutil.copy(parts()[0], f"out/part-{1:012}-{9:012}.parquet")), "overlaps"),
        (lambda: Path("in/9.parquet").write_text("id,ids"), r"9\.parquet cannot be read as Parquet"),
        (lambda: pq.write_table(pa.table({"id": [1], "ids": [[0.5]]}), "in/9.parquet"), r"9\.parquet: Column 'ids'"),
    ],
)
def test_what_does_not_belong_is_refused_and_left_alone(change, message):
    change()
    before = {path: path.read_bytes() for path in parts()}
    with pytest.raises(InvalidArgument, match=message):
        run()
    assert {path: path.read_bytes() for path in parts()} == before


def test_wrong_paths():
    with pytest.raises(NoSuchFile, match="absent does not exist"):
        score("m.onnx", "absent", "out")
    with pytest.raises(InvalidArgument, match="lies within the input"):
        score("m.onnx", "in", "in/out")


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_commands_cannot_share_a_folder():
    Path("out").mkdir()
    with Folder(Path("out"))._alone(), pytest.raises(InvalidArgument, match="Another command"):
        run()


def test_a_folder_as_spark_writes_it():
    for day, rows in (("a%2F1", sequences(2)), ("b", sequences(1))):
        Path(f"days/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"ids": rows}), f"days/day={day}/00000_0")
    for name in ("_SUCCESS", "README.md", ".00000_0.crc"):
        Path("days", name).write_text("no data")
    score("m.onnx", "days", "out", keep=["day"])
    assert pq.read_table("out")["day"].to_pylist() == ["a/1", "a/1", "b"]


def test_longer_rows_make_shorter_parts(monkeypatch):
    monkeypatch.setattr("splice.batch.survey.PART_ROWS", 10_000)
    monkeypatch.setattr("splice.batch.survey.PART_BYTES", 20_000)
    pq.write_table(pa.table({"x": [[1.0] * 10] * 500 + [[1.0] * 100] * 500}), "long.parquet")
    score(model("(double[n, s] x) => (y) { y = Neg(x) }"), "long.parquet", "out", batch_size=2)
    assert max(pq.read_table(each).nbytes for each in parts()) < 20_000


@pytest.mark.parametrize("version", [1, 2])
def test_an_unfinished_folder_of_each_version_is_completed(version):
    shutil.copytree(Path(__file__).parent / "version1", "old")
    shutil.copytree(Path(__file__).parent / f"version{version}", "old", dirs_exist_ok=True)  # The files that differ.
    summary = score("old/m.onnx", "old/in", "old/out", keep=["id"])
    assert (summary.rows, summary.skipped) == (3, 3)
    assert_scored("old/out", 6)


def test_a_folder_of_version_1_keeps_hives_null_partition_a_string(monkeypatch, caplog):
    for day in ("__HIVE_DEFAULT_PARTITION__", "b"):
        Path(f"days/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"ids": sequences(1)}), f"days/day={day}/0.parquet")
    with monkeypatch.context() as begun_in_version_1:
        begun_in_version_1.setattr("splice.batch.manifest.Job.manifest.__defaults__", (1,))
        score("m.onnx", "days", "out", keep=["day"])
    parts()[0].unlink()
    score("m.onnx", "days", "out", keep=["day"])
    assert pq.read_table("out")["day"].to_pylist() == ["__HIVE_DEFAULT_PARTITION__", "b"]
    assert "a null in 'day' stays the string" in caplog.text


def test_a_folder_is_refused_if_only_weights_outside_the_models_file_differ():
    shutil.copytree(Path(__file__).parent / "version1/in", "rows")
    model = onnx.load(Path(__file__).parent / "version1/m.onnx")
    weight = model.graph.initializer[0]
    options = splice.SessionOptions()
    options.add_initializer(weight.name, onnx.numpy_helper.to_array(weight) + 1)
    onnx.save(model, "inside.onnx")
    onnx.save(model, "outside.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    score("inside.onnx", "rows", "first")
    with pytest.raises(InvalidArgument, match="another model"):
        score("inside.onnx", "rows", "first", sess_options=options)
    score("outside.onnx", "rows", "second")
    with open("weights", "r+b") as file:
        file.write(bytes(4))  # The first weight's first value.
    with pytest.raises(InvalidArgument, match="another model"):
        score("outside.onnx", "rows", "second")
