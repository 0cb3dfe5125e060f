"""Score a Parquet data set, in this process or on Ray. docs/batch.md is the manual."""

from splice.errors import ProviderUnavailable


class _NeedsArrow(ProviderUnavailable, ImportError):
    pass


try:
    import pyarrow  # noqa: F401
except ImportError as error:
    raise _NeedsArrow(
        f"Batch scoring needs pyarrow, which cannot be imported ({error}). "
        f"Install Splice with the extra [batch], or run `pip install pyarrow`."
    ) from None

from splice.batch.job import Summary, score  # noqa: E402

__all__ = ["Summary", "score"]
