"""The ai.onnx.ml operators, against onnxruntime."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.models import alone, assert_close, assert_providers_match, graph, ints, model, normal

OTHERS = ("fused", "torch")
X = {"x": normal(9, 3)}
TREES = """nodes_treeids = [0, 0, 0, 1, 1, 1, 1, 1], nodes_nodeids = [0, 1, 2, 0, 1, 2, 3, 4],
    nodes_featureids = [0, 0, 0, 1, 2, 0, 0, 0], nodes_values = [0.1, 0.0, 0.0, -0.2, 0.3, 0.0, 0.0, 0.0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_GT", "BRANCH_LT", "LEAF", "LEAF", "LEAF"],
    nodes_truenodeids = [1, 0, 0, 1, 3, 0, 0, 0], nodes_falsenodeids = [2, 0, 0, 2, 4, 0, 0, 0],
    nodes_missing_value_tracks_true = [1, 0, 0, 0, 1, 0, 0, 0],
    {0}_treeids = [0, 0, 1, 1, 1], {0}_nodeids = [1, 2, 2, 3, 4], {0}_ids = {1}, {0}_weights = {2}"""
SHARES, MARGINS = [0.1, 0.4, 0.05, 0.3, 0.45], [0.5, -1.0, 0.25, -0.75, 2.0]


def numbers(count, seed=0):
    return [round(float(x), 3) + 0.0001 for x in normal(count, seed=seed)]


def agree(node, feeds=X, outputs="y", declining=("torch",), **weights):
    """torch lacks most of these operators, so by default it must decline."""
    data = graph(f"{', '.join(outputs.split())} = ai.onnx.ml.{node}", feeds, outputs, **weights)
    assert_providers_match(data, feeds, 1e-4, declining)


@pytest.mark.parametrize(("aggregate", "declining"), [("SUM", []), ("AVERAGE", []), ("MIN", OTHERS), ("MAX", OTHERS)])
def test_tree_regressor(aggregate, declining):
    x = X["x"].copy()
    x[0] = x[1, 2] = np.nan
    for ids, more in (([0, 1, 0, 1, 0], "n_targets = 2"), ([0] * 5, "n_targets = 1, base_values = [2.0]")):
        trees = TREES.format("target", ids, MARGINS)
        node = f'TreeEnsembleRegressor<{trees}, {more}, aggregate_function = "{aggregate}">(x)'
        agree(node, {"x": x}, declining=declining)


@pytest.mark.parametrize(
    ("labels", "ids", "weights", "more"),
    [
        ('strings = ["a", "b", "c"]', [0, 1, 2, 0, 1], SHARES, 'post_transform = "NONE"'),
        ("int64s = [4, 5, 6]", [0, 1, 2, 0, 1], MARGINS, 'post_transform = "SOFTMAX", base_values = [0.1, 0.2, 0.3]'),
        ("int64s = [4, 5, 6]", [0, 1, 2, 0, 1], SHARES, 'post_transform = "SOFTMAX_ZERO"'),
        ("int64s = [0, 1]", [0] * 5, SHARES, 'post_transform = "NONE"'),
        ("int64s = [0, 1]", [0] * 5, MARGINS, 'post_transform = "LOGISTIC"'),
        ("int64s = [0, 1]", [0] * 5, MARGINS, 'post_transform = "LOGISTIC", base_values = [0.4]'),
    ],
)
def test_tree_classifier(labels, ids, weights, more):
    declining = []
    if labels.startswith("strings"):
        declining = ["torch"]
    elif "SOFTMAX_ZERO" in more:
        declining = ["fused"]
    node = f"TreeEnsembleClassifier<{TREES.format('class', ids, weights)}, classlabels_{labels}, {more}>(x)"
    agree(node, X, "y s", declining)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC"])
def test_linear_models(transform):
    common = f'coefficients = {numbers(9)}, intercepts = {numbers(3)}, post_transform = "{transform}"'
    agree(f"LinearRegressor<{common}, targets = 3>(x)", declining=[])
    agree(f"LinearClassifier<{common}, classlabels_ints = [7, 8, 9]>(x)", X, "y s", declining=[])


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    common = f'kernel_type = "{kernel}", kernel_params = [0.3, 0.5, 2.0], support_vectors = {numbers(18)}'
    agree(f"SVMRegressor<{common}, n_supports = 6, coefficients = {numbers(6)}, rho = [0.1]>(x)")
    three = (
        f"vectors_per_class = [2, 1, 3], coefficients = {numbers(12)}, rho = {numbers(3)}, classlabels_ints = [3, 4, 5]"
    )
    two = f"vectors_per_class = [2, 4], coefficients = {numbers(6)}, rho = [0.1], classlabels_ints = [0, 1]"
    for classes in (three, f"{three}, prob_a = [-1.0, -2.0, -0.5], prob_b = {numbers(3, 1)}", two):
        agree(f"SVMClassifier<{common}, {classes}>(x)", X, "y s")


@pytest.mark.parametrize(
    "node",
    [
        'Normalizer<norm = "L1">(x)',
        'Normalizer<norm = "L2">(x)',
        'Normalizer<norm = "MAX">(x)',
        "FeatureVectorizer<inputdimensions = [2, 4]>(x, x)",
        "OneHotEncoder<cats_int64s = [1, 0, 5]>(x)",
        "ArrayFeatureExtractor(x, at)",
    ],
)
def test_features(node):
    agree(node, declining=["torch"] if "OneHotEncoder" in node else [], at=ints(2, 0))


def test_scaler():
    agree("Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, 1.0]>(x)", declining=[])


def test_labels():
    mapper = 'CategoryMapper<cats_strings = ["b", "a"], cats_int64s = [1, 2], default_int64 = 9>(x)'
    agree(mapper, {"x": np.array(["a", "z", "b"], object)})
    agree(mapper, {"x": ints(2, 3)})
    imputer = "Imputer<imputed_value_int64s = [7, 8], replaced_value_int64 = 1>(x)"
    agree(imputer, {"x": ints(1, 2, 3, 1).reshape(2, 2)}, declining=OTHERS)


def vectorized(kind, feed):
    text = f'(map(string, {kind}) x) => (y) {{ y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }}'
    return alone(model(text), "numpy").run(None, {"x": feed})[0]


@pytest.mark.parametrize("kind", ["bool", "int32", "int64"])
def test_a_maps_values_take_its_type(kind):
    assert_close([vectorized(kind, {"b": np.array(1)})], [np.array([[0, 1]], kind)], 0)


@pytest.mark.parametrize(
    ("kind", "feed", "message"),
    [
        ("string", [{"a": "x", "b": "y"}], "holds one row, and got a list of dicts"),
        ("int64", {"a": 1.5}, "1.5 does not fit"),
        ("int64", {"a": 2**70}, "too large"),
        ("bool", {"a": "False"}, "'False' does not fit"),
    ],
)
def test_a_map_that_would_be_misread_is_refused(kind, feed, message):
    with pytest.raises(InvalidArgument, match=message):
        vectorized(kind, feed)


def test_maps_go_in_and_come_out():
    text = """(map(string, float) x) => (seq(map(int64, float)) y) {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8, 9]>(v) }"""
    opened = alone(model(text), "numpy")
    assert opened.get_outputs()[0].type == "seq(map(int64,tensor(float)))"
    assert opened.run(None, {"x": {"c": 2, "a": 0.5}}) == [[{7: 0.5, 8: 0, 9: 2}]]
    cast = model('(map(int64, float) x) => (y) { y = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 3>(x) }')
    assert alone(cast, "numpy").run(None, {"x": {2: 1.5}})[0].tolist() == [[0, 0, 1.5]]
