"""onnxruntime's rotary embeddings, on each provider and as bodies."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.contrib import agree, agree_whatever_is_known, call, octets, on_standard_operators
from support.models import PROVIDERS, alone, assert_close, ints, normal, oracle

TOKENS, HEADS = normal(2, 5, 24), normal(2, 3, 5, 8)  # Both are three heads of 8 values.
POSITIONS = octets(2, 5, dtype=np.int64, limit=9)


def tables(width):
    return normal(9, width), normal(9, width, seed=1)


@pytest.mark.parametrize("x", [TOKENS, HEADS], ids=["3 axes", "4 axes"])
@pytest.mark.parametrize("positions", [ints(2), np.int64(2), POSITIONS], ids=["start", "scalar", "each"])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_half_of_a_head_is_turned(x, positions, interleaved):
    node = f"RotaryEmbedding<num_heads = 3, rotary_embedding_dim = 4, interleaved = {interleaved}>"
    agree(node, x, positions, *tables(2), opsets=[18])


@pytest.mark.parametrize("width", [2, 4, 6, 12])
def test_without_attributes_the_tables_give_the_size_of_a_head(width):
    agree("RotaryEmbedding", TOKENS, POSITIONS, *tables(width), opsets=[18])


@pytest.mark.parametrize("x", [TOKENS, HEADS], ids=["3 axes", "4 axes"])
@pytest.mark.parametrize(("turned", "width"), [(4, 4), (4, 6), (8, 6)])
def test_tables_wider_than_needed_still_have_a_row_for_each_position(x, turned, width):
    """onnxruntime gets only the columns that count.

    It refuses tables wider than a head. It documents those as wide as a head, but reads them as if their rows were
    as short as needed, so that position 1 gets angles from the row of position 0.
    """
    node, wide = f"RotaryEmbedding<num_heads = 3, rotary_embedding_dim = {turned}>", tables(width)
    want = oracle(*call(node, x, POSITIONS, *(table[:, : turned // 2] for table in wide)))
    data, feeds = call(node, x, POSITIONS, *wide)
    for opened in (*(alone(data, provider) for provider in PROVIDERS), on_standard_operators(data)):
        assert_close(opened.run(None, feeds), want)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("more", "x", "width"),
    [("", HEADS, 6), ("", TOKENS, 24), ("<num_heads = 3>", TOKENS, 6), ("<rotary_embedding_dim = 16>", HEADS, 8)],
    ids=["head", "token", "num_heads", "dimension"],
)
def test_turning_more_than_a_head_is_refused(provider, more, x, width):
    data, feeds = call(f"RotaryEmbedding{more}", x, POSITIONS, *tables(width))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    with pytest.raises(InvalidArgument, match="turns"):
        alone(data, provider).run(None, feeds)


@pytest.mark.parametrize("more", ["scale = 2.0", "is_packed_batching = 1"])
def test_attributes_that_change_nothing(more):
    agree(f"RotaryEmbedding<{more}>", TOKENS, POSITIONS, *tables(4), opsets=[18])


@pytest.mark.parametrize("positions", [ints(5), ints(-1), POSITIONS + 9, POSITIONS - 9], ids=["5", "-1", "9", "-9"])
def test_a_position_outside_the_tables_is_refused(positions):
    data, feeds = call("RotaryEmbedding", TOKENS, positions, *tables(4))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    for opened in (*(alone(data, provider) for provider in PROVIDERS), on_standard_operators(data)):
        with pytest.raises(InvalidArgument):
            opened.run(None, feeds)


STREAMS = octets(3, 2, 5, dtype=np.int64, limit=9)


@pytest.mark.parametrize("x", [normal(2, 5, 32), normal(2, 2, 5, 16)], ids=["3 axes", "4 axes"])
@pytest.mark.parametrize(
    "more",
    [
        "mrope_section = [4, 2, 2]",
        "mrope_section = [4, 3, 1], mrope_layout = 1, interleaved = 1",
        "mrope_section = [2, 0, 2], rotary_embedding_dim = 8, scale = 1.5",
    ],
)
def test_three_positions_for_a_token(x, more):
    agree_whatever_is_known(f"MRotaryEmbedding<num_heads = 2, {more}>", x, STREAMS, *tables(4 if "dim" in more else 8))
