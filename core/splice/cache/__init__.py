"""Stored plans: their keys, their files, and the folder that holds them. Nothing here imports onnx."""
