from splice.operators.forests import Forest  # noqa: F401  Released pickles name this path.
