from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcring.config.settings import EpisodeSettings, ModelSettings
from arcring.data.augmentation import View
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.tasks.corpus import Corpus
from arcring.tasks.draws import Draws, permutation
from arcring.tasks.task import Pair, Task, TaskSet
from tests.puzzles import random_tasks

TASKS = random_tasks(12)


def sampler(sources=((TASKS, 1.0),), seed=0, max_side=30, **settings):
    corpus = Corpus(sources, max_side)
    rows = {key: row for row, key in enumerate(corpus.task_keys(), 1)}
    return Sampler(corpus, ModelSettings(), EpisodeSettings(**{"null_task_rate": 0, **settings}), seed, rows)


def summary(episode):
    return episode.task_row, episode.query.tolist(), episode.view, tuple(episode.slots)


def test_an_episode_depends_only_on_the_seed_and_its_number():
    backwards = sampler()
    expected = [summary(backwards.episode(number)) for number in reversed(range(40))][::-1]
    assert [summary(each) for each in sampler().episodes(0, 40)] == expected
    assert [summary(each) for each in sampler(seed=1).episodes(0, 40)] != expected


def test_the_draws_of_version_1_never_change():
    assert Draws("episode", 0, 0).sample(10, 5) == [7, 9, 0, 6, 3]
    assert permutation(6, "order", 0, 0).tolist() == [3, 2, 5, 0, 4, 1]


@given(st.integers(0, 30), st.integers(0, 30))
def test_a_sample_has_no_repeats(count, more):
    chosen = Draws(count, more).sample(count + more, count)
    assert len(set(chosen)) == count and set(chosen) <= set(range(count + more))


def test_each_epoch_has_every_task_once_in_a_new_order_and_view():
    first, second = sampler().episodes(0, 12), sampler().episodes(12, 24)
    assert sorted(each.task_row for each in first) == sorted(each.task_row for each in second) == list(range(1, 13))
    assert [each.task_row for each in first] != [each.task_row for each in second]
    assert not {each.view for each in first} & {each.view for each in second}


def test_any_pair_is_the_query_and_the_others_its_context():
    (task,) = tasks = random_tasks(1)
    inputs = sorted(str(pair.input) for pair in (*task.demos, *task.tests))
    episodes = sampler([(tasks, 1)]).episodes(0, 60)
    assert sorted({str(each.query) for each in episodes}) == inputs
    assert all(sorted([str(each.query), *(str(pair.input) for pair in each.context)]) == inputs for each in episodes)
    assert {slot for each in episodes for slot in each.slots} == set(range(1, 11))


def test_a_weight_multiplies_how_often_a_task_is_drawn():
    weighted = sampler([(TASKS, 1.0), (random_tasks(6, seed=1, demos=1), 3.0)])
    sizes = Counter(len(each.context) for each in weighted.episodes(0, 18 * 100))
    assert sizes[1] / sizes[3] == pytest.approx(3 * 6 / 12, rel=0.05)


def test_a_bias_to_small_tasks_of_one_gives_tasks_equally_many_cells():
    small, large = (Pair(*np.ones((2, side, side), np.uint8)) for side in (1, 2))
    tasks = TaskSet.from_tasks([Task("small", [small], []), Task("large", [large, large], [])])
    sizes = Counter(each.query.size for each in sampler([(tasks, 1)], small_task_bias=1).episodes(0, 1000))
    assert sizes[1] == pytest.approx(800, abs=30)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [({}, {10}), ({"context_pairs": 0}, {0}), ({"context_pairs": 3, "min_context_pairs": 1}, {1, 2, 3})],
)
def test_the_number_of_context_pairs_is_fixed_or_drawn(settings, counts):
    episodes = sampler([(random_tasks(2, demos=20), 1)], **settings).episodes(0, 50)
    assert {len(each.context) for each in episodes} == counts


def test_augmentation_and_the_null_row_follow_their_settings():
    assert {each.view for each in sampler(symmetries="none", recolour_rate=0).episodes(0, 30)} == {View()}
    assert {each.view.kind for each in sampler(recolour_rate=0.5).episodes(0, 200)} == set(range(16))
    assert 70 < sum(each.task_row == 0 for each in sampler(null_task_rate=0.5).episodes(0, 200)) < 130


def test_pairs_that_are_too_large_are_counted_and_never_drawn():
    tasks = random_tasks(40)
    small = sampler([(tasks, 1)], max_side=3)
    pairs = [pair for task in tasks for pair in (*task.demos, *task.tests)]
    assert small.corpus.too_large == sum(max(*pair.input.shape, *pair.output.shape) > 3 for pair in pairs) > 0
    grids = [grid for each in small.episodes(0, 60) for pair in (*each.context, each[2:4]) for grid in pair]
    assert np.max([grid.shape for grid in grids]) == 3
    with pytest.raises(UserError, match="no pair is left to train on: 48 have a grid over --max-side 1"):
        sampler(max_side=1)


def test_a_share_of_episodes_is_upright_and_only_the_others_are_rotated():
    model = ModelSettings(task_embedding=True, upright_share=0.25)
    episodes = Sampler(Corpus([(TASKS, 1.0)], 30), model, EpisodeSettings(), 0, {}).episodes(0, 800)
    dihedrals = [[each.view.dihedral for each in episodes if each.upright == upright] for upright in (False, True)]
    assert (set(dihedrals[0]), set(dihedrals[1])) == (set(range(8)), {0}) and 160 < len(dihedrals[1]) < 240
