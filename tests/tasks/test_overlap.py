import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from arcring.data.augmentation import View
from arcring.tasks import hashing
from arcring.tasks.corpus import Corpus
from arcring.tasks.overlap import Exclusion, found_in, leaks_by_id
from arcring.tasks.sources import load_source, parse_tasks
from arcring.tasks.task import Pair
from tests.tasks.samples import EXAMPLES

GRIDS = arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=3), elements=st.integers(0, 3))
FIXTURES = Path(__file__).parent / "fixtures"


def pair(given, answer):
    return {"input": [given], "output": [answer]}


def tasks(**pairs):
    """Each task's last pair is its test."""
    return parse_tasks({name: {"train": each[:-1], "test": each[-1:]} for name, each in pairs.items()}, "tasks")


def trained_on(*sets):
    return Corpus([(each, 1) for each in sets], 30).trained_on()


DEMO, OTHER = pair([1], [0]), pair([5, 0, 5, 5], [5])
TEST, RECOLOURED = pair([1, 2, 2], [2, 3]), pair([7, 7, 4], [1, 7])


@given(GRIDS, GRIDS, st.integers(0, 7), st.permutations(range(1, 10)))
def test_no_view_changes_a_recoloured_hash(given, answer, dihedral, colours):
    view = View(dihedral, (0, *colours))
    assert hashing.recoloured_hashes((view.apply(given), view.apply(answer))) == hashing.recoloured_hashes(
        (given, answer)
    )


def test_black_and_the_colours_that_input_and_output_share_tell_pairs_apart():
    pairs = [([1, 2], [1]), ([1, 2], [3]), ([1, 2], [0]), ([1, 0], [1]), ([1, 1], [1])]
    inputs, whole = zip(*(hashing.recoloured_hashes((np.uint8([a]), np.uint8([b]))) for a, b in pairs), strict=True)
    assert (len(set(inputs)), len(set(whole))) == (3, 5)


def test_copies_of_a_test_are_left_out_whatever_their_output_and_one_at_a_time_too():
    training = tasks(x=[RECOLOURED, pair([7, 7, 4], [0]), pair([0, 7, 7], [1, 7]), TEST])
    for scored in (tasks(a=[DEMO, TEST]), tasks(a=[DEMO, TEST]).without_solutions()):
        exclusion = Exclusion.of([scored], [training])
        one_by_one = [exclusion.excludes(training.pair(index)) for index in range(4)]
        assert exclusion.among(training).tolist() == one_by_one == [True, True, False, True]
    assert exclusion.excludes(Pair(np.uint8([[9], [8], [8]]), np.uint8([[1]])))


@pytest.mark.parametrize("demo", [RECOLOURED, TEST])
def test_a_tasks_own_demonstrations_stay_and_never_make_it_leaked(demo):
    scored = tasks(a=[demo, DEMO, TEST])
    training = tasks(a=[demo, OTHER, TEST], renamed=[DEMO, demo, TEST], stranger=[demo, OTHER])
    exclusion = Exclusion.of([scored], [training])
    assert exclusion.among(training).tolist() == [False, False, True, False, False, True, True, False]
    corpus = Corpus([(training, 1), (scored.without_solutions(), 1)], 30, exclusion)
    assert corpus.parts[1].usable.tolist() == [True, True, False]
    for each in (scored, scored.without_solutions()):
        assert corpus.trained_on().exposure(each) == ([], 0, 1)
    assert trained_on(scored).exposure(scored).leaked_ids == ["a"]


def test_a_recoloured_copy_leaks_and_overlaps_alike():
    scored, other = (
        tasks(a=[DEMO, TEST], b=[DEMO, pair([1, 2, 2], [0])], c=[DEMO, pair([3], [0])]),
        tasks(x=[DEMO, RECOLOURED]),
    )
    assert trained_on(other).exposure(scored).leaked_ids == ["a"]
    assert trained_on(other).exposure(scored.without_solutions()).leaked_ids == ["a", "b"]
    found = found_in(scored, other)
    assert (found["answered_tasks"], found["test_inputs"]) == ({"a": ["x"]}, 2)


def test_the_default_data_leaks_most_of_arc_agi_1():
    assert len(trained_on(load_source("arc2:train")).exposure(load_source("arc1:eval")).leaked_ids) == 376


def test_every_id_in_a_name_counts():
    ours, theirs = tasks(**{"135a2760": [DEMO, TEST], "0934a4d8": [DEMO, TEST]}), [OTHER, OTHER]
    both = tasks(**{"007bbfb7_135a2760": theirs, "0934a4d8_007bbfb7": theirs})
    assert (leaks_by_id(ours, both), leaks_by_id(both, ours)) == (list(ours.ids), list(both.ids))


def test_stored_hashes_and_keys_never_change():
    keys = [f"{key:016x}" for key in trained_on(load_source(str(EXAMPLES))).keys.tolist()]
    assert keys == json.loads((FIXTURES / "trained-on.json").read_text())
    older, newer = (load_source(str(FIXTURES / name)) for name in ("format-1.pack", "format-1-recoloured.pack"))
    assert older.recoloured_hashes.tolist() == newer.recoloured_hashes.tolist()


def test_a_resume_reads_no_grid_of_an_older_pack(monkeypatch):
    exclusion, pack = Exclusion.of([load_source(str(EXAMPLES))], []), load_source(str(FIXTURES / "format-1.pack"))
    monkeypatch.setattr(pack, "pair", pytest.fail)
    assert Corpus([(pack, 1)], 30, exclusion).leaked == len(pack.test_pairs)
