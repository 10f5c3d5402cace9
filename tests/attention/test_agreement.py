"""Ranks whose calls differ get an error, and can go on."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from arcring.attention import Layout, exchange, plan_layouts, ring_attention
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


def alone(**options):
    x, layout = torch.zeros(42, 2, 4), Layout([30, 12], 1)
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
    with pytest.raises(ValueError, match="different layouts"):
        alone(group=dist.group.WORLD) if rank == 1 else attend(USUAL)
    assert_exact(USUAL, USUAL, True, rank=rank)


def check_both_channels():
    agreement = exchange.Agreement(None, 3, layouts=None, options=None)
    with pytest.raises(ValueError, match="cannot send cuda tensors"), agreement.checking(torch.device("cuda", 0)):
        pass
    check_differences()
    with (
        mock.patch.object(dist, "get_backend_config", lambda _: "cuda:nccl"),
        mock.patch.object(dist, "all_gather", None),
    ):
        check_differences()
    world = dist.group.WORLD
    assert not world.get_group_store().check([f"arcring/{exchange._histories[world].calls - 2}/{dist.get_rank()}"])


def test_every_rank_is_told_what_differs():
    run_ranks(check_both_channels, 3, timeout=60)


def check_a_rank_on_its_own(backends):
    exchange.PATIENCE, rank = 0.5, dist.get_rank()
    results, layout = dist.new_group(), Layout([30, 12], 2)
    attend(layout)
    with mock.patch.object(dist, "get_backend_config", lambda _: backends):
        if rank == 0:  # A rank may evaluate alone, and be late for the next call.
            with torch.no_grad():
                alone()
            time.sleep(2.2)
        attend(layout)
        if rank == 0:
            alone()
            if "cpu:" in backends:
                with pytest.raises(RuntimeError):  # The other rank hangs up.
                    dist.all_reduce(torch.zeros(1))
        else:
            with pytest.raises(ValueError, match="Rank 0 passed layouts for a ring of 1"):
                attend(layout)
    dist.distributed_c10d._world.default_pg = results  # The harness ends with a barrier.


@pytest.mark.parametrize("backends", ["cpu:gloo", "cuda:nccl"])
def test_nobody_waits_long_for_a_rank_that_passed_a_ring_of_one(backends):
    run_ranks(check_a_rank_on_its_own, 2, backends, timeout=60)
