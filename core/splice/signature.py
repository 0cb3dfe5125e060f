from splice.runtime.ports import ModelMetadata, NodeArg  # noqa: F401  Released pickles name this path.
