import multiprocessing

# Set while onnxruntime runs, and seen by the parent process: a crash then is not Splice's.
IN_PEER = multiprocessing.RawValue("b")
