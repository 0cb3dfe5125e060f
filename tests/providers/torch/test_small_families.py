"""Precursors of standard operators, early experiments, Fourier transforms and linear models."""

import numpy as np
import pytest

from support.contrib import call
from support.models import ints, normal
from support.torch_operators import assert_like_numpy, on_all_devices

X, TABLE = normal(2, 3, 5, 4), normal(5, 3)
LINEAR = f"coefficients = {normal(6).tolist()}, intercepts = [0.5, -1.0]"
CASES = {
    "com.microsoft.": [
        ("GatherND", X, ints(1, -1, 0, 2).reshape(2, 2)),
        ("GridSample", X, normal(2, 3, 3, 2)),
        ("Trilu<upper = 0>", X, np.int64(1)),
        ("ExpandDims", X, np.int32(-2)),
        ("Pad", TABLE, ints(1, 0, -1, 2), np.float32([3])),
        ('Pad<mode = "reflect">', TABLE, ints(1, 0, 1, 2)[None]),
        ("Range", np.int32(2), np.int32(7)),
        ("Range", np.float32(2), np.float32(-1), np.float32(-0.75)),
        ("ConvTransposeWithDynamicPads<strides = [2, 2]>", X, normal(3, 2, 3, 3), ints(1, 0, 1, 2), normal(2)),
    ],
    "": [
        ("Affine<alpha = 2.0, beta = 0.5>", X),
        ("Scale<scale = 2.0>", X),
        ("ScaledTanh<alpha = 2.0, beta = 0.5>", X),
        ("ParametricSoftplus<alpha = 2.0, beta = 0.5>", X),
        ("ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0]>", X),
        ("Crop<border = [1, 2, 0, 1]>", X),
        ("DynamicSlice", X, ints(1), ints(-1), ints(2)),
        ("DFT<onesided = 1>", normal(2, 9, 1)),
        ("DFT", normal(2, 9, 3, 2), np.int64(12), np.int64(1)),
        ("DFT<inverse = 1, onesided = 1>", normal(2, 5, 3, 2), np.int64(8), np.int64(1)),
        ("STFT", normal(2, 40, 1), np.int64(3), normal(8)),
        ("STFT<onesided = 0>", normal(2, 40, 2), np.int64(5), None, np.int64(7)),
    ],
    "ai.onnx.ml.": [
        ("ArrayFeatureExtractor", TABLE, ints(2, 0)),
        ("Binarizer<threshold = 0.5>", TABLE),
        ('Normalizer<norm = "L2">', TABLE),
        ("FeatureVectorizer<inputdimensions = [2, 4]>", TABLE, TABLE),
        (f'LinearRegressor<{LINEAR}, targets = 2, post_transform = "SOFTMAX">', TABLE),
    ],
}
FLAT = [(domain, case) for domain, cases in CASES.items() for case in cases]


@on_all_devices
@pytest.mark.parametrize(("domain", "case"), FLAT, ids=[case[0].split("<")[0] for _, case in FLAT])
def test_it_gives_numpys_answer(device, domain, case):
    assert_like_numpy(device, *call(*case, domain=domain))


@on_all_devices
@pytest.mark.parametrize("model", [LINEAR, "coefficients = [1.0, -2.0, 0.5]"], ids=["two scores", "one score"])
def test_a_linear_classifier(device, model):
    node = f'LinearClassifier<{model}, classlabels_ints = [7, 9], post_transform = "LOGISTIC">'
    assert_like_numpy(device, *call(node, TABLE, outputs="y, scores", domain="ai.onnx.ml."))
