from hypothesis import given
from hypothesis import strategies as st

from arcring.data.batches import share_out
from arcring.runtime.world import Topology

batches = st.lists(st.tuples(st.integers(0, 300), st.integers(3, 100)), min_size=1, max_size=20)


@given(batches, st.integers(1, 4), st.integers(1, 3), st.none() | st.integers(1, 400))
def test_every_episode_runs_once_within_the_budget_and_all_rings_make_as_many_passes(lengths, rings, size, budget):
    shares = share_out(lengths, Topology(rings, size), budget)
    assert sorted(place for places in shares for place in places) == list(range(len(lengths)))
    assert len(shares) == rings if budget is None else len(shares) % rings == 0
    for places in shares:
        assert budget is None or len(places) == 1 or sum(sum(lengths[place]) for place in places) <= budget * size


def test_episodes_are_spread_by_cost_and_not_by_count():
    assert sorted(map(len, share_out([(100, 10)] * 5 + [(3000, 900)], Topology(rings=2)))) == [1, 5]
