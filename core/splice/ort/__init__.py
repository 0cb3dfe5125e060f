"""All that only imitates onnxruntime.

The modules here are built on a session. The core itself consults only `terms`, which lies below it.
"""
