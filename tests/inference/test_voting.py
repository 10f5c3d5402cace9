import numpy as np
import pytest

from arcring.inference.plan import Row, batches
from arcring.inference.voting import Ranking, Vote, as_grid, as_text, merge, rank, ranked_candidates
from arcring.inference.work_queue import assign
from arcring.models.buckets import Buckets


def votes(*answers):
    return [Vote(grid, score, f"near {grid}", 1.0) for grid, score in answers]


def test_votes_come_first_and_likelihood_breaks_ties():
    assert rank(votes(("a", -3), ("b", -1), ("c", -9), ("c", -9)), {}) == ["c", "b", "a"]


def test_each_copy_of_a_task_has_an_attempt_and_the_upright_one_leads_where_augmented_views_disagree():
    upright = Ranking(["u", "b"], 1.0)
    assert merge([Ranking(["a", "b", "c"], 0.9), upright]) == ["a", "u", "b", "c"]
    assert merge([Ranking(["a", "b", "c"], 0.3), upright]) == ["u", "a", "b", "c"]
    assert merge([Ranking(["u", "c"], 0.9), upright]) == ["u", "c", "b"]
    assert merge([Ranking(["a", "b"], 0.1)]) == ["a", "b"] and merge([]) == []


def test_rescoring_can_overturn_votes_but_only_among_the_leaders():
    cast = votes(("a", -1), ("a", -1), ("a", -1), ("b", -1), ("b", -1), ("c", 0))
    assert rank(cast, {"a": [-1, -30], "b": [-5, -5]}) == ["b", "a", "c"]
    assert rank(cast, {"a": [-5, -5], "b": [-5, -4.9]}) == ["a", "b", "c"]


@pytest.mark.parametrize("views", [1, 8])
def test_twice_the_votes_are_worth_log_two_of_mean_log_probability_under_any_number_of_views(views):
    cast = votes(("a", -1), ("a", -1), ("b", -1))
    assert rank(cast, {"a": [-5.69] * views, "b": [-5] * views}) == ["a", "b"]
    assert rank(cast, {"a": [-5.70] * views, "b": [-5] * views}) == ["b", "a"]


def test_for_nvarc_each_vote_is_worth_one_of_mean_log_probability():
    cast = votes(*[("a", -1)] * 4, ("b", -1))
    assert [rank(cast, {"a": [score], "b": [-5]}, as_nvarc=True)[0] for score in (-7.99, -8.01)] == ["a", "b"]


@pytest.mark.parametrize(("agreeing", "attempts"), [(60, [1, 3]), (59, [3, 1])])
def test_the_upright_copy_leads_when_the_others_best_grid_has_under_60_of_100_votes(agreeing, attempts):
    augmented = votes(*[("1:1", -1)] * agreeing, *[("1:2", -1)] * (100 - agreeing))
    ranked = ranked_candidates([(augmented, []), ([Vote("1:3", -1, "1:4", 1.0)], [])])
    assert [each.grid.item() for each in ranked[:2]] == attempts


def test_a_unanimous_answer_is_followed_by_the_closest_runner_up():
    assert rank([Vote("a", -1, "far", 5.0), Vote("a", -1, "close", 0.5)], {}) == ["a", "close"]
    assert rank([Vote("a", -1, "far", 5.0), Vote("a", -1, "a", 0.5)], {}) == ["a", "far"]
    assert rank([Vote("a", -1, "a", 0.5)], {}) == ["a"] and rank([], {}) == []


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (3, 2), (1, 12)])
def test_a_grid_survives_as_text(shape):
    grid = np.random.default_rng(0).integers(0, 10, shape, dtype=np.uint8)
    assert np.array_equal(as_grid(as_text(grid.T)), grid.T)


def test_batches_keep_to_their_tokens_and_ranks_get_even_work():
    items = [Row(str(tokens), None, 0, tokens) for tokens in (10, 500, 30, 45, 50, 10, 10)]
    assert [[item.tokens for item in batch] for batch in batches(items, Buckets(100))] == [
        [500],
        [50, 45],
        [30, 10, 10],
        [10],
    ]
    assert assign([6, 3, 2, 1, 1], 2) == [0, 1, 1, 1, 0]
