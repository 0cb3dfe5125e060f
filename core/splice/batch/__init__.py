"""Score a data set, in this process or on Ray. docs/batch.md is the manual."""

from splice.system.extras import require

require("pyarrow", title="pyarrow", feature="Batch scoring", extra="batch")

from splice.batch.job import Summary, score  # noqa: E402

__all__ = ["Summary", "score"]
