"""Ranks whose calls differ get an error, and can go on."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from arcring.attention import Layout, plan_layouts, ring_attention
from tests.attention.reference import assert_exact
from tests.ranks import run_ranks

USUAL = Layout([30, 12], 3)
OTHERS = [
    Layout([12, 30], 3),  # The same number of rows, which would give wrong results and no hang.
    Layout([300], 3),
    Layout([], 3),
    Layout([30, 12], 3, "contiguous"),
    Layout([30, 12], 4),
]


def attend(layout, heads=2, missing_rows=0, **options):
    x = torch.zeros(len(layout.indices(dist.get_rank())) - missing_rows, heads, 4)
    return ring_attention(x, x, x, layout, layout, **options)


def gather(layout):
    return layout.gather(layout.indices(dist.get_rank()))


def check_differences():
    rank = dist.get_rank()
    for odd in 0, 2:
        for other in OTHERS:
            for call in attend, gather:
                call(USUAL)  # So that only one rank meets something new.
                with pytest.raises(ValueError, match="passed different layouts"):
                    call(other if rank == odd else USUAL)
    for options in {"causal": True}, {"window": (3, 3)}, {"scale": 0.1}:
        with pytest.raises(ValueError, match="causal, window or scale: rank 1 differs from rank 0"):
            attend(USUAL, **options if rank == 1 else {})
    with pytest.raises(ValueError, match="different heads"):
        attend(USUAL, heads=1 + rank)
    with pytest.raises(ValueError, match="but q has" if rank == 1 else "Rank 1 of the ring passed bad arguments"):
        attend(USUAL, missing_rows=rank == 1)
    whole, together = Layout([50] * 3, 3, "balanced"), plan_layouts([50] * 3, [900, 1, 1], 3)[0]
    with pytest.raises(ValueError, match="different layouts"):  # Those with `whole` have nothing to exchange.
        attend(together if rank == 1 else whole)
    assert_exact(USUAL, USUAL, True, rank=rank)


def check_both_channels():
    check_differences()
    with (
        mock.patch.object(dist, "get_backend_config", lambda _: "cuda:nccl"),
        mock.patch.object(dist, "all_gather", None),
    ):
        check_differences()
    store = dist.group.WORLD.get_group_store()
    assert not store.check([f"arcring/0/{dist.get_rank()}"])


def test_every_rank_is_told_what_differs():
    run_ranks(check_both_channels, 3, timeout=60)
