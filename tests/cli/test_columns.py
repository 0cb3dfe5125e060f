"""Text with a column for each input."""

from pathlib import Path

import numpy as np
import pytest

from splice.cli import main
from splice.cli.inputs import read_feeds
from splice.errors import InvalidArgument
from splice.runtime.ports import Port
from support.models import model

CLEAN = "age,fare,town\n9007199254740993,-1.5,Orléans\n7,80,007\n"


def ports(**declared):
    return {name: Port(name, "", np.dtype(dtype), shape) for name, (dtype, shape) in declared.items()}


PORTS = ports(fare=("f4", ("n",)), age=("i8", ("n", 1)), town=("O", (None, 1)))
WANTED = {"fare": [-1.5, 80], "age": [[2**53 + 1], [7]], "town": [["Orléans"], ["007"]]}
PAIR = ports(a=("f4", ("n",)), b=("f4", ("n",)))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def feeds(inputs, *contents, arguments=None):
    for i, content in enumerate(contents):
        Path(f"{i}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_feeds(arguments or [f"{i}.csv" for i in range(len(contents))], inputs)
    assert all(array.dtype == inputs[name].dtype for name, array in found.items())
    return {name: array.tolist() for name, array in found.items()}


def test_the_command_takes_columns_in_any_order_and_case():
    Path("m.onnx").write_bytes(model("(float[n, 1] a, float[n, 1] b) => (y) { y = Sub(a, b) }"))
    Path("rows.csv").write_text("B,A\n1,10\n2,30\n")
    assert main(["run", "m.onnx", "--input", "rows.csv", "--provider", "numpy", "--output", "out.npz"]) == 0
    assert np.load("out.npz")["y"].tolist() == [[9], [28]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("age,fare,town", " AGE,Fare ,Town"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ", ").replace(" 007", ' "007"'),
        CLEAN.replace(",", "   "),
        "Passengers, 1912\n\n" + CLEAN.replace("\n", "\n,,\n# a remark\n"),
    ],
)
def test_each_way_to_save_the_columns_gives_the_same(caplog, text):
    assert feeds(PORTS, text) == WANTED
    assert not caplog.text


def test_other_columns_are_named_and_left(caplog):
    assert feeds(PAIR, 'PK,b,note,a\n1,2,"x, y",3\n') == {"a": [3], "b": [2]}
    assert "feed no input: 'PK', 'note'" in caplog.text


@pytest.mark.parametrize(("label", "is_total"), [("Total", True), (" SUM:", True), ("Totally", False)])
def test_a_row_of_totals_is_pointed_out(caplog, label, is_total):
    assert feeds(PAIR, f"id,a,b\nx,1,2\ny,3,4\n{label},4,6\n\n") == {"a": [1, 3, 4], "b": [2, 4, 6]}
    assert ("0.csv, line 4 is read as a row too" in caplog.text) == is_total


def test_columns_go_together_with_other_files():
    inputs = PAIR | ports(c=("f4", ("n", 2)))
    assert feeds(inputs, "1 2", "b,a\n3,4") == {"a": [4], "b": [3], "c": [[1, 2]]}
    assert feeds(PAIR, "a,b\n1,2\n3,4", "9", arguments=["0.csv", "a=1.csv"]) == {"a": [9], "b": [2, 4]}
    assert feeds(PAIR, "a,b\n1,2\n3,4", arguments=["b=0.csv", "a=0.csv"]) == {"a": [1, 3], "b": [2, 4]}


def test_rows_run_along_the_first_axis_that_is_not_1():
    inputs = ports(ids=("i8", (1, "n")), mask=("?", (2, "k")), free=("f4", None))
    assert feeds(inputs, "ids,mask,free\n5,true,1\n6,0,2") == {"ids": [[5, 6]], "mask": [[1], [0]], "free": [1, 2]}


def test_files_that_fit_whole_stay_whole_and_a_header_that_differs_is_told(caplog):
    wide = ports(a=("f4", ("n", 2)), b=("f4", ("n", 2)))
    assert feeds(wide, "b,a\n1,2", "b,a\n3,4") == {"a": [[1, 2]], "b": [[3, 4]]}
    assert feeds(ports(x=("f4", ("n", "k"))), "x,y\n1,2") == {"x": [[1, 2]]}
    assert feeds(PAIR, "A\n1", "b\n2") == {"a": [1], "b": [2]}
    assert feeds(PAIR, "Values of a\n1\n2", "3") == {"a": [1, 2], "b": [3]}
    assert not caplog.text
    assert feeds(PAIR, "B\n1", "A\n2") == {"a": [1], "b": [2]}
    assert "All of 0.csv goes to input 'a', though its header has a column for 'b'" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "text", "message"),
    [
        (PAIR, "A,b, a\n1,2,3", "the columns 'A', ' a' all fit input 'a'"),
        (PAIR | ports(A=("f4", ("n",))), "a,b\n1,2", "the column 'a' fits both inputs 'a' and 'A'"),
        (PAIR, "a,c\n1,2", "no file for 'b'.* The columns of 0.csv are 'a', 'c'"),
        (PAIR, "a,b\n", "no rows"),
        (PAIR, "a,b\n1,2\n\n3", "line 4 has 1 cells"),
        (PAIR, "a,b\n1,\n", "line 2: 'b' is empty"),
        (PAIR, "a;b\n1,5;2\n", "line 2: 'a' holds '1,5', whose comma"),
        (PAIR, 'a,b,c\n1,2,"x\ny"\n3,NA,z', "line 4: 'b' holds 'NA', which is not a number"),
        (PAIR, 'a,b,c\n1,2,"x\n3,4,y', "line 2: a quote is not closed"),
        (PORTS, CLEAN.encode("cp1252"), "line 2: 'town' is not UTF-8"),
        (PORTS, CLEAN.replace("\n7,", "\n7.5,"), "7.5, which does not fit the int64 input 'age'"),
        (ports(a=("O", ("n",))), "a\none\n\ntwo", "line 3 is empty"),
        (ports(a=("f4", (1, 1)), b=("f4", ())), "a,b\n1,2\n3,4", r"2 rows, and input 'a' takes \[1, 1\]"),
        (ports(x=("f4", ("n", "k"))), "x,y\n1,2\n3,oops", "line 3: 'oops' is not a number"),
        (ports(x=("f4", ("n", 3))), "a,b,c\n1,2,\n3,4,", "no numbers under 'c'"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(inputs, text, message):
    with pytest.raises(InvalidArgument, match=message):
        feeds(inputs, text)
