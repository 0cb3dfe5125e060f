"""Small models, each after a fault that some runtime has had. cases/cases.tsv says what must hold in each."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from support.models import Level, session


@pytest.mark.parametrize("level", [Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_ALL], ids=lambda level: level.name)
@pytest.mark.parametrize("provider", ["numpy", "fused", "torch"])
@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("cases/*.onnxtxt")), ids=lambda path: path.stem)
def test_case(path, provider, level):
    model, stored = onnx.parser.parse_model(path.read_text()), np.load(path.with_suffix(".npz"))
    feeds = {key.removeprefix("in:"): stored[key] for key in stored if key.startswith("in:")}
    results = session(model.SerializeToString(), provider, graph_optimization_level=level).run(None, feeds)
    assert len(results) == len(stored) - len(feeds)
    for i, got in enumerate(results):
        if (want := stored[f"out:{i}"]).dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
