"""onnxruntime's terms that the core's own classes accept or refuse. They import nothing above the contract."""
