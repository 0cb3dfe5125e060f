"""Small models, each after a fault that some runtime has had. cases/cases.tsv says what must hold in each."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from support.models import PROVIDERS, Level, leaving

# The operators that numpy runs for a provider, by case. Everywhere else fallback is off.
LEFT_TO_NUMPY = {
    ("loop_zero_trips", "fused"): ["Loop"],
    ("loop_zero_trips", "torch"): ["Loop"],
    ("int64_arithmetic_beyond_double", "fused"): ["Add", "Div", "Mod", "ReduceSum"],  # The rest follows Mod.
    ("no_detections_flow_through", "fused"): ["Greater", "NonZero"],
}
LEFT_UNLESS_FOLDED = {("qdq_conv_full_range_weights", "fused"): ["Conv"]}  # It needs constant weights.


@pytest.mark.parametrize("level", [Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_ALL], ids=lambda level: level.name)
@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("cases/*.onnxtxt")), ids=lambda path: path.stem)
def test_case(path, provider, level):
    data = onnx.parser.parse_model(path.read_text()).SerializeToString()
    stored = np.load(path.with_suffix(".npz"))
    feeds = {key.removeprefix("in:"): stored[key] for key in stored if key.startswith("in:")}
    left = LEFT_TO_NUMPY | LEFT_UNLESS_FOLDED if level == Level.ORT_DISABLE_ALL else LEFT_TO_NUMPY
    opened = leaving(left.get((path.stem, provider), []), data, provider, graph_optimization_level=level)
    results = opened.run(None, feeds)
    assert len(results) == len(stored) - len(feeds)
    for i, got in enumerate(results):
        want = stored[f"out:{i}"]
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
