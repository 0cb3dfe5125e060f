"""The row of totals with which a spreadsheet may end."""

import re

_LABEL = re.compile(r"\s*((grand )?totals?|sum)\s*:?\s*", re.IGNORECASE)


def labels_totals(cell: str) -> bool:
    """Whether a row that starts with this cell is likely to hold the sums of the others."""
    return bool(_LABEL.fullmatch(cell))
