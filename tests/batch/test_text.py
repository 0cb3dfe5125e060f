"""CSV and JSON Lines, as people keep them."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from splice.batch import score
from splice.errors import InvalidArgument
from support.models import model

PAIRS = model("(float[n, 2] x) => (y) { y = Identity(x) }")
CLEAN = "id,note,a,b\n7,é,1.5,-2\n8,two words,1234.25,0\n"
WANTED = {"id": [7, 8], "note": ["é", "two words"], "y": [[1.5, -2], [1234.25, 0]]}
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(content, name="in.csv", data=PAIRS, keep=("id", "note"), columns="a,b"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    score(data, name, "out", keep=keep, columns={"x": columns})
    return pq.read_table("out").to_pydict()


def identity(kind):
    return model(f"({kind}[n] x) => (y) {{ y = Identity(x) }}")


VARIANTS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Report, 2024\n\n" + CLEAN,
    "padded title": "sep=;\nReport;;;\n;;;\n" + SEMICOLONS,
    "title of two lines in a code page": '"Größe\nund mehr",,,\n'.encode("cp1252") + CLEAN.encode(),
    "letter case": CLEAN.replace("id,note,a,b", "ID, Note ,A,B"),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "spaces after separators": CLEAN.replace(",", ", ").replace("two words", '"two words"'),
    "short blank rows": CLEAN + ',\n"",""\n',
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "spelled numbers": CLEAN.replace("1.5,-2", " +15e-1 ,\N{MINUS SIGN}2").replace(",0", ",FALSE"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_way_to_save_a_table_gives_the_same(variant):
    assert scored(VARIANTS[variant]) == WANTED


@pytest.mark.parametrize("title", ["", "Report\n", "Report,\n"])
@pytest.mark.parametrize("header", ["a,b", "0,1"])
def test_a_pattern_finds_the_header(title, header):
    assert scored(f"{title}{header}\n1,2\n3,4\n", keep=[], columns="*") == {"y": [[1, 2], [3, 4]]}


def test_compressed_text():
    assert scored(gzip.compress(CLEAN.encode()), "in.csv.gz") == WANTED


def test_gaps_are_nan_and_blank_rows_are_told(caplog):
    found = scored("a,b\n,1\nNA,#N/A\n,\nnan,-inf\n", keep=[])
    np.testing.assert_array_equal(found["y"], [[np.nan, 1], [np.nan, np.nan], [np.nan, -np.inf]])
    assert "all empty are not scored: 1" in caplog.text


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1", "2.5"], [1, 2.5]),
        (["007", "8"], ["007", "8"]),
        (["12345678901234567890123", "1"], ["12345678901234567890123", "1"]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["2024-01-02", "NA", "12e3"], ["2024-01-02", "NA", "12e3"]),
    ],
)
def test_no_text_is_lost_in_a_string_input_or_a_kept_column(cells, kept):
    text = "a,other\n" + "".join(f"{cell},1\n" for cell in cells)
    assert scored(text, data=identity("string"), keep=["a"], columns="a") == {"a": kept, "y": cells}


def test_integers_never_pass_through_floats():
    assert scored("a\n9007199254740993\n3.0\n", data=identity("int64"), keep=[], columns="a")["y"] == [2**53 + 1, 3]


@pytest.mark.parametrize(
    ("text", "cells", "warning"),
    [
        ("a\nhello\na;b\nc;d\n", ["hello", "a;b", "c;d"], ""),
        ("a\none, two\nthree, four\n\n", ["one, two", "three, four"], ""),
        ('a\none\n\n""\n', ["one", ""], "all empty are not scored: 1"),
        ("title\nA\none\n", ["one"], "stands above the header"),
        (f'a\n"{"x" * 200_000}\ny"\n', ["x" * 200_000 + "\ny"], ""),
    ],
    ids=["separators", "commas", "empty line", "title", "long cell"],
)
def test_a_file_of_one_column(caplog, text, cells, warning):
    assert scored(text, data=identity("string"), keep=[], columns="a") == {"y": cells}
    assert warning in caplog.text if warning else not caplog.text


def test_one_feature_fills_an_open_width():
    data = model("(float[n, k] x) => (y) { y = Identity(x) }")
    assert scored("a\n1,5\n2,5\n", data=data, keep=[], columns="a") == {"y": [[1.5], [2.5]]}


def test_hexadecimal_is_no_number():
    with pytest.raises(InvalidArgument, match="is not a whole number"):
        scored("a\n0xFFFFFFFFFFFFFFFF\n", data=identity("int64"), keep=[], columns="a")


@pytest.mark.parametrize(("name", "text"), [("a.csv", "a,b\n1,2\n3,4\n"), ("a.jsonl", '{"a": 1}\n{"\\ud800": 2}')])
def test_rows_count_if_only_a_folders_column_is_wanted(name, text):
    Path("in/x=k").mkdir(parents=True)
    Path("in/x=k", name).write_text(text)
    Path("in/empty.jsonl").touch()
    score(identity("string"), "in", "out")
    assert pq.read_table("out").to_pydict() == {"y": ["k", "k"]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("{}", "{}", "cannot hold"),
        (2**53 + 1, 0.5, r"0\.jsonl, row 0 .* does not fit"),
        (0.5, "true", r"1\.jsonl: a kept column's type differs"),
    ],
)
def test_a_column_that_cannot_be_kept(first, second, message):
    Path("in").mkdir()
    for i, value in enumerate([first, second]):
        Path(f"in/{i}.jsonl").write_text(f'{{"x": 1, "k": {value}}}')
    with pytest.raises(InvalidArgument, match=message):
        score(identity("float"), "in", "out", keep=["k"])


def test_a_header_alone_gives_no_rows():
    assert scored("id,note,a,b") == {"id": [], "note": [], "y": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "9,x,?,1\n", r"row 2 .*'a' holds '\?', which is not a number"),
        (CLEAN + "9,x,1e999,1\n", "row 2 .*'1e999'"),
        (CLEAN + '9,x,"1,234",1\n', "row 2 .*'1,234', whose mark may be for decimals or for thousands"),
        (SEMICOLONS.replace(".", ",") + "9;x;1.234;1\n", "row 2 .*'1.234', whose mark"),
        (CLEAN + "9,x,1\n", "line 4: '9,x,1' has 3 cells, and the header has 4"),
        (CLEAN.encode() + b"\n9,\xe9,1\n", "line 5: '9,.,1' has 3 cells"),
        (CLEAN.encode() + b'9,"a\nb",1,2\n10,\xe9,1,2,3', "line 6: .* has 5 cells"),
        (CLEAN + "9,x\0,1,2\n", "line 4 holds a NUL"),
        (CLEAN + '9,x,1,"2\n10,y,3,4\n', "line 4: a quote is not closed"),
        (CLEAN + '9,"x,1,2\n10,"y",3,4\n', "line 4: a quote is not closed"),
        (CLEAN + '9,"Jaws" was good,1,2\n', "line 4: a quote is not closed"),
        (CLEAN + '9,"1,5","1,234",2\n', "row 2 .*'1,234', whose mark"),
        (CLEAN.encode("cp1252"), "row 0 .*'note' .* is not UTF-8"),
        (CLEAN.replace("a,b", "a,a"), "more than one column 'a'"),
        ("Title\n" + SEMICOLONS.replace(";b", ";c"), "no column 'b'.* 'id', 'note', 'a', 'c'"),
        ("\n", "is empty"),
        (b"PK\3\4\0\0\0", "is not Parquet, CSV or JSON Lines"),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_what_is_wrong_or_ambiguous_is_named(text, message):
    with pytest.raises(InvalidArgument, match=rf"in\.csv.*{message}"):
        scored(text)


def test_a_pattern_takes_no_row_for_the_header():
    with pytest.raises(InvalidArgument, match="starts with numbers"):
        scored("1,2\n3,4\n", keep=[], columns="*")


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_file_is_resumed_in_the_middle(monkeypatch, name, encoding):
    monkeypatch.setattr("splice.batch.formats.delimited._BLOCK_BYTES", 500)
    monkeypatch.setattr("splice.batch.survey.PART_ROWS", 100)
    rows = [{"id": i, "note": f"a\n{i}", "a": i, "b": i if i < 400 else 0.5} for i in range(500)]
    if name == "in.csv":
        text = "id,note,a,b\n" + "".join('{id},"{note}",{a},{b}\n'.format(**row) for row in rows)
    else:
        text = "\n".join(map(json.dumps, rows))
    first = scored(text.encode(encoding), name)
    sorted(Path("out").glob("part*"))[2].unlink()
    assert scored(text.encode(encoding), name) == first
    assert first["y"] == [[row["a"], row["b"]] for row in rows]
    assert first["note"] == [row["note"] for row in rows]


def test_json_lines_hold_lists_and_keep_their_strings():
    text = '\ufeff{"X": [1, null], "day": "2024-01-02", "odd": 1}\r\n\n{"X": [2.5, 3], "odd": "one"}'
    found = scored(text, "in.jsonl", keep=["day"], columns="x")
    assert found["day"] == ["2024-01-02", None]
    np.testing.assert_array_equal(found["y"], [[1, np.nan], [2.5, 3]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1, "b"', "is not a whole JSON object"),
        ('{"a": 1, "B": 2}', "has 'B' for 'b'"),
        ('{"a": 1, "b": 2,}', r"JSON object \(.* at character 1[67]\)"),
        ('{"a": 1e999, "b": 2}', "'a' holds 1e999, which is too large"),
        ('{"a": 1, "b": [[-1.5E+400]]}', r"'b' holds -1.5E\+400, which is too large"),
        ('{"a": 1, "b": 2, "a": 3}', "more than one value for the key 'a'"),
        (b'{"a": 1, "b": 2, "c": "\xe9"}', "is not UTF-8"),
        ("[1, 2]", "is not a whole JSON object"),
        ('{"a": "one", "b": 2}', "'a' holds 'one'"),
        ('{"a": 1, "b": 123456789012345678901234567890}', "'b' holds 1234"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(InvalidArgument, match=rf"in\.jsonl, line 3.*{message}"):
        scored(b'{"a": 1, "b": 2}\n\n' + (line if isinstance(line, bytes) else line.encode()), "in.jsonl", keep=[])


@pytest.mark.parametrize("gaps", [1, 300])
def test_a_word_before_the_first_number_is_named_too(gaps):
    text = '{"a": null, "b": 2}\n' * gaps + '{"a": "n/a", "b": 2}\n{"a": 1.5, "b": 2}\n'
    with pytest.raises(InvalidArgument, match=rf"line {gaps + 2}: 'a' holds 1.5, .* 'n/a' in line {gaps + 1}\."):
        scored(text, "in.jsonl", keep=[])


def test_json_may_spell_infinity_and_be_faulty_in_keys_that_are_not_used():
    text = '{"x": [-Infinity, 1.5], "huge": 1e999, "twice": 1, "twice": 2}\n{"x": [2.5, true]}'
    assert scored(text, "in.jsonl", keep=[], columns="x") == {"y": [[-np.inf, 1.5], [2.5, 1]]}


@pytest.mark.parametrize("form", ["{}", "[2.5, {}]", '{{"inner": [{}]}}'])
@pytest.mark.parametrize("numbers", [1, 256])
def test_a_kept_true_does_not_become_a_number(form, numbers):
    text = "".join(f'{{"a": 1, "b": 2, "k": {form.format(value)}}}\n' for value in ["1.5"] * numbers + ["true"])
    with pytest.raises(InvalidArgument, match=rf"in\.jsonl, line {numbers + 1}: 'k' holds .*True"):
        scored(text, "in.jsonl", keep=["k"])


def test_an_empty_file_is_called_empty():
    with pytest.raises(InvalidArgument, match=r"in\.jsonl is empty"):
        scored("", "in.jsonl")


def test_a_row_of_totals_is_pointed_out(caplog):
    assert scored(CLEAN + "Total,,1235.75,-2\n")["id"] == ["7", "8", "Total"]
    assert "Delete it if it holds totals" in caplog.text


def test_files_of_a_folder_may_differ_in_order_separator_and_types():
    for name, text in (("k=1/a.csv", "id,f1,f2\n1,1,2\n"), ("k=__HIVE_DEFAULT_PARTITION__/b.CSV", "F2;f1;id\n4;3;x\n")):
        Path("in", name).parent.mkdir(parents=True)
        Path("in", name).write_text(text)
    score(PAIRS, "in", "out", keep=["id", "k"], columns={"x": "f*"})
    assert pq.read_table("out").to_pydict() == {"id": ["1", "x"], "k": ["1", None], "y": [[1, 2], [3, 4]]}


def test_text_beside_parquet_is_named_and_left(caplog):
    Path("in").mkdir()
    pq.write_table(pa.table({"x": [[1, 2]]}), "in/rows.parquet")
    Path("in/rows.csv").write_text(CLEAN)
    assert score(PAIRS, "in", "out").rows == 1
    assert "are not scored: 'rows.csv'" in caplog.text


def test_a_part_with_a_damaged_footer_is_made_again():
    scored(CLEAN)
    (part,) = Path("out").glob("part*")
    data = part.read_bytes()
    size = int.from_bytes(data[-8:-4], "little")
    part.write_bytes(data[: -8 - size] + bytes(size) + data[-8:])
    assert scored(CLEAN) == WANTED
