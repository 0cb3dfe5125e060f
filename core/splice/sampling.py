from splice.operators.sampling import ResizeAxis  # noqa: F401  Released pickles name this path.
