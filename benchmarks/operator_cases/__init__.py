"""The cases of `benchmarks/operators.py`, by family."""

from benchmarks.operator_cases import classical, elementwise, language, layers, movement, quantized, structures
from benchmarks.operator_cases.case import CASES

_REASONS = {
    "its time is that of the decoder inside it": "ms.BeamSearch ms.GreedySearch ms.Sampling ms.WhisperBeamSearch",
    "its input is a sparse tensor, which each engine takes in a class of its own": "ms.SparseToDenseMatMul",
    "onnxruntime runs it only with one buffer bound to both its past and its present": "ms.SparseAttention",
}
LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names.split()}

__all__ = ["CASES", "LEFT_OUT", "classical", "elementwise", "language", "layers", "movement", "quantized", "structures"]
