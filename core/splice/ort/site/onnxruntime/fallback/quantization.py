raise ModuleNotFoundError(
    "Splice does not have onnxruntime.quantization. Install onnxruntime as well: its tools then run on Splice.",
    name=__name__,
)
