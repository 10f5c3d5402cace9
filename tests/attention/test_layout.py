"""Layouts, and the sharing of work."""

import pickle
import random

import arckit
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arcring.attention import Layout, plan_layouts, split_ranges
from arcring.attention.balance import episode_cost, spread
from arcring.attention.layout import KINDS
from arcring.bench.attention import ring_cost

EPISODES = st.lists(st.tuples(st.integers(0, 900), st.integers(0, 300)), max_size=6)


def holders(layout):
    """The ranks that hold some of each sequence."""
    sequence = torch.arange(len(layout.lengths)).repeat_interleave(torch.tensor(layout.lengths))
    held = [set(sequence[layout.indices(rank)].tolist()) for rank in range(layout.ring_size)]
    return [{rank for rank, sequences in enumerate(held) if n in sequences} for n in range(len(layout.lengths))]


@given(st.integers(0, 100), st.integers(1, 12))
def test_each_part_takes_the_ceiling_of_what_is_left(length, parts):
    start = 0
    ranges = split_ranges(length, parts)
    assert len(ranges) == parts
    for done, part in enumerate(ranges):
        assert (part.start, part.stop) == (start, start - (start - length) // (parts - done))
        start = part.stop


def test_contiguous_and_zigzag_hold_the_documented_positions():
    assert [Layout([5, 2], 2, "contiguous").indices(rank).tolist() for rank in (0, 1)] == [[0, 1, 2, 5], [3, 4, 6]]
    assert [Layout([8, 1], 2, "zigzag").indices(rank).tolist() for rank in (0, 1)] == [[0, 1, 6, 7, 8], [2, 3, 4, 5]]


@given(EPISODES, st.integers(1, 9), st.sampled_from(KINDS))
def test_every_token_is_on_exactly_one_rank(episodes, size, kind):
    encoder, decoder = [e for e, _ in episodes], [d for _, d in episodes]
    for layout in *plan_layouts(encoder, decoder, size, kind), Layout(encoder, size, kind):
        parts = [layout.indices(rank) for rank in range(size)]
        assert all(part.dtype == torch.int64 and part.tolist() == sorted(part.tolist()) for part in parts)
        assert sorted(torch.cat(parts).tolist()) == list(range(sum(layout.lengths)))


def test_a_padding_mask_gives_the_layout_of_the_real_tokens():
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 1]])
    for form in mask, mask.bool(), mask.float():
        assert Layout.from_padding_mask(form, 2, "contiguous") == Layout([2, 0, 2], 2, "contiguous")


def test_layouts_are_equal_only_if_they_place_tokens_alike():
    together, _ = plan_layouts([100, 100], [3000, 1], 2, "balanced")
    assert together != Layout([100, 100], 2, "balanced")
    assert together == pickle.loads(pickle.dumps(together))
    assert len({Layout(form, 2) for form in ([3, 4], (3, 4), np.array([3, 4]), torch.tensor([3, 4]))}) == 1


def test_balanced_splits_the_long_episode_and_keeps_short_ones_whole():
    encoder, decoder = plan_layouts([5000] + [30] * 8, [1000] + [10] * 8, 4, "balanced")
    assert holders(encoder) == holders(decoder)
    assert [len(ranks) for ranks in holders(encoder)] == [4] + [1] * 8


def test_a_wide_model_gets_layouts_that_even_out_its_tokens():
    draw = random.Random(0)
    lengths = [draw.randrange(50, 3000) for _ in range(16)], [draw.randrange(10, 900) for _ in range(16)]
    narrow, wide = plan_layouts(*lengths, 4), plan_layouts(*lengths, 4, token_work=6 * 4096)
    assert narrow == plan_layouts(*lengths, 4, token_work=400)
    assert ring_cost(*wide, 6 * 4096).busiest_work < ring_cost(*narrow, 6 * 4096).busiest_work
    assert episode_cost(10, 5, 1000) - episode_cost(10, 5) == 600 * 15


def test_equal_episodes_do_not_travel():
    cost = ring_cost(*plan_layouts([700] * 8, [200] * 8, 4, "balanced"))
    assert (cost.tokens_sent, cost.imbalance) == (0, 1)


def test_the_cost_counts_sends_and_waits():
    cost = ring_cost(*plan_layouts([4], [4], 2, "contiguous"), token_work=0)
    assert cost == (4 + 2 + 4, 8 + 7 + 8, 8 + 5 + 8)


def test_balanced_halves_the_traffic_and_stays_even_on_arc_agi_2():
    tasks = [[a.size + b.size for a, b in task.train + task.test] for task in arckit.load_data("arcagi2")[0]]
    draw = random.Random(0)
    for _ in range(10):
        episodes = [(sum(pairs), draw.choice(pairs)) for pairs in draw.sample(tasks, 32)]
        lengths = [cells - query for cells, query in episodes], [query + 2 for _, query in episodes]
        balanced = plan_layouts(*lengths, 8, "balanced")
        assert ring_cost(*balanced).tokens_sent <= ring_cost(*plan_layouts(*lengths, 8, "zigzag")).tokens_sent / 2
        assert ring_cost(*balanced).imbalance <= 1.15
        assert ring_cost(*balanced, token_work=0).imbalance <= 1.15


@given(EPISODES, st.integers(1, 5))
def test_spread_places_every_item_and_is_even_to_within_one(episodes, parts):
    costs = [episode_cost(*episode) for episode in episodes]
    members = spread(costs, parts)
    sums = [sum(costs[item] for item in items) for items in members]
    assert len(members) == parts
    assert sorted(item for items in members for item in items) == list(range(len(costs)))
    assert max(sums) - min(sums) <= max(costs, default=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split_ranges(4, 0), "parts must be at least 1"),
        (lambda: split_ranges(-1, 2), "length must be at least 0"),
        (lambda: Layout([3, -1], 2), r"lengths\[1\] must be at least 0"),
        (lambda: Layout([2.5], 2), r"lengths\[0\] must be an integer"),
        (lambda: Layout(7, 2), "lengths must be a list"),
        (lambda: Layout([3], 0), "ring_size must be at least 1"),
        (lambda: Layout([3], 2, "striped"), "one of contiguous, zigzag, balanced"),
        (lambda: Layout([3], 2).indices(2), "rank must be below the ring size"),
        (lambda: Layout([3], 2).indices(-1), "rank must be at least 0"),
        (lambda: Layout([3], 2).shard(torch.ones(4, 2), 0), "layout has 3 tokens, but the stream has 4 rows"),
        (lambda: Layout([3], 2).shard([1, 2, 3], 0), "stream must be a tensor"),
        (lambda: Layout([3], 2).shard(torch.ones(3), 2), "rank must be below the ring size"),
        (lambda: Layout([3], 1).gather(torch.ones(2)), "holds 3 tokens, but x has 2 rows"),
        (lambda: Layout([3], 1).gather(torch.tensor(1)), "x must be a tensor with a row"),
        (lambda: Layout([3], 2).gather(torch.ones(2)), "A ring of 2 needs a process group"),
        (lambda: Layout.from_padding_mask(torch.ones(3), 2), r"shape \(batch, length\)"),
        (lambda: Layout.from_padding_mask(torch.tensor([[0, -torch.inf]]), 2), "has other values"),
        (lambda: plan_layouts([1, 2], [1], 2, "zigzag"), "2 encoder lengths and 1 decoder"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
