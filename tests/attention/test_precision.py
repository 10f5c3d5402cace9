"""Blocks of 16-bit inputs are merged in float32. Scores near zero would not show it."""

from functools import partial

import pytest
import torch

from arcring.attention import Layout, ring_attention
from tests.attention.reference import dense_attention, random_streams, with_gradients


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_scores_lose_no_precision_in_the_merge(dtype):
    layout, window = Layout([700, 330], 1), (300, 0)  # A query's window spans several blocks.
    dout, q, k, v = (x.to(dtype) for x in random_streams(layout, layout))
    q[..., 0] = k[..., 0] = 16  # This adds 128 to every score, which bfloat16 would round to a whole number.
    dense = partial(dense_attention, query_lengths=layout.lengths, key_lengths=layout.lengths, causal=True)
    expected = with_gradients(partial(dense, window=window), *(x.double() for x in (dout, q, k, v)))
    results = with_gradients(partial(ring_attention, queries=layout, keys=layout, window=window), dout, q, k, v)
    for result, value in zip(results, expected, strict=True):
        # The first channel of dq is zero but for rounding.
        assert (result - value)[..., 1:].norm() < 2 * torch.finfo(dtype).eps * value[..., 1:].norm()
