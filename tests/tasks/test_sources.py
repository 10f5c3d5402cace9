import functools
import re
from pathlib import Path

import arckit
import numpy as np
import pytest

from arcring.cli.data import summarise
from arcring.errors import UserError
from arcring.tasks.overlap import found_in, leaks_by_id, recurring_test_pairs
from arcring.tasks.sources import Source, absolute_source, load_source, parse_source, parse_tasks, source_reads
from tests.tasks.samples import as_lists, challenges, example, examples, messages, solutions, write, write_zip

built_in = functools.cache(load_source)


@pytest.mark.parametrize(("name", "version"), [("arc1", "arcagi"), ("arc2", "arcagi2")])
def test_built_in_sets_equal_what_arckit_loads(name, version):
    for split, theirs in zip(("train", "eval"), arckit.load_data(version), strict=True):
        ours = built_in(f"{name}:{split}")
        assert list(ours.ids) == sorted(task.id for task in theirs)
        for task in ours:
            other = theirs[task.id]
            assert len(task.demos) == len(other.train)
            for pair, expected in zip((*task.demos, *task.tests), (*other.train, *other.test), strict=True):
                assert np.array_equal(pair.input, expected[0]) and np.array_equal(pair.output, expected[1])


def test_the_summary_of_arc2_has_its_known_figures():
    summary = summarise(built_in("arc2:train"))
    assert (summary["tasks"], summary["test_inputs"], summary["test_outputs"]) == (1000, 1076, 1076)
    assert summary["fingerprint"] == "a001696bbd7d8f5d303a20e95be56159"
    cells = summary["lengths"]["demo_cells_per_task"]
    assert (cells["median"], cells["max"], summary["lengths"]["demo_pairs_per_task"]["max"]) == (682, 7200, 10)


def test_max_side_keeps_the_small_tasks_and_counts_the_others():
    with messages() as lines:
        assert len(load_source("arc1:eval@max_side=10")) == 77
        assert len(load_source("arc1:train@weight=2,max_side=10")) == 178
    assert lines[0] == "arc1:eval: kept 77 tasks and left out 323 with a grid over 10 a side."


def test_overlap_finds_the_known_leaks():
    evaluation = built_in("arc1:eval")
    leaks = {name: found_in(evaluation, built_in(name))["answered_tasks"] for name in ("arc2:train", "arc2:eval")}
    assert (len(leaks["arc2:train"]), len(leaks["arc2:train"].keys() | leaks["arc2:eval"].keys())) == (376, 382)
    exact, recoloured = {"070dd51e": ["40853293"]}, {"50a16a69": ["caa06a1f"]}
    assert found_in(evaluation, built_in("arc1:train"))["answered_tasks"] == exact | recoloured


def test_overlap_sees_through_rotation_and_tells_an_input_from_an_answer():
    turned = {name: np.rot90(grid) for name, grid in example("crop")["test"][0].items()}
    wrong = {"input": np.fliplr(example("fall")["test"][0]["input"]), "output": [[1]]}
    other = parse_tasks({"x": [turned, wrong]}, "other")
    assert found_in(parse_tasks(examples(), "tasks"), other) == {
        "ids": 0,
        "tasks": 2,
        "demo_pairs": 0,
        "test_inputs": 2,
        "test_pairs": 1,
        "answered_tasks": {"crop": ["x"]},
        "tasks_by_id": [],
    }
    unsolved = parse_tasks(challenges(examples()), "tasks")
    assert found_in(unsolved, unsolved)["test_pairs"] == 0
    assert recurring_test_pairs(parse_tasks({**examples(), "x": [turned, wrong]}, "tasks")) == 1


def test_a_leak_by_id_needs_a_telling_id_and_other_grids():
    def named(name, ids):
        return parse_tasks(dict.fromkeys(ids, example(name)), "tasks")

    trivial, telling = ["0", "a", "t12", "task001", "00000007", "easy/3"], ["00576224", "Center1", "e9bb6954"]
    ours = named("crop", trivial + telling)
    assert leaks_by_id(ours, named("fall", trivial + telling)) == telling
    assert leaks_by_id(ours, named("fall", ["gen/e9bb6954_17"])) == ["e9bb6954"]
    assert leaks_by_id(ours, ours) == leaks_by_id(built_in("arc1:eval"), built_in("arc2:train")) == []
    generated = [{"input": [[colour]], "output": [[0]]} for colour in range(10)]
    assert leaks_by_id(ours, parse_tasks({"Center1": example("crop")["train"] + generated}, "other")) == ["Center1"]


def test_options_follow_an_at_sign_unless_the_path_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a@weight=3", example("crop"))
    assert parse_source("arc1:eval") == Source("arc1:eval", None, None)
    assert parse_source("me@home/x@max_side=10, weight=0.5") == Source("me@home/x", 0.5, 10)
    assert parse_source("me@home/x=1") == Source("me@home/x=1", None, None)
    assert parse_source("a@weight=3") == Source("a@weight=3", None, None)
    assert parse_source("a@weight=3@weight=2") == Source("a@weight=3", 2.0, None)
    assert absolute_source("a@weight=3@weight=2") == f"{tmp_path}/a@weight=3@weight=2"
    assert absolute_source("arc1:eval@max_side=10") == "arc1:eval@max_side=10"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("arc1:eval@side=3", "'side' is not an option"),
        ("arc1:eval@10", "'10' is not an option"),
        ("arc1:eval@weight=0", "must be a number above 0"),
        ("arc1:eval@weight=nan", "must be a number above 0"),
        ("arc1:eval@max_side=2.5", "must be a whole number"),
        ("arc1:eval@extra_pairs=-1", "must be all, none or a whole number"),
        ("arc1:eval@weight=1,weight=2", "given twice"),
        ("arc2:evaluation", "Did you mean arc2:eval?"),
        ("no/such/folder", "no such file or folder"),
        ("", "no such file or folder"),
    ],
)
def test_a_mistaken_source_is_refused(text, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        load_source(text)


def test_python_callers_may_give_arrays_and_get_the_checks_of_files():
    def arrays(pairs):
        return [{"input": np.float32(pair["input"]), "output": list(np.array(pair["output"]))} for pair in pairs]

    task = {part: arrays(pairs) for part, pairs in example("crop").items()}
    assert as_lists(parse_tasks({"test": task}, "tasks")) == {"test": example("crop")}
    task["train"][1]["input"] = np.array([[0, 259]])
    with pytest.raises(UserError, match=re.escape("mine: task 'a': train[1].input row 0, column 1 is 259")):
        parse_tasks({"a": task}, "mine")
    for value, cause in ((example("crop"), "single task"), ({}, "holds no tasks"), ([task], "is a list")):
        with pytest.raises(UserError, match=cause):
            parse_tasks(value, "mine")


def test_a_source_reads_its_tasks_and_solutions_by_any_link_and_not_its_strays(tmp_path):
    folder = tmp_path / "set"
    kaggle = write(folder / "x_challenges.json", challenges(examples()))
    answers = write(folder / "x_solutions.json", solutions(examples()))
    (folder / "linked.json").symlink_to(outside := write(tmp_path / "outside.json", example("crop")))
    (tmp_path / "hard.json").hardlink_to(answers)
    read = [kaggle, answers, outside, tmp_path / "hard.json", write(folder / "deep/cut.json", '{"train": [')]
    read.append(write_zip(folder / "more.zip", {"a.json": example("fall")}))
    strays = [write(folder / "submission.json", {"a": [{"attempt_1": [[1]]}]}), write(folder / "notes.txt", "x")]
    assert all(source_reads(f"{folder}@max_side=3", Path(path)) for path in read)
    assert not any(source_reads(str(folder), Path(path)) for path in [*strays, folder / "new.json"])
    assert source_reads(kaggle, Path(answers)) and not source_reads(kaggle, Path(outside))
    assert source_reads("arc1:eval", Path(arckit.__file__).parent / "data/arcagi_aa922be.json")
