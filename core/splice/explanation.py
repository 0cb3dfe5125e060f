from splice.report.explanation import Explanation  # noqa: F401  Released pickles name this path.
