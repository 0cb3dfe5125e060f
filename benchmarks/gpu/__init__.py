"""Check the torch provider on a GPU, and time it beside PyTorch: `python -m benchmarks.gpu`."""
