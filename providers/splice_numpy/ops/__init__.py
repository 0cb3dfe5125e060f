"""Operators by family. Importing a module registers its operators."""

from splice_numpy.ops import activation, arithmetic, conv, create, index, matmul, norm, pool, reduce, shape

__all__ = ["activation", "arithmetic", "conv", "create", "index", "matmul", "norm", "pool", "reduce", "shape"]
