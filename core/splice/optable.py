from splice.operators.table import OpTable, _Entry  # noqa: F401  Released pickles name this path.
