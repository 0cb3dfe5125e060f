"""The conformance kit: tests whatever a provider claims against the standard and the reference."""

from splice.testing.kit import conform
from splice.testing.pytest_tests import conformance_tests
from splice.testing.report import Failure, Report

__all__ = ["Failure", "Report", "conform", "conformance_tests"]
