"""Ring attention on real ranks."""

from collections import deque
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from arcring.attention import Layout, plan_layouts, ring_attention
from arcring.attention.layout import KINDS
from tests.attention.reference import assert_exact, random_streams
from tests.ranks import run_ranks

MASKS = [(True, None), (True, (9, 5)), (False, (0, 0)), (False, (2, 30))]  # causal, window
UNEQUAL = [([70, 3, 0, 20, 4, 1], [70, 41, 5, 6, 0, 1]), ([2], [1])]  # Some queries see no key; some ranks hold none.


def batches(size):
    """(encoder lengths, decoder lengths)"""
    every = list(range(1, 4 * size + 2))
    yield every, every[::-1]
    yield from (([length], [length]) for length in every[:size])
    yield [37, 1, 420], [5, 2, 300]
    yield [0, 9, 0, 200], [4, 0, 0, 1]
    yield [0], [3]
    yield [], []


def checkpointed(*args, **kwargs):
    return checkpoint(ring_attention, *args, use_reentrant=False, **kwargs)


def check_shard_and_gather(layout, rank, group):
    tokens = sum(layout.lengths)
    stream = torch.arange(tokens * 6.0).view(tokens, 3, 2).mT.requires_grad_()
    x = layout.shard(stream, rank)
    assert torch.equal(x, stream[layout.indices(rank)])
    whole = layout.gather(x, group)
    assert torch.equal(whole, stream)
    (whole * stream.detach() * (rank + 1)).sum().backward()
    expected = torch.zeros_like(stream)
    expected[layout.indices(rank)] = x.detach() * sum(range(layout.ring_size + 1))
    assert torch.equal(stream.grad, expected)
    for values in torch.arange(tokens), torch.arange(tokens) % 3 == 0, torch.arange(tokens).bfloat16():
        assert torch.equal(layout.gather(layout.shard(values, rank), group=group), values)


def check_ring(group):
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    for kind, lengths in product(KINDS, batches(size)):
        encoder, decoder = plan_layouts(*lengths, size, kind)
        for queries, keys, causal in (encoder, encoder, False), (decoder, decoder, True), (decoder, encoder, False):
            assert_exact(queries, keys, causal, rank=rank, group=group)
    for kinds, causal in product(product(KINDS, repeat=2), (False, True)):
        queries, keys = (Layout([23, 1, 0, 150, 6], size, kind) for kind in kinds)
        assert_exact(queries, keys, causal, rank=rank, group=group)
    for kind, (causal, window), lengths in product(KINDS, MASKS, UNEQUAL):
        queries, keys = (Layout(each, size, kind) for each in lengths)
        assert_exact(queries, keys, causal, rank=rank, group=group, window=window, scale=0.7, heads=4, key_heads=2)
    for kind, lengths in product(KINDS, ([23, 0, 1, 6], [1], [])):
        check_shard_and_gather(Layout(lengths, size, kind), rank, group)
    layout = Layout([23, 1, 260], size, "balanced")
    assert_exact(layout, layout, True, rank=rank, group=group, attention=checkpointed)
    assert_exact(layout, layout, True, rank=rank, group=group, prepare=lambda x: x.mT.contiguous().mT)
    assert_exact(layout, layout, True, rank=rank, group=group, prepare=torch.Tensor.float, atol=1e-5)
    assert_exact(layout, layout, True, rank=rank, group=group, prepare=torch.Tensor.bfloat16, atol=8e-2)
    q, k, v = (x[layout.indices(rank)] for x in random_streams(layout, layout)[1:])
    recorded = ring_attention(q.requires_grad_(), k, v, layout, layout, group=group)
    with torch.no_grad():
        assert torch.equal(ring_attention(q, k, v, layout, layout, group=group), recorded)


def check_rings():
    rank = dist.get_rank()
    check_ring(None)
    for members in [1, 2, 3], [0, 2], [1, 3], [2]:
        group = dist.new_group(members)
        if rank in members:
            check_ring(group)
    outsider = Layout([4], 3)
    group = dist.new_group([1, 2, 3])
    q = torch.zeros(1, 1, 1)
    with pytest.raises(ValueError, match="ring of 3, but the group has 4 ranks"):
        ring_attention(q, q, q, outsider, outsider)
    if rank == 0:
        with pytest.raises(ValueError, match="not in the group"):
            ring_attention(q, q, q, outsider, outsider, group=group)


def record_batches():
    """Each batch that this rank posts, as (is a send, peer, shape), while the real exchanges run."""
    batches, post = [], dist.batch_isend_irecv

    def record(operations):
        assert all(operation.tensor.is_contiguous() and operation.tensor.numel() for operation in operations)
        batches.append([(each.op is dist.isend, each.peer, each.tensor.shape) for each in operations])
        return post(operations)

    # A low limit gives balanced layouts several stages, and the short sequences leave some of a rank's stages empty.
    with mock.patch.object(dist, "batch_isend_irecv", record), mock.patch("arcring.attention.plan.STAGE_TOKENS", 1):
        for kind, lengths, causal in product(KINDS, ([1], [2], [3], [5, 2], [300, 170, 9]), (False, True)):
            layout = Layout(lengths, 4, kind)
            assert_exact(layout, layout, causal, rank=dist.get_rank())
    return batches


def floats_sent():
    layout, post, sent = Layout([400], 4, "contiguous"), dist.batch_isend_irecv, []

    def record(operations):
        sent.extend(each.tensor.numel() for each in operations if each.op is dist.isend)
        return post(operations)

    assert_exact(layout, layout, False, rank=dist.get_rank())  # This warms the group up.
    with mock.patch.object(dist, "batch_isend_irecv", record):
        assert_exact(layout, layout, True, rank=dist.get_rank(), window=(10, 0), heads=6, key_heads=2, head_dim=4)
    return sum(sent)


def test_only_the_key_heads_and_the_keys_in_the_window_travel():
    """Ten keys and values cross each of three borders: in forward, again in backward, and back as gradients."""
    assert sum(run_ranks(floats_sent, 4)) == 3 * 3 * (10 * 2 * 2 * 4)


def test_exchanges_keep_the_rules_of_nccl():
    """The first batch has every rank. After it, a rank's batch must end before its next begins, and none buffers."""
    queues = [deque(batches) for batches in run_ranks(record_batches, 4)]
    for rank, queue in enumerate(queues):
        assert {peer for _, peer, _ in queue[0]} == set(range(4)) - {rank}
    while any(queues):
        matched = False
        for rank, queue in enumerate(queues):
            for sending, peer, shape in list(queue[0]) if queue else []:
                if sending and queues[peer] and (False, rank, shape) in queues[peer][0]:
                    queue[0].remove((True, peer, shape))
                    queues[peer][0].remove((False, rank, shape))
                    matched = True
        assert matched, f"deadlock at {[queue[0] if queue else None for queue in queues]}"
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()


def test_output_and_gradients_equal_dense_attention_on_rings_of_1_2_3_and_4():
    run_ranks(check_rings, 4)
