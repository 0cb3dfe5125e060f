"""The kit as pytest tests."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx

from splice.contract import ProviderSpec
from splice.testing.case import GRAPHS
from splice.testing.kit import DEVICE, conform
from splice.testing.report import Failure, Report

_REST = "(others)"


def conformance_tests(provider: str | ProviderSpec, **settings: Any) -> Callable[..., None]:
    """One test per operator. Assign the result to a name that starts with `test`. `settings` are `conform`'s."""
    import pytest

    standard = {schema.name for schema in onnx.defs.get_all_schemas()} | {GRAPHS, DEVICE}
    rows = sorted(settings.get("operators") or standard)

    @cache
    def outcome() -> Report | Exception:
        try:
            return conform(provider, **settings)
        except Exception as error:  # Every test gets it, without another attempt.
            return error

    def row_of(failure: Failure) -> str:
        return failure.operator if failure.operator in rows else _REST

    @pytest.mark.parametrize("operator", [*rows, _REST])
    def test(operator: str) -> None:
        if isinstance(report := outcome(), Exception):
            raise report
        if failures := [each for each in report.failures if row_of(each) == operator]:
            pytest.fail("\n".join(map(str, failures)), pytrace=False)
        if operator != _REST and not report.to_dict()["operators"].get(operator, {}).get("passed"):
            pytest.skip("not claimed")

    return test
