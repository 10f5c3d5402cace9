"""What `ring_attention` sends. A result can be exact and still have cost the network too much."""

from unittest import mock

import torch
import torch.distributed as dist

from arcring.attention import Layout, ring_attention
from tests.ranks import run_ranks

TOKENS, HEADS, HEAD_DIM = 40, 6, 4


def bytes_sent(key_heads, dtype=torch.float32, window=None):
    """By this rank, forward and backward. Numbers that only keep the ranks in step are not counted."""
    layout, post = Layout([2 * TOKENS], 2, "contiguous"), dist.batch_isend_irecv
    q, k, v = (torch.ones(TOKENS, n, HEAD_DIM, dtype=dtype, requires_grad=True) for n in (HEADS, key_heads, key_heads))
    sent = []

    def record(operations):
        sent.extend(each.tensor for each in operations if each.op is dist.isend)
        return post(operations)

    with mock.patch.object(dist, "batch_isend_irecv", record):
        ring_attention(q, k, v, layout, layout, window=window).sum().backward()
    return sum(tensor.nbytes for tensor in sent if tensor.numel() > 1 and tensor.is_floating_point())


def run_cases():
    return bytes_sent(6), bytes_sent(2), bytes_sent(2, torch.bfloat16), bytes_sent(2, window=(3, 3))


def test_only_the_key_value_heads_and_the_keys_in_the_window_travel_in_their_own_type():
    # Keys and values travel in forward and in backward, and their gradients travel back.
    head = 3 * 2 * HEAD_DIM
    expected = TOKENS * 6 * head * 4, TOKENS * 2 * head * 4, TOKENS * 2 * head * 2, 3 * 2 * head * 4
    assert run_ranks(run_cases, 2) == [expected] * 2
