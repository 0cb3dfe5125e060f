"""Benchmarks. Each is a script, and `gpu` is a package: `python -m benchmarks.gpu`."""
