"""The operators of ai.onnx.ml, and those on text."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.operator_cases.case import VOCABULARY, Array, Draw, Node, Typed, case


def _floats(d: Draw, count: int) -> list[float]:
    return d.normal(count).tolist()


def _on_rows(d: Draw, **attributes: Any) -> Node:
    return Node(d.normal(*d.table), **attributes)


def _mapping(feed: dict[Any, float], key_type: int) -> Typed:
    return Typed(feed, helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(TensorProto.FLOAT, [])))


def _linear_classifier(d: Draw) -> Node:
    weights: dict[str, Any] = {"coefficients": _floats(d, 3 * d.table[1]), "intercepts": _floats(d, 3)}
    return _on_rows(d, **weights, classlabels_ints=[0, 1, 2], post_transform="SOFTMAX", outputs=2)


def _svm(d: Draw, classifies: bool) -> Node:
    count = d.pick(4, 300)
    machine: dict[str, Any] = {
        "kernel_type": "RBF",
        "kernel_params": [1 / d.table[1], 0.0, 3.0],
        "support_vectors": _floats(d, count * d.table[1]),
        "coefficients": _floats(d, count),
        "rho": [0.1],
    }
    if classifies:
        return _on_rows(d, **machine, vectors_per_class=[count // 2] * 2, classlabels_ints=[0, 1], outputs=2)
    return _on_rows(d, **machine, n_supports=count)


def _forest(d: Draw, prefix: str, targets: int, **attributes: Any) -> Node:
    """Full trees, in which the children of node i are 2i + 1 and 2i + 2."""
    trees, branches = d.pick((2, 3), (100, 63))
    tree, node = np.divmod(np.arange(trees * (2 * branches + 1)), 2 * branches + 1)
    leaf = node >= branches
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": d.integers(d.table[1], len(node)),
        "nodes_values": d.normal(len(node)),
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        f"{prefix}_treeids": tree[leaf],
        f"{prefix}_nodeids": node[leaf],
        f"{prefix}_ids": node[leaf] % targets,
        f"{prefix}_weights": d.uniform(0, 1, leaf.sum()),
    }
    return _on_rows(d, **{name: column.tolist() for name, column in columns.items()}, **attributes)


def _tree_ensemble(d: Draw) -> Node:
    trees, branches = d.pick((2, 3), (100, 63))
    tree, node = np.divmod(np.arange(trees * branches), branches)
    attributes: dict[str, Any] = {}
    for side, child in (("true", 2 * node + 1), ("false", 2 * node + 2)):
        leaf = child >= branches
        ids = np.where(leaf, tree * (branches + 1) + child - branches, tree * branches + child)
        attributes |= {f"nodes_{side}leafs": leaf.astype(int).tolist(), f"nodes_{side}nodeids": ids.tolist()}
    return _on_rows(
        d,
        n_targets=1,
        tree_roots=list(range(0, len(node), branches)),
        nodes_featureids=d.integers(d.table[1], len(node)).tolist(),
        nodes_splits=numpy_helper.from_array(d.normal(len(node))),
        nodes_modes=numpy_helper.from_array(np.zeros(len(node), np.uint8)),
        leaf_targetids=[0] * (len(node) + trees),
        leaf_weights=numpy_helper.from_array(d.normal(len(node) + trees)),
        **attributes,
    )


_CODES = list(range(len(VOCABULARY)))
case("ml.Binarizer ml.Normalizer", _on_rows)
case("ml.Scaler", lambda d: _on_rows(d, offset=_floats(d, d.table[1]), scale=_floats(d, d.table[1])))
case("ml.Imputer", lambda d: _on_rows(d, imputed_value_floats=_floats(d, d.table[1]), replaced_value_float=np.nan))
case("ml.ArrayFeatureExtractor", lambda d: Node(d.normal(*d.table), list(range(0, d.table[1], 2))))
case("ml.FeatureVectorizer", lambda d: Node(*d.normal(2, *d.table), inputdimensions=[d.table[1]] * 2))
case("ml.CategoryMapper", lambda d: Node(d.words(d.table[0]), cats_strings=VOCABULARY, cats_int64s=_CODES))
case("ml.LabelEncoder", lambda d: Node(d.words(d.table[0]), keys_strings=VOCABULARY, values_int64s=_CODES))
case("ml.OneHotEncoder", lambda d: Node(d.words(d.table[0], 1), cats_strings=VOCABULARY))
case("ml.ZipMap", lambda d: Node(d.normal(d.table[0], 3), classlabels_int64s=[0, 1, 2]))
case("ml.CastMap", lambda d: Node(_mapping(dict.fromkeys(_CODES[: d.table[1]], 0.5), TensorProto.INT64)))
case(
    "ml.DictVectorizer",
    lambda d: Node(
        _mapping(dict.fromkeys(VOCABULARY[: d.table[1]], 0.5), TensorProto.STRING), string_vocabulary=VOCABULARY
    ),
)
case("ml.LinearRegressor", lambda d: _on_rows(d, coefficients=_floats(d, d.table[1]), intercepts=[0.5]))
case("ml.LinearClassifier", _linear_classifier)
case("ml.SVMClassifier", lambda d: _svm(d, classifies=True))
case("ml.SVMRegressor", lambda d: _svm(d, classifies=False))
case("ml.TreeEnsembleRegressor", lambda d: _forest(d, "target", 1, n_targets=1))
case("ml.TreeEnsembleClassifier", lambda d: _forest(d, "class", 3, classlabels_int64s=[0, 1, 2], outputs=2))
case("ml.TreeEnsemble", _tree_ensemble, opset=5)


def _sentences(d: Draw) -> Array:
    return np.array([" ".join(words) for words in d.words(d.pick(1, 100), 20)], object)


def _tf_idf(d: Draw) -> Node:
    lengths: dict[str, Any] = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    return Node(d.words(d.pick(1, 100), 50), mode="TF", pool_strings=VOCABULARY, ngram_indexes=_CODES, **lengths)


case("StringConcat", lambda d: Node(d.words(d.table[0]), d.words(d.table[0])))
case("StringSplit", lambda d: Node(_sentences(d), outputs=2))
case("StringNormalizer", lambda d: Node(_sentences(d), case_change_action="LOWER", locale="C"))
case("RegexFullMatch", lambda d: Node(d.words(d.table[0]), pattern="[a-z]+1[0-9]"))
case("TfIdfVectorizer", _tf_idf)
case("ms.Tokenizer", lambda d: Node(_sentences(d), tokenexp="[a-z0-9]+", mark=0, mincharnum=1, pad_value="#"))
case("ms.MurmurHash3", lambda d: Node(d.words(d.table[0])))
