"""In onnxruntime, the native part. None of that is ever loaded."""

from . import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state  # noqa: F401
