"""How columns become feeds, and outputs become columns."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import splice
from splice.batch import score
from splice.errors import InvalidArgument
from support.models import ints, model, normal

X = normal(7, 2, 3)
MATRICES = "(float[n, a, b] x) => (y) { y = Neg(x) }"
FIXED = "(float[n, 2, 3] x) => (y) { y = Neg(x) }"
TOKENS = "(int32[n, s] x) => (y) { y = Gather(w, x) }"


@pytest.fixture
def scored(tmp_path):
    def run(text, table, **settings):
        pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), tmp_path / "in.parquet")
        data = model(text, w=ints(*range(10)), zero=ints(0))
        score(data, tmp_path / "in.parquet", tmp_path / "out", **{"batch_size": 3} | settings)
        return pq.read_table(tmp_path / "out").to_pydict()

    return run


def tensor_column(shape, permutation=None, x=X):
    storage = pa.FixedSizeListArray.from_arrays(x.ravel(), 6)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), shape, permutation=permutation), storage)


def rays_column():
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 3]"}
    field = pa.field("x", pa.large_list(pa.float32()), metadata=metadata)
    return pa.table([X.reshape(7, 6).tolist()], pa.schema([field]))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (MATRICES, X.tolist()),
        (MATRICES, pa.array(X.tolist(), pa.large_list(pa.list_(pa.float32(), 3)))),
        (MATRICES, tensor_column([2, 3])),
        (MATRICES, tensor_column([3, 2], [1, 0], X.swapaxes(1, 2))),
        (MATRICES, [{"data": x.ravel().tolist(), "shape": [2, 3]} for x in X]),
        (MATRICES, rays_column()),
        (FIXED, X.reshape(7, 6).tolist()),
        (FIXED.replace("n,", "1,"), X.tolist()),
        (FIXED.replace("n,", "4,"), X.tolist()),
    ],
    ids=["lists", "sized", "tensor", "permuted", "data and shape", "ray", "flat", "batch of 1", "batch of 4"],
)
def test_each_form_of_column_gives_the_same(scored, text, column):
    assert scored(text, column if isinstance(column, pa.Table) else {"x": column}) == {"y": (-X).tolist()}


def test_rows_are_grouped_by_shape_and_never_padded(scored):
    seen, rows = [], [[1], [2, 3], [], [4], [5, 6], [7], [8]]
    table = splice.OpTable("spy")

    @table.op("Neg")
    def negative(x):
        seen.append(x.tolist())
        return -x

    found = scored("(int64[n, s] x) => (y) { y = Neg(x) }", {"x": rows}, providers=[table.spec()])
    assert found["y"] == [[-value for value in row] for row in rows]
    assert seen[-4:] == [[[]], [[1], [4], [7]], [[8]], [[2, 3], [5, 6]]]


def test_scalars_strings_and_an_input_without_axes(scored):
    text = """(float[n] a, float[n, 1] b, string[n] s, int64 k) => (sum, column, text, half) {
        f = Cast<to = 1>(k) sum = Add(a, f) column = Neg(b) text = Identity(s) half = Cast<to = 16>(a) }"""
    columns = {
        "a": [1, 2, 3],
        "other": [0.5, 1, 2],
        "s": pa.array(["é", "", "é"]).dictionary_encode(),
        "k": [10, 20, 10],
    }
    assert scored(text, columns, keep=["k"], columns={"b": "other"}) == {
        "k": [10, 20, 10],
        "sum": [11, 22, 13],
        "column": [[-0.5], [-1], [-2]],
        "text": ["é", "", "é"],
        "half": [1, 2, 3],
    }


@pytest.mark.parametrize("choice", ["b,a,c1,c2", "B, A ,c*", ["b", "a", "c1", "c2"]])
@pytest.mark.parametrize(("dims", "shape"), [("4", [4]), ("k", [4]), ("2, k", [2, 2])])
def test_a_column_for_each_feature(scored, choice, dims, shape):
    columns = {"a": [1, 2], "c1": [True, None], "b": [0.5, None], "c2": pa.nulls(2)}
    found = scored(f"(float[n, {dims}] x) => (y) {{ y = Identity(x) }}", columns, columns={"x": choice})
    np.testing.assert_array_equal(
        found["y"], np.reshape([[0.5, 1, 1, np.nan], [np.nan, 2, np.nan, np.nan]], [2, *shape])
    )


def test_a_column_of_exactly_that_name_wins(scored):
    columns = {"a": [1], "b": [2], "a,b": [[3, 4]], "A,B": [[5, 6]]}
    assert scored("(float[n, 2] x) => (y) { y = Neg(x) }", columns, columns={"x": "a,b"}) == {"y": [[-3, -4]]}


def test_a_null_among_floats_is_nan(scored):
    np.testing.assert_array_equal(scored(MATRICES, {"x": [[[1.0, None]]]})["y"], [[[-1, np.nan]]])


def test_rounding_a_whole_number_is_told_once(scored, caplog):
    scored("(float[n] a, float[n] b) => (y) { y = Add(a, b) }", {"a": [0.1] * 9, "b": [2**24 + 1] * 9})
    assert caplog.messages == ["Whole numbers in 'b' are rounded to fit the float32 input."]


def test_a_variable_shape_tensor_is_permuted(scored):
    kind = pa.struct([("data", pa.list_(pa.float32())), ("shape", pa.list_(pa.int32(), 2))])
    marks = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": '{"permutation":[1,0]}'}
    rows = [{"data": x.T.ravel().tolist(), "shape": [3, 2]} for x in X]
    assert scored(MATRICES, pa.table([rows], pa.schema([pa.field("x", kind, metadata=marks)]))) == {"y": (-X).tolist()}


def test_row_groups_may_have_dictionaries_of_their_own(tmp_path):
    words = [f"w{i}" for i in range(300)]
    groups = [
        pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), words[i : i + 100]) for i in (0, 100, 200)
    ]
    pq.write_table(pa.table({"x": pa.chunked_array(groups)}), tmp_path / "in.parquet", row_group_size=100)
    score(model("(string[n] x) => (y) { y = Identity(x) }"), tmp_path / "in.parquet", tmp_path / "out", keep=["x"])
    assert pq.read_table(tmp_path / "out").to_pydict() == {"x": words, "y": words}


def test_a_classifiers_maps_become_a_map_column(scored):
    text = "(float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 7]>(x) }"
    assert scored(text, {"x": [[1, 2], [3, 4]]}) == {"y": [[(5, 1), (7, 2)], [(5, 3), (7, 4)]]}


def test_rows_may_be_another_axis_of_an_output_also_of_the_batchs_size(scored):
    found = scored("(float[n, 2, 3] x) => (y) { y = Transpose<perm = [2, 0, 1]>(x) }", {"x": X.tolist()})
    assert found["y"] == X.swapaxes(1, 2).tolist()


def test_an_output_that_mixes_rows_needs_batches_of_one(scored):
    text = "(float[n, 3] x) => (y) { y = ReduceSum<keepdims = 0>(x, zero) }"
    with pytest.raises(InvalidArgument, match=r"'y'.* no axis that counts the rows. Use --batch-size 1"):
        scored(text, {"x": X[:, 0].tolist()})
    assert scored(text, {"x": X[:, 0].tolist()}, batch_size=1)["y"] == X[:, 0].tolist()


def test_no_rows_give_an_empty_table_with_its_columns(scored):
    assert scored(FIXED, {"x": pa.array([], pa.list_(pa.float32()))}, keep="x") == {"x": [], "y": []}


@pytest.mark.parametrize(
    ("text", "columns", "settings", "message"),
    [
        (TOKENS, {"xs": [[1]]}, {}, "no column 'x'. Did you mean 'xs'"),
        (TOKENS, {"x": [[1.5]]}, {}, "is list<element: double>, and input 'x' is a tensor(int32)"),
        (TOKENS, {"x": ["1 2"]}, {}, "is string"),
        (TOKENS, {"x": [[[1]]]}, {}, "a row needs 1 axes, and has 2"),
        (FIXED, {"x": [1.0]}, {}, "a row needs 2 axes, and has 0"),
        (FIXED, {"x": tensor_column([3, 2])}, {}, "must have shape [n, 2, 3]"),
        (TOKENS, {"x": [[1]]}, {"keep": ["id"]}, "no column 'id'"),
        (TOKENS, {"x": [[1]], "y": [1]}, {"keep": ["y"]}, "name of an output"),
        (TOKENS, {"x": [[1]]}, {"columns": {"z": "x"}}, "no input 'z'"),
        (TOKENS, {"x": [[1]]}, {"batch_size": 0}, "batch_size must be"),
        (FIXED, {"a": [1], "b": [1]}, {"columns": {"x": "*"}}, "gives it 2 columns: 'a', 'b'"),
        (FIXED, {"a": [1], "b": [[1]]}, {"columns": {"x": "a,b"}}, "'b' holds more than one value"),
        (FIXED, {"a": [1]}, {"columns": {"x": "a,f*"}}, "no column 'f*'"),
        (FIXED, {"a": [1]}, {"columns": {"x": []}}, "columns must be"),
        (TOKENS, {"x": [[1]]}, {"workers": 2}, "Add --ray"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, text, columns, settings, message):
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    with pytest.raises(InvalidArgument, match=re.escape(message)):
        score(model(text, w=ints(1, 2)), tmp_path / "in.parquet", tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "good", "bad", "message"),
    [
        (TOKENS, [1, 2], None, "holds a null"),
        (TOKENS, [1, 2], [1, None], "holds a null"),
        (TOKENS, [1, 2], [1, 2**40], "holds 1099511627776, which does not fit int32"),
        (TOKENS, [1, 2], [1, 10], "index"),
        (MATRICES, [[1.0]], [[1.0], [2.0, 3.0]], "lists of different lengths"),
        (MATRICES, [[1.0]], [[1e300]], "does not fit float32"),
        (FIXED, [1.0] * 6, [1.0] * 5, "has 5 values"),
        (FIXED, X[0].tolist(), [[1.0]], "must have shape"),
    ],
)
def test_a_bad_row_is_named_by_file_and_position(scored, monkeypatch, text, good, bad, message):
    monkeypatch.setattr("splice.batch.survey.PART_ROWS", 6)
    with pytest.raises(InvalidArgument, match=rf"in\.parquet, row 10 \(the first is 0\): .*{message}"):
        scored(text, {"x": [good] * 10 + [bad, good]})
