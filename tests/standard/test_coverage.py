import platform
import re
import sys

import onnx
import pytest

from splice.operators.schemas import NOW_INPUTS
from splice_numpy.provider import filled_table
from support import operators

pytestmark = pytest.mark.skipif(
    not onnx.__version__.startswith(f"{operators.ONNX_VERSION}."), reason="the page describes another onnx"
)


def test_the_page_of_operators_is_current():
    written, missing = operators.PAGE.read_text().split(operators.MISSING_HEADING)
    current, now_missing = operators.page().split(operators.MISSING_HEADING)
    assert written == current, "Run `python tests/support/operators.py`."
    # Another version of onnxruntime has other kernels, and so has its build for another platform.
    if operators.ONNXRUNTIME in missing and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert missing == now_missing, "Run `python tests/support/operators.py`."
    for domain, names in re.findall(r"^- `(\S+)`: ([^.]+)", missing, re.MULTILINE):
        for name in re.findall(r"\w+", names):
            assert not operators.runs(domain.removesuffix("ai.onnx"), name), f"{name} is listed as missing."


def test_every_version_of_every_operator_runs_and_names_all_its_attributes():
    gaps = []
    for schema in onnx.defs.get_all_schemas_with_history():
        versions = filled_table()._entries.get((schema.domain, schema.name), {})
        entry = versions.get(max((since for since in versions if since <= schema.since_version), default=0))
        if entry is None:
            if not (schema.has_function or schema.has_context_dependent_function or schema.name == "Gradient"):
                gaps.append((schema.name, schema.since_version))
        elif "**" not in entry.keywords:
            now_inputs = {"consumed_inputs", *NOW_INPUTS.get(schema.name, ())}
            gaps += [
                (schema.name, schema.since_version, name)
                for name in set(schema.attributes) - entry.keywords - now_inputs
            ]
    assert gaps == []
