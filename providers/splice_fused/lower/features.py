"""Preparing features and labels: most of ai.onnx.ml, and TfIdfVectorizer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice_fused.callouts.results import AsDicts
from splice_fused.lower.builder import Builder, constant, number, require, require_broadcast
from splice_fused.lower.index import scatter_rows
from splice_fused.lower.rules import ANY, ML, NUMBERS, TEXT, Check, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import product

_MAX_SPAN = 1 << 16  # Of integer keys, which are looked up in a table without gaps.
_MAX_KEY = 1 << 62


def listed(attributes: Mapping[str, Any], prefix: str) -> Sequence[Any]:
    """A list attribute: whichever of prefix_strings, prefix_int64s and so on is set."""
    lists = (attributes.get(f"{prefix}_{suffix}") for suffix in ("strings", "int64s", "ints", "floats"))
    return next(filter(None, lists), ())


def per_feature(x: Tensor, values: Sequence[float]) -> Tensor:
    tensor = constant(np.array(values, np.float32))
    require_broadcast(tensor, x.shape)
    return tensor


@rule("Imputer", domain=ML)
def imputer(
    b: Builder, x: Tensor, *, imputed_value_floats: Sequence[float] = (), replaced_value_float: float
) -> Tensor:
    nan = math.isnan(replaced_value_float)
    equal = x.load().apply("equal", x.load() if nan else number(replaced_value_float), dtype="bool")
    return b.map((equal.apply("not") if nan else equal).where(per_feature(x, imputed_value_floats).load(), x.load()))


@rule("Scaler", domain=ML)
def scaler(b: Builder, x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    return b.map((x.load() - per_feature(x, offset).load()) * per_feature(x, scale).load())


@rule("Binarizer", domain=ML)
def binarizer(b: Builder, x: Tensor, *, threshold: float) -> Tensor:
    return b.map((number(threshold) < x.load()).cast("float32"))


@rule("Normalizer", NUMBERS, domain=ML, neutral={"norm": {"MAX", "L1", "L2"}})
def normalizer(b: Builder, x: Tensor, *, norm: str) -> Tensor:
    require(bool(x.shape) and x.shape[-1] != 0, "its rows are empty")
    last = [len(x.shape) - 1]

    def divided(rows: Tensor, divisor: Tensor) -> Tensor:
        safe = divisor.load().apply("equal", 0, dtype="bool").where(divisor.load().like(1), divisor.load())
        return b.map(rows.load() / b.map(safe).load())

    x = b.map(x.load().cast("float32")) if x.dtype != "float32" else x
    if norm == "MAX":
        return divided(x, b.reduce(x, last, "max"))
    peak = b.reduce(b.map(x.load().apply("abs")), last, "max").load()  # Over it, no square leaves a float's range.
    x = divided(x, b.map((peak < math.inf).where(peak, 1)))
    total = b.reduce(b.map(x.load().apply("abs") if norm == "L1" else x.load() * x.load()), last, "sum")
    return divided(x, total if norm == "L1" else b.map(total.load().apply("sqrt")))


@rule("ArrayFeatureExtractor", ANY + TEXT, domain=ML)
def array_feature_extractor(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    rows = b.reshape(x, (1, product(x.shape))) if len(x.shape) < 2 else x
    return b.gather(rows, b.reshape(indices, (product(indices.shape),)), len(rows.shape) - 1)


@rule("FeatureVectorizer", NUMBERS, domain=ML)
def feature_vectorizer(b: Builder, *inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    require(len(inputs) == len(inputdimensions) and min(inputdimensions) >= 0, "it needs a width for each input")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = b.reshape(x, (x.shape[0], product(x.shape[1:])) if len(x.shape) > 1 else (1, product(x.shape)))
        rows = b.slice(rows, 1, 0, min(rows.shape[1], width))
        parts.append(b.padded(b.map(rows.load().cast("float32")), 1, 0, width - rows.shape[1]))
    return b.concat(parts, 1)


def _tabulated(keys: str, values: str) -> Check:
    """A check that the attributes of those prefixes are lists of one length, and the keys strings or near integers."""

    def check(node: ir.Node, ctx: splice.Context) -> str | None:
        attributes = ctx.attributes(node)
        found = listed(attributes, keys)
        if not found or len(found) != len(listed(attributes, values)) or "default_tensor" in attributes:
            return f"{node.op_type} has a kernel only for lists of keys and values"
        integers = attributes.get(f"{keys}_int64s") or [0]
        if isinstance(found[0], float) or max(integers) - min(integers) > _MAX_SPAN or abs(integers[0]) > _MAX_KEY:
            return f"{node.op_type} has a kernel only for keys that are strings, or integers close together"
        reads_text = bool(node.inputs[0] and node.inputs[0].dtype == ir.DataType.STRING)
        mapped = node.op_type == "CategoryMapper" and len(integers) == len(found) and isinstance(found[0], str)
        return None if mapped or reads_text == isinstance(found[0], str) else "its keys are not of its input's type"

    return check


def _looked_up(b: Builder, x: Tensor, keys: Sequence[Any], values: NDArray[Any], default: Any) -> Tensor:
    """The value for each of x's keys. The last of equal keys wins."""
    codes = b.codes(keys)
    below, above = int(codes.min()) - 1, int(codes.max()) + 1

    def tabulate() -> Tensor:
        table = np.full(above - below + 1, default, values.dtype)
        table[codes - below] = values
        return constant(table)

    whole = x.load().cast("int64")
    if x.dtype == "float32":
        whole = x.load().apply("equal", x.load(), dtype="bool").where(whole, b.size(below))
    index = whole.apply("max", b.size(below)).apply("min", b.size(above)) - b.size(below)
    return b.gather(b.once("table", tabulate), b.map(index, x.shape))


def _translated(b: Builder, x: Tensor, keys: Sequence[Any], values: Sequence[Any], a: Mapping[str, Any]) -> Tensor:
    if isinstance(values[0], float):
        return _looked_up(b, x, keys, np.array(values, np.float32), a["default_float"])
    default = a["default_string" if isinstance(values[0], str) else "default_int64"]
    return _looked_up(b, x, keys, b.codes(values), b.codes([default])[0])


@rule("LabelEncoder", ("int64", "int32", *TEXT), domain=ML, since=2, check=_tabulated("keys", "values"))
def label_encoder(b: Builder, x: Tensor, **attributes: Any) -> Tensor:
    return _translated(b, x, listed(attributes, "keys"), listed(attributes, "values"), attributes)


@rule("CategoryMapper", ("int64", *TEXT), domain=ML, check=_tabulated("cats", "cats"))
def category_mapper(b: Builder, x: Tensor, *, reads_text: bool, **attributes: Any) -> Tensor:
    strings, integers = attributes["cats_strings"], attributes["cats_int64s"]
    return _translated(b, x, *((strings, integers) if reads_text else (integers, strings)), attributes)


@rule("OneHotEncoder", NUMBERS + TEXT, domain=ML, check=_tabulated("cats", "cats"))
def one_hot_encoder(b: Builder, x: Tensor, *, zeros: int, **attributes: Any) -> Tensor:
    categories = listed(attributes, "cats")
    positions = b.once("positions", lambda: constant(np.arange(len(categories), dtype=np.float32)))
    assert positions.constant is not None
    place = b.reshape(_looked_up(b, x, categories, positions.constant, math.nan), (*x.shape, 1)).load()
    place = place if zeros else place.apply("finite")  # The next provider names the unknown category.
    return b.map(place.apply("equal", positions.load(), dtype="bool").cast("float32"))


def _single_words(node: ir.Node, ctx: splice.Context) -> str | None:
    a = ctx.attributes(node)
    pool, columns, weights = listed(a, "pool"), a["ngram_indexes"], a.get("weights")
    if (a["min_gram_length"], a["max_gram_length"], list(a["ngram_counts"])) != (1, 1, [0]):
        return "TfIdfVectorizer has a kernel only for single words"
    if a["mode"] not in ("TF", "IDF", "TFIDF") or len(weights or columns) != len(columns) or min(columns or [-1]) < 0:
        return "its mode, its weights or its indexes are malformed"
    return _tabulated("pool", "pool")(node, ctx) if len(pool) == len(columns) else "its pool and its indexes differ"


@rule("TfIdfVectorizer", ("int64", "int32", *TEXT), check=_single_words)
def tf_idf_vectorizer(
    b: Builder, x: Tensor, *, mode: str, ngram_indexes: Sequence[int], weights: Sequence[float] = (), **attributes: Any
) -> Tensor:
    """Adds 1 for each word to its column. One more column takes the words that are not in the pool."""
    require(len(x.shape) in (1, 2), "it takes one row of tokens, or a batch of rows")
    width, rows = b.once("width", lambda: max(ngram_indexes) + 1), product(x.shape[:-1])
    indexes = b.once("indexes", lambda: np.array(ngram_indexes, np.int64))
    columns = _looked_up(b, b.reshape(x, (rows, x.shape[-1])), listed(attributes, "pool"), indexes, width)
    places = b.map(b.count(rows, 1) * b.size(width + 1) + columns.load())
    counts = scatter_rows(b, b.full(0, (rows * (width + 1), 1)), places, b.full(1, places.shape), "add")
    y = b.slice(b.reshape(counts, (*x.shape[:-1], width + 1)), len(x.shape) - 1, 0, width)

    def factors() -> Tensor:
        by_column = np.ones(width, np.float32)
        by_column[indexes] = weights or 1
        return constant(by_column)

    if mode == "TF":
        return y
    return b.map((y.load().apply("min", 1) if mode == "IDF" else y.load()) * b.once("factors", factors).load())


@rule("ZipMap", domain=ML, light=True, finish=lambda attributes: AsDicts(listed(attributes, "classlabels")))
def zip_map(b: Builder, x: Tensor, **attributes: Any) -> Tensor:
    count = len(listed(attributes, "classlabels"))
    require(len(x.shape) in (1, 2) and x.shape[-1] == count, f"it needs rows of {count} scores")
    return b.reshape(x, (product(x.shape[:-1]), count))
