from splice.operators.table import OpEntry as _Entry, OpTable  # noqa: F401, I001  Released pickles name this path.
