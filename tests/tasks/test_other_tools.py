"""Tasks and submissions as other tools and sites write them. `fixtures/cases` has a small one of each."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from arcring.errors import UserError
from arcring.tasks.scoring import score_submission
from arcring.tasks.sources import absolute_source, load_source, parse_tasks, source_reads
from arcring.tasks.submission import as_json, read_submission
from tests.tasks.samples import as_lists, challenges, example, examples, messages, solutions, write, write_zip

CASES = Path(__file__).parent / "fixtures" / "cases"
A_AND_B = as_lists(load_source(str(CASES / "one-bad-attempt/tasks")))


def load(source):
    with messages() as lines:
        return load_source(str(source)), lines


def refusal(source, read=load_source):
    with pytest.raises(UserError) as caught:
        read(str(source))
    return str(caught.value)


def score(submission, tasks):
    with messages() as lines:
        return score_submission(read_submission(submission), load_source(str(tasks)))["score"], lines


def zipped(folder, tmp_path):
    return shutil.make_archive(str(tmp_path / folder.name), "zip", folder.parent, folder.name)


@pytest.mark.parametrize("options", ["", "@max_side=5"])
def test_extra_pairs_are_counted_in_a_warning_whose_advice_reads_them(options):
    path = CASES / "extra-pairs-dropped/swap.json"
    plain, lines = load(f"{path}{options}")
    assert (plain.keys[0], len(plain[0].demos)) == ("dde0005c827ccb70e303dc4f70a49ba0", 2)
    assert "3 pairs under 'arc-gen' in 1 task" in lines[-1]
    value = json.loads(path.read_text())
    advised = load_source(re.search("`(.*)`", lines[-1])[1])
    assert as_lists(advised) == {"swap": {"train": value["train"] + value["arc-gen"], "test": value["test"]}}


def test_extra_pairs_may_be_limited_and_are_checked_only_when_read(tmp_path):
    pair = {"input": [[1]], "output": [[2]]}
    path = write(tmp_path / "a.json", {"train": [pair], "arc-gen": [pair, pair, {"input": [[1]], "output": [[11]]}]})
    for amount, demos in (("none", 1), (0, 1), (2, 3)):
        tasks, lines = load(f"{path}@extra_pairs={amount}")
        assert (len(tasks[0].demos), lines) == (demos, [])
    assert "arc-gen[2].output row 0" in refusal(f"{path}@extra_pairs={10**30}")
    assert "adds none" in load(f"{CASES}/wrapped-tasks@extra_pairs=all")[1][0]
    with messages() as lines:
        parse_tasks({"a": json.loads(Path(path).read_text())}, "tasks")
    assert "3 pairs under 'arc-gen'" in lines[0]


def test_kaggles_download_names_files_that_can_be_given_also_inside_its_zip(tmp_path):
    folder = shutil.copytree(CASES / "kaggle-download/dl", tmp_path / "dl")
    sample = write(folder / "sample_submission.json", {"a": [{"attempt_1": [[8, 1]], "attempt_2": [[0]]}]})
    write(folder / "z_challenges.json", challenges(examples()))
    flat = write_zip(tmp_path / "flat.zip", {path.name: path.read_bytes() for path in folder.iterdir()})
    for source in (folder, flat, zipped(folder, tmp_path)):
        test, training, other = refusal(source).partition("Choose from ")[2].split(", ")
        assert as_lists(load_source(absolute_source(f"{training}@weight=2"))) == A_AND_B
        assert (list(load_source(test).ids), len(load_source(other))) == (["a"], 3)
        assert score(Path(test).with_name(Path(sample).name), training)[0] == 0.5
    assert source_reads(f"{flat}/x_test_challenges.json", Path(flat))
    assert "holds sample_submission.json, x_test_challenges.json" in refusal(f"{flat}/x.json")


def test_a_name_that_several_sub_folders_use_gets_the_folder_and_other_ids_stay(tmp_path):
    folder = shutil.copytree(CASES / "same-name-in-subfolders/set", tmp_path / "set")
    write(folder / "hard/t1.json", example("crop"))
    write(folder / "easy/t1.json", {"note": "no task"})
    archive = zipped(folder, tmp_path)
    for source in (folder, archive):
        tasks, lines = load(source)
        assert as_lists(tasks) == {"easy/t0": A_AND_B["a"], "hard/t0": A_AND_B["b"], "t1": example("crop")}
        assert list(tasks.families) == ["easy", "hard", "hard"] and "begin with their sub-folder" in lines[-1]
    assert as_lists(load_source(f"{archive}/set/hard")) == as_lists(load_source(str(folder / "hard")))


def test_wrapped_tasks_take_their_wrappers_name(tmp_path):
    records = json.loads((CASES / "wrapped-tasks/all.json").read_text())
    rows = [{"id": name, "fewshots": task["train"], "question": task["test"]} for name, task in A_AND_B.items()]
    for source in (
        CASES / "wrapped-tasks/all.json",
        write(tmp_path / "lines.jsonl", "\n".join(map(json.dumps, records))),
        write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows))),
        write(tmp_path / "other.json", [{"task_id": name, "task": task} for name, task in A_AND_B.items()]),
        write_zip(tmp_path / "each.zip", {f"{at}.json": record for at, record in enumerate(records)}),
    ):
        assert as_lists(load_source(str(source))) == A_AND_B
    assert "two of its tasks have the id 'a'" in refusal(write(tmp_path / "twice.json", records * 2))
    assert list(load_source(write(tmp_path / "named.json", [{"name": "x", **example("crop")}])).ids) == [
        "ea033a446464132e"
    ]


@pytest.mark.parametrize(("name", "expected", "cause"), [("colour10", 1, "is 10"), ("empty", 0.5, "an empty grid")])
def test_a_bad_attempt_is_wrong_and_the_others_count(name, expected, cause):
    result, [line] = score(CASES / f"one-bad-attempt/{name}.json", CASES / "one-bad-attempt/tasks")
    assert result == expected and "counted as wrong" in line and "b[0].attempt_1" in line and cause in line


@pytest.mark.parametrize("bad", [None, "", "no idea", [[]], [[8, 1], [1]], [8, 1], [[8.5, 1]], {}, [[0] * 2000]])
def test_any_bad_attempt_leaves_its_partner_standing(tmp_path, bad):
    value = {"a": [{"attempt_1": bad, "attempt_2": [[8, 1]]}], "b": [{"attempt_1": [[8, 2]], "attempt_2": bad}]}
    result, [line] = score(write(tmp_path / "s.json", value), CASES / "one-bad-attempt/tasks")
    assert result == 1 and "2 empty or invalid attempts" in line


def test_a_folder_with_an_answer_file_for_each_task_is_scored(tmp_path):
    case = shutil.copytree(CASES / "one-answer-file-per-task", tmp_path / "case")
    write(case / "answers/results.json", {"score": 1.0, "task_results": {"a": {"score": 1.0}}})
    for answers in (case / "answers", zipped(case / "answers", tmp_path), f"{zipped(case, tmp_path)}/case/answers"):
        assert score(answers, case / "tasks") == (0.5, [])
    assert score(case / "answers/a.json", case / "tasks/a.json") == (1, [])
    assert "no answer file for each task" in refusal(case / "tasks", read_submission)
    shutil.copytree(case / "answers", case / "second-model")
    assert refusal(case, read_submission).endswith(f"such as {case}/answers")


def test_pair_index_places_an_answer_and_failed_attempts_are_wrong(tmp_path):
    def answer(grid, index):
        return {"attempt_1": None, "attempt_2": {"answer": grid, "metadata": {"pair_index": index}}}

    first, second = solutions(examples())["frame"]
    tasks = write(tmp_path / "frame.json", example("frame"))
    for answers, expected in (
        ([answer(second, 1), answer(json.dumps(first), 0)], 1),
        ([answer(second, 1)], 0.5),
        ([{"attempt_1": None, "attempt_2": None}, answer(second, 1)], 0.5),
        ([answer(first, 0), answer(second, 0)], 1),
        ([answer("I give up", 0), answer([], 1)], 0),
    ):
        assert score(Path(write(tmp_path / "answers/frame.json", answers)).parent, tasks)[0] == expected


def test_kaggle_2020s_csv_is_scored_on_two_attempts(tmp_path):
    case = CASES / "csv-and-parquet"
    assert score(case / "submission.csv", case / "tasks") == score(case, case / "tasks") == (0.5, [])
    three = write(tmp_path / "three.csv", "output_id,output\na_0,|0| |81| |0| \nb_0,|0| |8|22| |82| \n")
    result, lines = score(three, case / "tasks")
    assert result == 0.5 and "b[0].attempt_2 row 1 has 2 cells" in lines[0] and "beyond the two" in lines[1]
    assert "a table with the columns 'output_id', 'output'" in refusal(three)


@pytest.mark.parametrize(
    "content",
    [
        "a_b_1,|5|\na_b_0,|12|34| |0|",
        'My answers\r\n\r\n"Output";"Output ID"\r\n"|12|34| |0|";a_b_0\r\n;\r\n|5|;a_b_1\r\n'.encode("utf-16"),
        ",output_id,output\n0,a_b_0,|12|34|  |0|\n1, a_b_1, |5|\n",
    ],
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    expected = [{"attempt_1": [[1, 2], [3, 4]], "attempt_2": [[0]]}, {"attempt_1": [[5]], "attempt_2": [[5]]}]
    assert as_json(read_submission(write(tmp_path / "answers.txt", content))) == {"a_b": expected}


@pytest.fixture
def write_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write_parquet(path, rows):
        path.parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return str(path)

    return write_parquet


def by_column(pairs):
    return {name: [pair[name] for pair in pairs] for name in pairs[0]}


LAYOUTS = {
    "pairs": lambda name, task: {"id": name, **task, "picture": b"\x89PNG"},
    "fewshots": lambda name, task: {"task_id": name, "fewshots": task["train"], "question": task["test"]},
    "columns": lambda name, task: {"filename": f"{name}.json", **{key: by_column(task[key]) for key in task}},
    "text": lambda name, task: {"id": name, **{key: json.dumps(task[key]) for key in task}},
    "wrapped": lambda name, task: {"name": name, "data": task},
    "bytes": lambda name, task: {"id": name, "task": json.dumps(task).encode()},
    "sides": lambda name, task: (
        {"id": name} | {f"{key}_{side}s": grids for key in task for side, grids in by_column(task[key]).items()}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parquet_gives_the_tasks_of_the_json(tmp_path, write_parquet, layout):
    for tasks in (examples(), challenges(examples())):
        path = write_parquet(tmp_path / "set/data/x.parquet", [LAYOUTS[layout](*item) for item in tasks.items()])
        write(tmp_path / "set/dataset_infos.json", {"default": {"features": {}}})
        for source in (path, tmp_path / "set", zipped(tmp_path / "set", tmp_path)):
            assert load_source(str(source)).fingerprint == parse_tasks(tasks, "tasks").fingerprint


def test_parquet_rows_without_ids_are_named_by_content_and_json_tasks_come_first(tmp_path, write_parquet):
    assert list(load_source(write_parquet(tmp_path / "x.parquet", [example("crop")])).ids) == ["ea033a446464132e"]
    assert list(load_source(str(CASES / "csv-and-parquet/tasks.parquet")).ids) == ["seven0", "seven1"]
    assert as_lists(load_source(str(CASES / "csv-and-parquet"))) == A_AND_B


def test_a_parquet_row_may_hold_its_only_test_without_a_list(tmp_path, write_parquet):
    task = A_AND_B["a"]
    [test] = task["test"]
    for tests in ({"test": test}, {"test_input": test["input"], "test_output": test["output"]}):
        path = write_parquet(tmp_path / "x.parquet", [{"id": "a", "train": task["train"], **tests}])
        assert as_lists(load_source(path)) == {"a": task}


def test_a_download_with_several_splits_says_so(tmp_path, write_parquet):
    for split, task in zip(("train", "test"), A_AND_B.values(), strict=True):
        path = write_parquet(tmp_path / f"set/data/{split}-00000-of-00001.parquet", [task])
        tasks, lines = load(tmp_path / "set")
        assert len(lines) == len(tasks) - 1
    assert "the splits test, train are read as one set" in lines[0] and path in lines[0]


def test_parquet_that_cannot_be_read_says_why(tmp_path, write_parquet, monkeypatch):
    path, content = tmp_path / "x.parquet", (CASES / "csv-and-parquet/tasks.parquet").read_bytes()
    assert "has the columns prompt" in refusal(write_parquet(path, [{"prompt": "x"}]))
    assert "row 0: train[0].input row 0" in refusal(write_parquet(path, [{"train": [[[[11]], [[1]]]]}]))
    assert "damaged or cut short" in refusal(write(path, content[:-100]))
    monkeypatch.setattr("arcring.tasks.documents.FREE_BYTES", 0)
    monkeypatch.setattr("arcring.tasks.documents.MAX_RATIO", 100)
    assert "over 100 times" in refusal(write_parquet(path, [{"train": [[[[0] * 1000] * 1000] * 2]}]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'arcring[parquet]'" in refusal(write(path, content))
