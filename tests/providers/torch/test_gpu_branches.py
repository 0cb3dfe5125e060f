"""Ways that only a GPU takes, with real numbers on the CPU."""

import numpy as np
import pytest
import torch

from splice_torch.ops import packed, scores
from splice_torch.passes import int4
from support.models import assert_close, normal


class NotOnTheCpu(torch.Tensor):
    is_cpu = False


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


def hiding(kind, heads, queries):
    """A mask whose first query sees no key."""
    visible = tensor(2, heads, queries, 9, seed=3) > -0.5
    visible[0, 0, 0] = False
    return visible if kind is bool else torch.where(visible, tensor(2, heads, queries, 9), kind)


@pytest.mark.parametrize("kind", [bool, -np.inf, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize("queries", [1, 5])
def test_attention_with_shared_heads_and_a_tamed_mask_is_softmax(kind, kv_heads, mask_heads, queries):
    q, k, v = tensor(2, 6, queries, 8), tensor(2, kv_heads, 9, 8), tensor(2, kv_heads, 9, 4)
    mask = hiding(kind, mask_heads, queries)
    got = scores.attend(q.as_subclass(NotOnTheCpu), k, v, mask, scale=0.3)
    k, v = (each.repeat_interleave(6 // kv_heads, 1) for each in (k, v))
    added = torch.where(mask, 0, -np.inf) if kind is bool else mask
    assert_close([got.numpy()], [((q @ k.mT * 0.3 + added).softmax(-1).nan_to_num(0) @ v).numpy()])


def test_four_bit_weights_are_unpacked_for_many_rows():
    attributes = {"N": 16, "K": 64, "bits": 4}
    rng = np.random.default_rng(0)
    arrays = rng.integers(256, size=(16, 32), dtype=np.uint8), normal(16, 2), rng.integers(256, size=16, dtype=np.uint8)
    weights = int4._packed(arrays, attributes, torch.device("cpu"))
    weights.append(torch.from_numpy(arrays[0]))
    x = tensor(int4.MAX_FEW_ROWS + 1, 64)
    want = x @ packed.matrix_of(*map(torch.from_numpy, arrays), attributes).T
    assert_close([int4._product(32, x, weights, None).numpy()], [want.numpy()], 1e-2)
