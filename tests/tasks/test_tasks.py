import pickle

import numpy as np
import pytest
from hypothesis import given

from arcring.errors import UserError
from arcring.tasks.sources import load_source, parse_tasks
from arcring.tasks.task import Pair, Task, TaskSet
from tests.tasks.samples import EXAMPLES, as_lists, challenges, example, examples, grids


def orientations(grid):
    return [np.rot90(side, turns) for side in (np.array(grid, np.uint8), np.uint8(grid).T) for turns in range(4)]


def test_the_arrays_describe_demonstrations_then_tests_in_order_of_id():
    tasks = parse_tasks({"z": challenges(examples())["frame"], "a": example("crop")}, "tasks")
    assert list(tasks.ids) == ["a", "z"]
    assert tasks.pair_starts.tolist() == [0, 4, 9]
    assert tasks.demo_counts.tolist() == [3, 3]
    assert tasks.test_pairs.tolist() == [3, 7, 8]
    assert tasks.shapes[[0, 3, 8]].tolist() == [[4, 5, 2, 3], [5, 5, 2, 3], [5, 7, 0, 0]]
    assert tasks.pair(3).output.tolist() == [[0, 7, 0], [7, 5, 7]]
    assert tasks.pair(8).output is None
    assert tasks[-1].id == "z"
    assert not tasks.has_solutions and tasks.select([0]).has_solutions


def test_stored_hashes_never_change():
    tasks = load_source(str(EXAMPLES))
    assert tasks.keys[0] == tasks[0].key == "ea033a446464132e1b854783775372c1"
    assert tasks.fingerprint == "40c8df09cd16c9ad0f8236b2d5f8d0ba"
    assert (int(tasks.input_hashes[0]), int(tasks.pair_hashes[0])) == (13499859813876086027, 3795036584465653038)


def test_a_key_depends_on_the_demonstrations_alone_in_any_order():
    task = load_source(str(EXAMPLES))[0]
    assert Task("other", task.demos[::-1], [], "family").key == task.key
    assert Task(task.id, task.demos[1:], task.tests).key != task.key
    assert Task(task.id, [Pair(*pair[::-1]) for pair in task.demos], task.tests).key != task.key


def test_a_fingerprint_changes_with_any_id_cell_shape_or_role():
    one, two = {"input": [[1, 2]], "output": [[3]]}, {"input": [[4]], "output": [[5]]}
    variants = [
        {"a": {"train": [one, two]}},
        {"b": {"train": [one, two]}},
        {"a": {"train": [two, one]}},
        {"a": {"train": [one], "test": [two]}},
        {"a": {"train": [one], "test": [{"input": [[4]]}]}},
        {"a": {"train": [{**one, "input": [[1], [2]]}, two]}},
        {"a": {"train": [{**one, "output": [[4]]}, two]}},
    ]
    assert len({parse_tasks(variant, "tasks").fingerprint for variant in variants}) == len(variants)


@given(grids(colours=1), grids(colours=1))
def test_pairs_hash_alike_exactly_when_one_is_the_other_turned(question, answer):
    pairs = [Pair(first, second) for first in orientations(question) for second in orientations(answer)]
    tasks = TaskSet.from_tasks([Task("t", pairs, [])])
    turned = [(first.tolist(), second.tolist()) for first, second in pairs[::9]]
    assert len(set(tasks.input_hashes)) == 1
    for (first, second), pair_hash in zip(pairs, tasks.pair_hashes, strict=True):
        assert (pair_hash == tasks.pair_hashes[0]) == ((first.tolist(), second.tolist()) in turned)


def test_a_selection_equals_a_set_built_from_those_tasks():
    tasks = load_source(str(EXAMPLES))
    chosen, built = tasks.select([2, 0]), TaskSet.from_tasks([tasks[0], tasks[2]])
    assert as_lists(chosen) == as_lists(built)
    assert (chosen.fingerprint, [*chosen.keys], [*chosen.ids]) == (built.fingerprint, [*built.keys], ["crop", "frame"])
    assert chosen.pair_hashes.tolist() == built.pair_hashes.tolist()
    assert list(tasks.select([])) == []


def test_a_set_without_solutions_keeps_no_trace_of_them():
    changed = examples()
    changed["fall"]["test"][0]["output"] = [[9]]
    values = (examples(), changed, challenges(examples()))
    assert len({pickle.dumps(parse_tasks(value, "tasks").without_solutions()) for value in values}) == 1


def test_a_selection_without_solutions_does_not_carry_those_of_other_tasks():
    secret = {"train": example("crop")["train"], "test": [{"input": [[1]], "output": [[9, 8, 7, 6, 9, 8, 7, 6]]}]}
    tasks = parse_tasks({"a": challenges(examples())["fall"], "b": secret}, "tasks")
    assert bytes([9, 8, 7, 6] * 2) in pickle.dumps(tasks)
    assert bytes([9, 8, 7, 6] * 2) not in pickle.dumps(tasks.select([0]).without_solutions())


def test_two_tasks_cannot_share_an_id():
    task = load_source(str(EXAMPLES))[0]
    with pytest.raises(UserError, match="two tasks have the id 'crop'"):
        TaskSet.from_tasks([task, task])
