"""What a provider or a partitioner sees and gives. Graphs are read-only to both.

The contract only grows: every addition has a default. It names onnx-ir's classes without importing them.
"""

from splice.contract.devices import HOST, Device
from splice.contract.partitions import Claim, Claimant, Decline, Partition, Subgraph
from splice.contract.provider import (
    API_VERSION,
    PRECISIONS,
    Body,
    Branch,
    Context,
    Kernel,
    LoadContext,
    Provider,
    ProviderSpec,
    Quantized,
    Repetition,
    Timing,
)

__all__ = [
    "API_VERSION",
    "HOST",
    "PRECISIONS",
    "Body",
    "Branch",
    "Claim",
    "Claimant",
    "Context",
    "Decline",
    "Device",
    "Kernel",
    "LoadContext",
    "Partition",
    "Provider",
    "ProviderSpec",
    "Quantized",
    "Repetition",
    "Subgraph",
    "Timing",
]
