"""Plans, and every rank's part of them run in one process."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from arcring.attention import Layout, calls, plan, plan_layouts
from arcring.attention.check import TOLERANCE, plans_error, ring_error
from arcring.attention.layout import KINDS
from arcring.attention.plan import plan_attention
from tests.attention.reference import visible_pairs

FULL, CAUSAL = (None, None), (None, 0)
SHAPES = [(1, 1, 1), (3, 3, 8), (3, 1, 3), (6, 2, 8)]  # heads, key heads, head_dim


@st.composite
def attentions(draw, longest=40):
    """(queries, keys, window), in any two kinds of layout."""
    size, same = draw(st.integers(1, 5)), draw(st.booleans())
    pairs = draw(st.lists(st.tuples(st.integers(0, longest), st.integers(0, longest)), max_size=5))
    queries = Layout([pair[0] for pair in pairs], size, draw(st.sampled_from(KINDS)))
    keys = Layout([pair[not same] for pair in pairs], size, draw(st.sampled_from(KINDS)))
    side = st.integers(0, 3) | st.integers(0, longest) | st.none()
    return queries, keys, draw(st.sampled_from([FULL, CAUSAL]) | st.tuples(side, st.just(0)) | st.tuples(side, side))


def all_plans(queries, keys, window):
    return [plan_attention(queries, keys, causal=False, rank=rank, window=window) for rank in range(keys.ring_size)]


def error(queries, keys, window, shape=(2, 2, 3), scale=None):
    plans = [each.to("cpu") for each in all_plans(queries, keys, window)]
    return plans_error(plans, queries, keys, window, torch.float64, shape, scale)


@settings(max_examples=200)
@given(attentions(longest=120) | attentions(longest=12))
def test_blocks_cover_each_visible_pair_once_and_only_needed_keys_travel(attention):
    queries, keys, window = attention
    masks = [visible_pairs(*lengths, window=window) for lengths in zip(queries.lengths, keys.lengths, strict=True)]
    visible = torch.block_diag(torch.ones(0, 0, dtype=torch.bool), *masks)
    covered = torch.zeros_like(visible, dtype=torch.int8)
    plans = all_plans(*attention)
    for own in plans:
        rows, columns = queries.indices(own.rank), keys.indices(own.rank)
        for number, stage in enumerate(own.stages):
            if stage.receives:
                sent = {peer: plans[peer].stages[number].sends[own.rank] for peer in stage.receives}
                arrived = torch.cat([keys.indices(peer)[a:b] for peer, spans in sent.items() for a, b in spans])
                columns = torch.cat([arrived[a:b] for a, b in stage.order])
                assert len(columns) == sum(stage.receives.values())
                assert visible[rows][:, columns].any(0).all()
            for block in stage.blocks:
                assert block.height > 0 and block.width > 0  # An empty block kills the CPU kernel.
                assert not block.causal or block.height == block.width  # Kernels align other diagonals differently.
                ones = torch.ones(block.height, block.width, dtype=torch.int8)
                place = rows[slice(*block.queries), None], columns[slice(*block.keys)]
                covered[place] += ones.triu() if block.mirrored else ones.tril() if block.causal else ones
    assert torch.equal(covered, visible.to(torch.int8))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_short_length_is_exact(size):
    for length in range(1, 4 * size + 2):
        for kind in "contiguous", "zigzag":
            layout = Layout([length], size, kind)
            assert max(error(layout, layout, FULL), error(layout, layout, CAUSAL)) < 1e-9


@settings(max_examples=100)
@given(attentions(), st.sampled_from([0, 60, 10**6]), st.sampled_from(SHAPES), st.sampled_from([None, 0.9]))
def test_any_mix_of_padded_and_fused_calls_is_exact(attention, small, shape, scale):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "SMALL_WORK", small)
        patch.setattr(calls, "SMALL_PARTIAL_WORK", small)
        patch.setattr(calls, "COLUMN_WIDTH", 16)
        patch.setattr(calls, "BACKWARD_WIDTH", 16)
        patch.setattr(calls, "HALVE_ABOVE", 33)
        assert error(*attention, shape, scale) < 1e-9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_ring_of_four_in_one_process_is_exact(kind, dtype):
    assert ring_error("cpu", dtype, kind=kind, heads=2, head_dim=8) < TOLERANCE[dtype]


def test_hops_that_share_a_stage_are_exact_whatever_its_limit(monkeypatch):
    layout = Layout([330, 200, 120, 60, 7], 6, "balanced")
    stage_counts = set()
    for limit in 1, 300, 10**6:
        monkeypatch.setattr(plan, "STAGE_TOKENS", limit)
        plans = all_plans(layout, layout, FULL)
        stage_counts.add(len(plans[0].stages))
        largest = max(sum(stage.receives.values()) for each in plans for stage in each.stages)
        assert largest <= max(limit, *(each.key_count for each in plans))
        assert max(error(layout, layout, FULL), error(layout, layout, CAUSAL)) < 1e-9
    assert len(stage_counts) == 3


@given(attentions(longest=250))
def test_all_ranks_keep_the_received_keys_or_none_does_and_those_are_few(attention):
    plans = all_plans(*attention)
    assert len({each.keeps_keys for each in plans}) == 1
    if plans[0].keeps_keys:
        received = [sum(sum(stage.receives.values()) for stage in each.stages) for each in plans]
        assert attention[1].kind == "balanced" and max(received) <= max(each.key_count for each in plans)


def test_keys_that_were_kept_in_several_stages_are_exact(monkeypatch):
    monkeypatch.setattr(plan, "_group_hops", lambda *_: [[1], [2], [3]])
    monkeypatch.setattr(plan, "_few_travel", lambda *_: True)
    layout = Layout([330, 30, 7], 4, "balanced")
    assert all(each.keeps_keys for each in all_plans(layout, layout, FULL))
    assert max(error(layout, layout, FULL), error(layout, layout, (50, 0))) < 1e-9


def test_whole_episodes_need_no_exchange():
    encoder, decoder = plan_layouts([50] * 4, [20] * 4, 4, "balanced")
    assert all(len(each.stages) == 1 for each in all_plans(decoder, encoder, FULL))


def test_zigzag_evens_out_causal_work():
    layout = Layout([4096], 4, "zigzag")
    work = [
        [sum(block.work for block in stage.blocks) for stage in each.stages]
        for each in all_plans(layout, layout, CAUSAL)
    ]
    assert work == work[:1] * 4


@pytest.mark.parametrize("causal", [False, True])
def test_many_small_sequences_take_one_call(causal):
    layout = Layout([*range(4, 104, 3), *[100] * 20], 1)
    (stage,) = plan_attention(layout, layout, causal=causal, rank=0).to("cpu").device_stages
    assert len(stage.calls) == 1
    assert error(layout, layout, CAUSAL if causal else FULL) < 1e-9
