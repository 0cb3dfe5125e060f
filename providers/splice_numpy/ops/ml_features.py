"""ai.onnx.ml: preparing features and labels. A map is a dict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from splice_numpy.table import ML, Array, op, option_of

_TYPES = {"strings": object, "int64s": np.int64, "ints": np.int64, "floats": np.float32}


def listed(attributes: Mapping[str, Any], prefix: str) -> Array:
    """A list attribute as an array: whichever of prefix_strings, prefix_int64s and so on is set."""
    for suffix, dtype in _TYPES.items():
        if attributes.get(f"{prefix}_{suffix}"):
            return np.array(attributes[f"{prefix}_{suffix}"], dtype)
    if f"{prefix}_tensor" not in attributes:
        raise ValueError(f"it has no {prefix}")
    return attributes[f"{prefix}_tensor"]


def _finder(keys: Array) -> Callable[[Array], Array]:
    """A function from elements to their positions among the keys, or -1. The last equal key wins; NaN matches NaN."""
    order = np.argsort(keys, kind="stable")
    ranked = keys[order]

    def find(x: Array) -> Array:
        places = np.searchsorted(ranked, x, "right") - 1
        return np.where((ranked[places] == x) | ((ranked[places] != ranked[places]) & (x != x)), order[places], -1)

    return find


def _translation(keys: Array, values: Array, attributes: Mapping[str, Any]) -> Callable[[Array], Array]:
    default = attributes["default_" + {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")]
    table, find = np.append(values, np.array(attributes.get("default_tensor", default), values.dtype)), _finder(keys)
    return lambda x: np.asarray(table[find(x)], values.dtype)


def _both_ways(strings: Array, numbers: Array, attributes: Mapping[str, Any]) -> Callable[[Array], Array]:
    encode, decode = _translation(strings, numbers, attributes), _translation(numbers, strings, attributes)
    return lambda x: encode(x) if x.dtype.kind == "O" else decode(x)


@op("LabelEncoder", domain=ML, factory=True)
def class_encoder(**attributes: Any) -> Callable[[Array], Array]:
    classes = listed(attributes, "classes")
    return _both_ways(classes, np.arange(len(classes), dtype=np.int64), attributes)


@op("LabelEncoder", domain=ML, since=2, factory=True)
def label_encoder(**attributes: Any) -> Callable[[Array], Array]:
    return _translation(listed(attributes, "keys"), listed(attributes, "values"), attributes)


@op("CategoryMapper", domain=ML, factory=True)
def category_mapper(*, cats_strings: list[str], cats_int64s: list[int], **defaults: Any) -> Callable[[Array], Array]:
    return _both_ways(np.array(cats_strings, object), np.array(cats_int64s, np.int64), defaults)


@op("OneHotEncoder", domain=ML, factory=True)
def one_hot_encoder(*, zeros: int, **attributes: Any) -> Callable[[Array], Array]:
    categories = listed(attributes, "cats")
    find = _finder(categories)

    def run(x: Array) -> Array:
        places = find(x.astype(categories.dtype))
        if not zeros and (places < 0).any():
            raise ValueError(f"{x[places < 0].flat[0]!r} is not a known category")
        return (places[..., None] == np.arange(len(categories))).astype(np.float32)

    return run


@op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    return np.atleast_2d(x)[..., indices.ravel()]


@op("Binarizer", domain=ML)
def binarizer(x: Array, *, threshold: float) -> Array:
    return (x > threshold).astype(x.dtype)


@op("Imputer", domain=ML)
def imputer(x: Array, *, replaced_value_float: float, replaced_value_int64: int, **attributes: Any) -> Array:
    missing = replaced_value_float if x.dtype.kind == "f" else replaced_value_int64
    return np.where(
        x != x if np.isnan(missing) else x == missing, listed(attributes, "imputed_value").astype(x.dtype), x
    )


@op("Scaler", domain=ML)
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    return ((x - np.array(offset, np.float32)) * np.array(scale, np.float32)).astype(np.float32)


@op("Normalizer", domain=ML)
def normalizer(x: Array, *, norm: str) -> Array:
    x = x.astype(np.float64)  # The squares and sums of float32 values may leave its range.
    norms = {"MAX": x.max(-1), "L1": np.abs(x).sum(-1), "L2": np.sqrt((x * x).sum(-1))}
    divisor = option_of(norms, norm, "norm")[..., None]
    return (x / np.where(divisor == 0, 1, divisor)).astype(np.float32)


@op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: list[int]) -> Array:
    tables = [np.atleast_2d(x).astype(np.float32) for x in inputs]
    parts = [x.reshape(len(x), -1)[:, :width] for x, width in zip(tables, inputdimensions, strict=True)]
    return np.hstack(
        [np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x, width in zip(parts, inputdimensions, strict=True)]
    )


@op("ZipMap", domain=ML, factory=True)
def zip_map(**attributes: Any) -> Callable[[Array], list[dict[Any, float]]]:
    labels = listed(attributes, "classlabels").tolist()

    def run(x: Array) -> list[dict[Any, float]]:
        if x.shape[-1] != len(labels) or x.ndim > 2:
            raise ValueError(f"it needs rows of {len(labels)} scores")
        rows: list[dict[Any, float]] = [{} for _ in range(len(x) if x.ndim == 2 else 1)]
        for label, column in zip(labels, x.reshape(len(rows), len(labels)).T.tolist(), strict=True):
            for row, score in zip(rows, column, strict=True):  # Twice as fast as a dict of a zip per row.
                row[label] = score
        return rows

    return run


def _dense(x: Mapping[Any, Any], keys: Sequence[Any], dtype: Any) -> Array:
    """The values of the keys as one row. A missing one is 0, or the empty string."""
    missing = "" if dtype is object else 0
    return np.fromiter(map(x.get, keys, repeat(missing)), dtype, len(keys))[None]


@op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Mapping[Any, Array], *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()
) -> Array:
    dtype = np.asarray(next(iter(x.values()), np.float32(0))).dtype
    return _dense(x, string_vocabulary or int64_vocabulary, object if dtype.kind in "OU" else dtype)


@op("CastMap", domain=ML)
def cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    keys = range(max_map) if option_of({"DENSE": False, "SPARSE": True}, map_form, "map_form") else sorted(x)
    dtype = option_of({"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}, cast_to, "cast_to")
    values = np.array([list(map(x.get, keys, repeat(0)))])
    return values.astype(str).astype(object) if dtype is object else values.astype(np.float64).astype(dtype)
