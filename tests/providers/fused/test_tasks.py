"""Selection, sampling, volumes, Einsum and classical pipelines."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.models import assert_both_match, assert_close, fused, graph, ints, kernels, normal, oracle, session
from support.targets import RUNNABLE


def strings(*words):
    return np.array(words, object)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 19, 131])
def test_top_k_ranks_ties_zeros_and_nan_as_the_reference_does(target, largest, k):
    x = normal(3, 131).round(1)
    x[0, ::9], x[1, :4], x[2] = np.nan, (0.0, -0.0, np.inf, -np.inf), np.arange(131)
    data = graph(f"y, at = TopK<largest = {largest}>(x, k)", {"x": x}, "y at", k=ints(k))
    assert_close(fused(data, target).run(None, {"x": x}), session(data, "numpy").run(None, {"x": x}), 0)


@pytest.mark.parametrize("target", RUNNABLE)
def test_nodes_after_a_suppression_see_each_runs_own_number_of_boxes(target):
    body = """kept = NonMaxSuppression(boxes, scores, most, overlap, least) at = Gather<axis = 1>(kept, two)
        chosen = Gather<axis = 1>(boxes, at) y = Mul(chosen, least)"""
    feeds = {"boxes": normal(1, 99, 4), "scores": normal(1, 3, 99), "least": np.array(0, np.float32)}
    data = graph(body, feeds, "y kept", most=ints(2**62), overlap=np.float32(0.2), two=np.int64(2))
    opened, counts = fused(data, target), set()
    for least in (-9, 1, 9):
        feeds["least"] = np.array(least, np.float32)
        assert_close(opened.run(None, feeds), want := oracle(data, feeds))
        counts.add(len(want[1]))
    assert len(counts) == 3 and 0 in counts and "Suppression" in kernels(opened, feeds)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("ratio", [0, 2])
def test_regions_partly_outside_the_image(target, ratio):
    rois = np.float32([[0.3, 1.2, 9.1, 7.7], [-4, -3, 2.2, 3], [8, 6, 15.5, 14], [3, 3, 3, 3]])
    feeds = {"x": normal(2, 19, 9, 11), "rois": rois, "at": ints(1, 0, 1, 0)}
    node = f"y = RoiAlign<output_height = 3, output_width = 2, sampling_ratio = {ratio}>(x, rois, at)"
    assert_both_match(node, feeds, target=target)


def test_a_region_of_an_image_that_is_not_there_is_refused():
    feeds = {"x": normal(2, 3, 4, 4), "rois": normal(1, 4), "at": ints(2)}
    with pytest.raises(InvalidArgument, match="out of range"):
        fused(graph("y = RoiAlign(x, rois, at)", feeds)).run(None, feeds)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads = [1, 1, 1, 1, 1, 1]>(x, w)",
        "Conv<strides = [2, 1, 2], dilations = [2, 1, 1], pads = [2, 0, 1, 0, 1, 1]>(x, w)",
        "ConvTranspose<strides = [2, 2, 2]>(x, w)",
        "MaxPool<kernel_shape = [2, 3, 2], strides = [2, 2, 2], ceil_mode = 1>(x)",
        "AveragePool<kernel_shape = [3, 3, 2], pads = [1, 1, 0, 1, 0, 1]>(x)",
    ],
)
def test_volumes(batch, node):
    assert_both_match(f"y = {node}", {"x": normal(batch, 16, 5, 12, 13)}, dynamic=True, w=normal(16, 16, 3, 3, 3))


def test_attention_written_with_einsum_is_one_kernel():
    body = (
        's = Einsum<equation = "bihd,bjhd->bhij">(q, k) p = Softmax(s) y = Einsum<equation = "bhij,bjhd->bihd">(p, v)'
    )
    feeds = {name: normal(2, 9, 3, 16, seed=i) for i, name in enumerate("qkv")}
    assert_both_match(body, feeds)
    assert kernels(fused(graph(body, feeds)), feeds) == ["Attention", "Copy"]


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("right", [(259,), (259, 2), (3, 259, 1)])
def test_products_with_few_columns(target, right):
    body, feeds = "p = MatMul(x, w) y = Relu(p)", {"x": normal(2, 3, 5, 259)}
    assert_both_match(body, feeds, target=target, w=normal(*right))
    assert_both_match(body, feeds | {"w": normal(*right)}, target=target)


PIPELINE = """
    first = Gather<axis = 1>(c, zero) hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["b", "a", "é"], zeros = {}>(first)
    row = Concat<axis = 1>(x, hot)
    label, scores = ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0, -3.0, 0.5, -1.0, 0.2, 3.0, 1.5],
        intercepts = [0.1, 0.2], classlabels_strings = ["no", "yes"], post_transform = "SOFTMAX">(row)
    maps = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
"""


@pytest.mark.parametrize("rows", [1, 5])
def test_a_pipeline_from_strings_to_labels_is_one_partition(rows):
    feeds = {"x": normal(rows, 1), "c": strings(*"a?é?z?b?y?").reshape(5, 2)[:rows]}
    data = graph(PIPELINE.format(1), feeds, "label first maps", zero=np.int64(0))
    (*got, maps), (*want, expected) = fused(data).run(None, feeds), oracle(data, feeds)
    assert_close(got, want)
    assert maps == [pytest.approx(each, abs=1e-6) for each in expected]


def test_an_unknown_category_is_named():
    feeds = {"x": normal(1, 1), "c": strings("mauve").reshape(1, 1)}
    with pytest.raises(InvalidArgument, match="'mauve' is not a known category"):
        session(graph(PIPELINE.format(0), feeds, "label", zero=np.int64(0)), "fused").run(None, feeds)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_word_counts(mode):
    settings = "min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0]"
    pool = 'pool_strings = ["a", "b", "c"], ngram_indexes = [0, 1, 2], weights = [0.5, 2.0, 3.0]'
    feeds = {"x": strings(*"abazccca").reshape(2, 4)}
    assert_both_match(f'y = TfIdfVectorizer<mode = "{mode}", {settings}, {pool}>(x)', feeds)


def test_an_rbf_kernel_that_float32_would_spoil_is_left_to_numpy():
    vectors = "support_vectors = [1000.0, 0.0, 0.0, 1000.0], n_supports = 2, coefficients = [1.0, 2.0], rho = [0.0]"
    feeds = {"x": np.float32([[1000.25, 0.5]])}
    node = f'y = ai.onnx.ml.SVMRegressor<kernel_type = "RBF", kernel_params = [1.0, 0.0, 0.0], {vectors}>(x)'
    assert_close(session(graph(node, feeds), "fused").run(None, feeds), [np.float32([[np.exp(-0.3125)]])])


def test_a_partition_is_handed_over_though_numpy_has_an_operator_only_as_a_function():
    feeds = {"x": normal(1, 2, 3, 4) * 1e9}
    data = graph("s = Sin(x) a = Attention(s, s, s) z = Add(a, s)", feeds, "z", opset=23)
    opened = session(data, "fused")
    assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))
    assert "to the next provider" in str(opened.explain())


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("points", [2, 300])
def test_few_and_many_samples_of_a_large_image(target, points):
    feeds = {"x": normal(2, 19, 30, 31), "grid": normal(2, points, 3, 2)}
    feeds |= {"rois": np.abs(normal(points, 2)).repeat(2, 0).reshape(-1, 4) * np.float32([9, 9, 19, 19])}
    feeds |= {"at": np.arange(points) % 2}
    body = "y = GridSample(x, grid) z = RoiAlign<output_height = 2, output_width = 2>(x, rois, at)"
    assert_both_match(body, feeds, "y z", target=target)
