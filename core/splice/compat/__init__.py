from splice.ort.install import install_as_onnxruntime as install_as_onnxruntime  # A released import path.
