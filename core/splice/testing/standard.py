"""The node cases that ship with onnx."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import onnx

from splice.operators.random import RANDOM
from splice.testing.case import Case, operator_of, plain
from splice.testing.judge import Tolerance

DISPUTED = {
    "test_bernoulli.*": "6 cases. They expect the very numbers that their own generator drew.",
    "test_logsoftmax_small_log_probability.*expanded.*": (
        "12 cases. The graph takes the log of a sum that has already rounded to 1. LogSoftmax itself passes."
    ),
    "test_attention_4d_causal_fp16(_expanded)?": (
        "2 cases. Two of 192 float16 values are two steps from the expected ones, just outside the tolerance."
    ),
    "test_attention_4d_gqa_with_past_and_present_fp16_expanded": (
        "On fused only, which rounds to float16 once where the case rounds after each node. Two of 576 values differ."
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts taps that `ceil_mode` puts beyond the padding. Splice, like onnxruntime, does not."
    ),
}
"""The cases that a right provider may fail, and why."""


@cache
def standard_cases() -> list[Case]:
    """onnx's node cases, each followed by its form with constants if it has one. Making them takes seconds."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Making the cases overflows and divides by zero on purpose.
        found = load_model_tests(kind="node")
    cases = []
    for each in found:
        if each.model is None or each.data_sets is None:
            continue
        names = [info.name for info in each.model.graph.input]
        kinds = {node.op_type for node in each.model.graph.node}
        random = not kinds.isdisjoint(RANDOM) and ("Dropout" not in kinds or "training" in each.name)
        case = Case(
            each.name,
            operator_of(each.model),
            each.model.SerializeToString(),
            [dict(zip(names, plain(list(inputs)), strict=True)) for inputs, _ in each.data_sets],
            [plain(list(outputs)) for _, outputs in each.data_sets],
            Tolerance(fixed=(each.rtol, each.atol), values=not random),
            disputed=any(re.fullmatch(pattern, each.name) for pattern in DISPUTED),
        )
        cases += [case, *_with_constants(case, each.model)]
    return cases


def _with_constants(case: Case, original: onnx.ModelProto) -> Iterator[Case]:
    """A one-node case with all its inputs but the first as constants.

    Real models have weights and sizes as constants, and many providers take only those.
    """
    feeds, graph = case.feeds[0], original.graph
    rest = list(graph.input)[1:]
    if len(graph.node) == 1 and rest and all(info.type.HasField("tensor_type") for info in rest):
        model = onnx.ModelProto.FromString(case.model)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(feeds[i.name]), i.name) for i in rest)
        del model.graph.input[1:]
        first = {graph.input[0].name: feeds[graph.input[0].name]}
        expected = case.expected and case.expected[:1]
        yield replace(
            case, name=f"{case.name}, constants", model=model.SerializeToString(), feeds=[first], expected=expected
        )
