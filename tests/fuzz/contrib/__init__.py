"""The operators from outside the standard: moves for the generated graphs, and small models for `files` to spoil."""

from fuzz.contrib.attention import ATTENTION
from fuzz.contrib.exporters import EXPORTERS
from fuzz.contrib.language import LANGUAGE
from fuzz.contrib.quantisers import QUANTISERS
from fuzz.contrib.samples import NODES, written

__all__ = ["CONTRIB", "NODES", "written"]

CONTRIB = [*ATTENTION, *EXPORTERS, *LANGUAGE, *QUANTISERS]
