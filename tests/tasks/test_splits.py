from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from arcring.config.settings import DataSettings, EpisodeSettings, ModelSettings
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.tasks.overlap import Exclusion
from arcring.tasks.splits import Splits
from arcring.tasks.task import Pair
from tests.puzzles import random_tasks, write_tasks
from tests.tasks.samples import example, messages, write


def grids_drawn(corpus):
    episodes = Sampler(corpus, ModelSettings(), EpisodeSettings(), 0, {}).episodes(0, 40 * len(corpus))
    return {str(grid) for each in episodes for pair in (*each.context, each[2:4]) for grid in pair}


def test_a_turned_evaluation_test_input_is_left_out_of_training(tmp_path):
    training, evaluation = list(random_tasks(3)), random_tasks(2, seed=1)
    leak = Pair(np.rot90(evaluation[0].tests[0].input), np.full((5, 5), 7, np.uint8))
    training[0] = replace(training[0], demos=[*training[0].demos, leak])
    settings = DataSettings((write_tasks(training, tmp_path / "a"),), (write_tasks(evaluation, tmp_path / "b"),))
    corpus = Splits.load(settings).corpus(30)
    assert (corpus.leaked, corpus.pairs) == (1, 12)
    assert str(leak.output) not in grids_drawn(corpus)
    assert corpus.trained_on().exposure(evaluation.without_solutions()) == ([], 0, 0)
    unfiltered = Splits.load(settings).corpus(30, Exclusion()).trained_on()
    assert unfiltered.exposure(evaluation.without_solutions()) == ([evaluation.ids[0]], 1, 0)
    assert unfiltered.exposure(evaluation) == ([], 0, 0)  # The output is not the solution.


def test_evaluation_demonstrations_are_trained_on_but_never_their_tests(tmp_path):
    evaluation = random_tasks(4, seed=1)
    splits = Splits.load(DataSettings((), (write_tasks(evaluation, tmp_path),), train_on_eval_demos=True))
    for corpus in (splits.corpus(30), splits.corpus(30, Exclusion())):
        assert grids_drawn(corpus) == {str(grid) for task in evaluation for pair in task.demos for grid in pair}
        assert corpus.trained_on().exposure(evaluation) == ([], 0, 4)


def test_generated_pairs_under_an_evaluation_id_are_warned_of(tmp_path):
    evaluation = write(tmp_path / "eval/e9bb6954.json", example("crop"))
    for name, leaked in (("e9bb6954", 1), ("007bbfb7", 0)):
        training = write(tmp_path / f"{name}.json", example("fall")["train"])
        splits = Splits.load(DataSettings((training,), (evaluation,), train_on_eval_demos=True))
        with messages() as lines:
            splits.corpus(30)
        assert [line.startswith(f"possible leak by id: {training}") for line in lines] == [True] * leaked


def test_the_known_leak_in_arc_agi_1_is_found():
    splits = Splits.load(DataSettings(("arc1:train",), ("arc1:eval",)))
    ((tasks, _, usable),) = splits.corpus(30).parts
    owners = np.searchsorted(tasks.pair_starts, np.flatnonzero(~usable), side="right") - 1
    assert "40853293" in {tasks.ids[row] for row in owners}


@pytest.mark.parametrize("amount", [2, 0.2])
def test_whole_tasks_of_each_family_are_held_out(tmp_path, amount):
    splits = Splits.load(DataSettings((write_tasks(random_tasks(30, families=3), tmp_path),), (), holdout=amount))
    (held,), ((kept, _),) = splits.eval_sets, splits.training
    assert held.name == "eval" and set(Counter(held.tasks.families).values()) == {2}
    assert len(kept) == 24 and not set(kept.ids) & set(held.tasks.ids)


def test_sets_get_names_and_fixed_subsets(tmp_path):
    source = write_tasks(random_tasks(9), tmp_path)
    sets = Splits.load(DataSettings((source,), (source, f"hard={source}@max_side=9", source), holdout=1)).eval_sets
    assert [each.name for each in sets] == ["eval", "hard", "eval2", "holdout"]
    assert len(sets[0].subset(3).tasks) == 3 and set(sets[0].subset(3).tasks.ids) < set(sets[1].subset(5).tasks.ids)
    with pytest.raises(UserError, match="two sets 'a'"):
        Splits.load(DataSettings((), (f"a={source}", f"a={source}")))
    with pytest.raises(UserError, match="--holdout 9 takes 9 of the 9"):
        Splits.load(DataSettings((source,), (), holdout=9))
