from splice.operators.windows import WindowAxis  # noqa: F401  Released pickles name this path.
