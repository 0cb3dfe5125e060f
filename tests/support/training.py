"""Small models to train, and the demo's data inverted."""

from functools import cache
from importlib import resources

import numpy as np

from support.models import model, normal

X, LABELS = normal(32, 4), np.arange(32) % 3
WEIGHTS = {"w": normal(4, 3), "b": normal(3)}
DIGITS = resources.files("splice.cli") / "digits/digits.onnx"


def linear(ending, **more):
    return model(f"(float[n, 4] x) => (y) {{ product = MatMul(x, w) z = Add(product, b) {ending} }}", **WEIGHTS, **more)


LINEAR = linear("y = Identity(z)")
NOISY = linear(
    "normed = BatchNormalization(z, scale, shift, mean, variance) y = Dropout(normed, ratio)",
    **{
        "scale": np.float32([1, 2, 3]),
        "shift": np.zeros(3, "f"),
        "mean": np.zeros(3, "f"),
        "variance": np.ones(3, "f"),
    },
    ratio=np.float32(0.25),
)


@cache
def inverted_digits():
    from sklearn.datasets import load_digits

    data, order = load_digits(), np.random.default_rng(0).permutation(1797)
    return np.float32(1 - data.images[order, None] / 16), data.target[order]
