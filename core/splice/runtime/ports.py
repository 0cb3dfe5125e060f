from splice.runtime.feeds import ModelMetadata, NodeArg  # noqa: F401
