from splice.session.values import OrtValue  # noqa: F401  Released pickles name this path.
