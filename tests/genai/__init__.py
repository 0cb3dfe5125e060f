"""Language models from onnxruntime-genai's builder, against onnxruntime. Not part of the test suite."""
