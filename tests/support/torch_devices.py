"""The torch provider's device path without a GPU, and a small decoder to run on it."""

import numpy as np
import torch

import splice
from splice_torch.provider import TorchProvider
from support.models import ints, model, normal


def on(device, **options):
    """The torch provider on a device. `meta` holds no values. `cpu:1` computes, and is not the host to Splice."""
    declared = {"reentrant": True, "precision": options.get("precision")}
    return splice.ProviderSpec("torch", 1, lambda: TorchProvider(torch.device(device), **options), **declared)


DECODER = model(
    """(int64[1, n] tokens, float[1, 2, p, 4] past) => (float[1, n, 10] logits, float[1, 2, t, 4] present) {
        e = Gather(table, tokens) s = Shape(tokens) dims = Concat<axis = 0>(s, heads)
        r = Reshape(e, dims) q = Transpose<perm = [0, 2, 1, 3]>(r)
        present = Concat<axis = 2>(past, q) keys = Transpose<perm = [0, 1, 3, 2]>(present)
        total = Shape<start = 2, end = 3>(present) count = Squeeze(total) at = Range(zero, count, one)
        slope = Cast<to = 1>(at) scores = MatMul(q, keys) biased = Add(scores, slope)
        weights = Softmax<axis = -1>(biased) mixed = MatMul(weights, present)
        t = Transpose<perm = [0, 2, 1, 3]>(mixed) flat = Reshape(t, joined) logits = MatMul(flat, out)
    }""",
    table=normal(10, 8),
    out=normal(8, 10),
    heads=ints(2, 4),
    joined=ints(0, 0, 8),
    zero=np.int64(0),
    one=np.int64(1),
)
EMPTY_CACHE = np.zeros((1, 2, 0, 4), np.float32)


def decode(opened, device, steps=4):
    """The logits of each step, with the cache bound on `device`."""
    binding, cache, results = opened.io_binding(), EMPTY_CACHE, []
    binding.bind_output("logits")
    binding.bind_output("present", device)
    for step in range(steps):
        binding.bind_cpu_input("tokens", ints(step)[None])
        binding.bind_cpu_input("past", cache)
        opened.run_with_iobinding(binding)
        logits, cache = binding.get_outputs()
        results.append(logits.numpy())
    return results, cache
