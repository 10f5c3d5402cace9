import contextlib
import gzip
import json
import re
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arcring.errors import UserError
from arcring.tasks import documents
from arcring.tasks.sources import load_source
from arcring.tasks.submission import read_submission
from arcring.tasks.task import TaskSet
from tests.tasks.samples import (
    EXAMPLES,
    as_lists,
    challenges,
    encoded,
    example,
    examples,
    messages,
    replace_somewhere,
    solutions,
    task_sets,
    write,
    write_zip,
)

CROP = json.dumps(example("crop"), indent=1)
PAIR = {"input": [[1]], "output": [[2]]}


def barc_line(task):
    pairs = [[pair["input"], pair["output"]] for pair in task["train"]]
    return json.dumps({"source": "raise SystemExit", "examples": pairs, "seeds": ["a.py"]}) + "\n"


def refusal(source):
    with pytest.raises(UserError) as caught:
        load_source(source)
    return str(caught.value)


@settings(max_examples=25)
@given(task_sets, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]), st.sampled_from([None, 1]))
def test_every_format_gives_the_same_tasks_and_fingerprint(tmp_path_factory, tasks, encoding, indent):
    def text(value):
        return json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)

    root = tmp_path_factory.mktemp("formats")
    files = {f"part{at}/{name}.json": text(task) for at, (name, task) in enumerate(tasks.items())}
    kaggle = {"x_challenges.json": text(challenges(tasks)), "x_solutions.json": text(solutions(tasks))}
    records = [{"id": name, **task} for name, task in tasks.items()]
    for name, content in files.items():
        write(root / "folder" / name, content)
        write(root / "gzipped" / f"{name}.gz", gzip.compress(content))
    for name, content in kaggle.items():
        write(root / "kaggle" / name, content)
        write_zip(root / f"{name}.zip", {name: content})
    sources = [
        *(str(root / name) for name in ("folder", "gzipped", "kaggle", "kaggle/x_challenges.json")),
        str(root / "x_challenges.json.zip"),
        write_zip(root / "files.zip", files),
        write_zip(root / "kaggle.data", {f"{name}.gz": gzip.compress(content) for name, content in kaggle.items()}),
        write(root / "all.txt", text(dict(reversed(tasks.items())))),
        write(root / "list.json", text(records)),
    ]
    if len(records) > 1:
        sources.append(write(root / "lines.jsonl", "\n\n".join(map(json.dumps, records)).encode(encoding)))
    loaded = [load_source(source) for source in sources]
    assert [as_lists(each) for each in loaded] == [tasks] * len(sources)
    assert len({each.fingerprint for each in loaded}) == 1


SAVED = {
    "blank lines": "\n \n" + CROP.replace("\n", "\n\n") + "\n\n",
    "old Mac line ends": CROP.replace("\n", "\r"),
    "capitals": CROP.upper(),
    "floats": re.sub(r"(\d)", r"\1.0", CROP),
    "numbers as text": re.sub(r"(\d)", r'"\1"', CROP),
    "key order and extra keys": json.dumps({"name": "x", **example("crop"), "uuid": 1}, sort_keys=True),
    "another code page": ('{"note": "caf\xe9",' + CROP[1:]).encode("cp1252"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert as_lists(load_source(write(tmp_path / "crop.JSON", SAVED[name]))) == {"crop": example("crop")}


def test_re_arc_pair_lists_are_demonstrations(tmp_path):
    files = {"re_arc/tasks/crop.json": example("crop")["train"], "re_arc/metadata.json": {"crop": {"runtime": 1.5}}}
    tasks = load_source(write_zip(tmp_path / "re_arc.zip", files))
    assert as_lists(tasks) == {"crop": {"train": example("crop")["train"], "test": []}}
    assert not tasks.has_solutions


def test_barc_records_are_named_by_content_and_repeats_are_kept(tmp_path):
    lines = [barc_line(example(name)) for name in ("crop", "fall", "crop")]
    tasks = load_source(write(tmp_path / "a.jsonl.gz", gzip.compress("".join(lines).encode())))
    assert list(tasks.ids) == ["0f8d147b8dfa1c59", "ea033a446464132e", "ea033a446464132e-2"]
    assert as_lists(tasks)["0f8d147b8dfa1c59"] == {"train": example("fall")["train"], "test": []}
    assert load_source(write(tmp_path / "b", "\ufeff".join(sorted(lines)))).fingerprint == tasks.fingerprint
    assert list(load_source(write(tmp_path / "c.jsonl", lines[1])).ids) == ["0f8d147b8dfa1c59"]


def test_a_family_is_the_sub_folder_also_in_a_zip_of_the_folder(tmp_path):
    files = {"set/a.json": CROP, "set/cut/b.json": CROP, "set/cut/more/c.json": CROP}
    for name, content in files.items():
        write(tmp_path / name, content)
    (tmp_path / "set/cut/loop").symlink_to(tmp_path / "set")
    for source in (str(tmp_path / "set"), write_zip(tmp_path / "set.zip", {**files, "__MACOSX/set/._a.json": b"\0"})):
        assert list(load_source(source).families) == ["", "cut", "cut/more"]


STRAYS = {
    "README.md": '[![badge](x)](y)\nA task: {"train": [...]}',
    ".DS_Store": b"\0\0\0\1Bud1",
    "__MACOSX/._crop.json": b"\0\5\x16\7",
    "crop.json~": CROP,
    "all.json": b"\x89ARCPACK\1\0\0\0",
    "sample_submission.json": {"crop": [{"attempt_1": [[0]], "attempt_2": [[0]]}]},
    "splits.json": {"train": ["crop"], "test": ["fall"]},
    "history.json": {"train": [{"step": 1, "loss": 0.5}]},
    "metrics.jsonl": '{"step": 1}\n{"step": 2}\n',
    "old_solutions.json": {"crop": [[[0]]]},
}


def test_stray_files_are_passed_over_by_name(tmp_path):
    files = {**STRAYS, "crop.json": CROP, "fall.txt": example("fall")}
    for name, content in files.items():
        write(tmp_path / "set" / name, content)
    for source in (str(tmp_path / "set"), write_zip(tmp_path / "set.zip", files)):
        with messages() as lines:
            assert list(load_source(source).ids) == ["crop", "fall"]
        assert "passed over 10 files" in lines[0]
        assert [name for name in STRAYS if name.split("/")[0] not in lines[0]] == []


def with_output(grid):
    return {"train": [PAIR, {"input": [[1]], "output": grid}], "test": []}


BROKEN = [
    (with_output([[1, 2], [3]]), "train[1].output row 1 has 1 cell, but the rows above have 2"),
    (with_output([[1, 10]]), "train[1].output row 0, column 1 is 10, but a colour"),
    (with_output([[-1]]), "column 0 is -1"),
    (with_output([[256]]), "column 0 is 256"),
    (with_output([[1.5]]), "column 0 is 1.5"),
    (with_output([[1, True]]), "column 1 is true"),
    (with_output([[float("nan")]]), "column 0 is nan"),
    (with_output([["n/a"]]), 'is the text "n/a"'),
    (with_output([[[1]]]), "column 0 is a list"),
    (with_output([]), "train[1].output is an empty grid"),
    (with_output([[]]), "train[1].output row 0 is empty"),
    (with_output([1, 2]), "row 0 is 1, not a list of cells"),
    (with_output(None), "train[1].output is null"),
    (with_output([[0] * 1025]), "is 1x1025, over the limit of 1024"),
    ({"train": [{"input": [[1]]}]}, 'train[0] has no "output"'),
    ({"train": [{"in": [[1]], "out": [[1]]}]}, "train[0] has no \"input\" (it has 'in', 'out')"),
    ({"train": [PAIR], "test": [{"input": [[1]], "ouput": [[1]]}]}, 'test[0] has no "output"'),
    ({"train": [PAIR], "tests": [PAIR]}, "has pairs under 'tests'"),
    ({"trian": [PAIR], "test": [PAIR]}, 'has no "train"'),
    ({"train": [PAIR], "Train": [PAIR]}, "the key 'train' twice"),
    ({"train": [PAIR], "test": PAIR}, "test is an object, but should be a list"),
    ({"train": [], "test": []}, "train is empty"),
    ({"train": None, "test": None}, "train is null"),
    ({"x": example("crop"), "b": 3}, "task 'b' is 3"),
    ([PAIR, {"input": [[1]], "output": [[11]]}], "pairs[1].output row 0"),
    (f'{{"a": {CROP}, "a": {CROP}}}', "the id or key 'a' twice"),
    (('{"caf\xe9": ' + CROP + "}").encode("cp1252"), "bytes that are not UTF-8"),
    (barc_line(example("crop")) + "\n" + barc_line(example("fall"))[:-20], "line 3, column"),
    (barc_line(example("crop")) + '{"examples": [[[[1]], [[12]]]]}', "line 2: examples[0].output row 0"),
    ('{"a": 1}\n{"a": 2}\n' + barc_line(example("crop")), "line 1 holds an object with the key 'a', but a task is"),
    (CROP[:200], "the JSON is cut short"),
    (gzip.compress(CROP.encode())[:-12], "damaged or cut short"),
    ("", "the file is empty"),
    ("{}", "holds only {}"),
    (f"```json\n{CROP}\n```", "holds text that begins with '```json' and is not JSON"),
    (f"[\n// saved\n{CROP}]", "line 2, column 1: not valid JSON at '// saved': Expecting value"),
    (
        '{\n"train": [],\n"test": [],}',
        "line 3, column 1",
    ),  # Python 3.13 points at the comma (11), earlier ones after it.
    (str(example("crop")), "Expecting property name enclosed in double quotes"),
    ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("[" * 100_000, "nested"),
    ("[" + "1" * 5000 + "]", "thousands of digits"),
]


@pytest.mark.parametrize(("content", "cause"), BROKEN, ids=[cause for _, cause in BROKEN])
def test_a_broken_task_file_is_refused_alone_in_a_folder_and_in_a_zip(tmp_path, content, cause):
    write(tmp_path / "set/a.json", CROP)
    path = write(tmp_path / "set/bad.json", content)
    for source in (path, str(tmp_path / "set"), write_zip(tmp_path / "s.zip", {"c.json": CROP, "bad.json": content})):
        message = refusal(source)
        assert "bad.json" in message and cause in message and "\n" not in message


def test_duplicate_ids_name_both_files(tmp_path):
    first, second = write(tmp_path / "a/crop.json", CROP), write(tmp_path / "b/all.json", examples())
    assert refusal(str(tmp_path)).startswith(f"{second}: the id 'crop' is also that of a task in {first}.")


def test_challenges_read_with_no_solutions_or_some(tmp_path):
    path = write(tmp_path / "x_challenges.json", challenges(examples()))
    assert as_lists(load_source(path)) == challenges(examples())
    write(tmp_path / "X_Solutions.json", solutions({"crop": example("crop"), "other": example("crop")}))
    with messages() as lines:
        assert as_lists(load_source(path)) == {**challenges(examples()), "crop": example("crop")}
    assert "no solutions for 2 tasks: fall, frame" in lines[0] and "1 unknown task: other" in lines[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"frame": [[[1]]]}, "task 'frame' has 1 solution for 2 test inputs"),
        ({"crop": [[[1], [2, 3]]]}, "task 'crop': solution [0] row 1 has 2 cells"),
        ({"crop": [[[1]]]}, "differs from the output in the challenges"),
        (example("crop"), "by its name this holds solutions"),
        ('{"crop": [[[1', "cut short"),
    ],
)
def test_solutions_that_do_not_fit_are_refused(tmp_path, content, cause):
    path = write(tmp_path / "x_challenges.json", examples())
    write(tmp_path / "x_solutions.json", content)
    assert "x_solutions.json" in refusal(path) and cause in refusal(path)


def test_a_source_without_tasks_says_what_it_is(tmp_path):
    assert "holds no task files" in refusal(str(tmp_path))
    assert "Give the X_challenges file" in refusal(write(tmp_path / "x_solutions.json", solutions(examples())))
    assert "x_solutions.json (solutions with no X_challenges file)" in refusal(str(tmp_path))
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(EXAMPLES, "set")
    assert "Unpack it" in refusal(str(tmp_path / "set.tar.gz"))
    (tmp_path / "gone.json").symlink_to(tmp_path / "nowhere")
    assert "gone.json: cannot be read" in refusal(str(tmp_path))


ALPACA = {"instruction": "Add them.", "input": "1, 2", "output": "3"}
OTHER_FILES = {
    "one-column.csv": ("output\n|20| |00|\n", "a table with the column 'output',"),
    "iris.tsv": ('"length"\twidth\r\n5.1\t3.5\r\n', "a table with the columns 'length', 'width',"),
    "alpaca.jsonl": (
        2 * (json.dumps(ALPACA) + "\n"),
        "JSON Lines that begin with an object with the keys 'instruction'",
    ),
    "tokens.jsonl": (2 * '{"ids": [1, 2]}\n', "JSON Lines that begin with an object with the key 'ids',"),
    "alpaca.json": ([ALPACA], "a list that begins with an object with the keys 'instruction', 'input', 'output',"),
    "config.json": ({"width": 3, "model": {"layers": 2}}, "an object with the keys 'width', 'model',"),
    "page.json": ("\n<!DOCTYPE html>\n<html>", "text that begins with '<!DOCTYPE html>'"),
    "settings.toml": ("[model]\nwidth = 3", "text that begins with '[model]'"),
    "book.txt": ("word " * 100_000, "text that begins with 'word word"),
    "picture.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
    "data.arrow": (b"ARROW1\0\0", "an Arrow or Parquet table"),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_file_of_another_kind_is_told_what_it_holds_and_what_is_expected(tmp_path, name):
    content, found = OTHER_FILES[name]
    path = write(tmp_path / name, content)
    for read, expected in ((load_source, 'a task is {"train"'), (read_submission, "the columns output_id and output")):
        with pytest.raises(UserError) as caught:
            read(path)
        assert str(caught.value).startswith(f"{path}: holds {found}") and expected in str(caught.value)


def test_too_many_small_pairs_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(json, "loads", None)
    for pairs in ('{"input":[[1]],"output":[[2]]},' * 1_000_001, "[[[1]],[[2]]]," * 3_200_000):
        path = write(tmp_path / "a.json", f"[{pairs[:-1]}]")
        assert "over the limit of 16,000,000 lists or 1,000,000 objects" in refusal(path)


def test_ordinary_grids_meet_no_limit_before_that_on_the_size_of_the_file():
    pair = json.dumps(dict.fromkeys(("input", "output"), [[0] * 10] * 10), separators=(",", ":"))
    pairs = documents.MAX_CHARACTERS // len(pair)
    assert pairs * pair.count("[") < documents.MAX_LISTS and pairs < documents.MAX_OBJECTS


def test_running_out_of_memory_names_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda *_, **__: bytearray(1 << 60))
    assert "a.json: there is not enough memory to read it. Split it" in refusal(write(tmp_path / "a.json", CROP))
    monkeypatch.setattr(TaskSet, "from_tasks", json.loads)
    assert "a.json does not fit in memory. Give a pack" in refusal(str(tmp_path / "a.json"))


def test_archives_that_unpack_out_of_all_proportion_are_refused(tmp_path):
    spaces = b" " * (1 << 20)
    assert "over 500 times" in refusal(write_zip(tmp_path / "a.zip", {"a.json": spaces * 16}))
    assert "over 500 times" in refusal(write(tmp_path / "a.json.gz", gzip.compress(spaces) * 16))


def test_size_depth_and_file_count_have_limits(tmp_path, monkeypatch):
    write(tmp_path.joinpath("deep", *"d" * 33, "a.json"), CROP)
    assert "nested over 32 deep" in refusal(str(tmp_path / "deep"))
    monkeypatch.setattr(documents, "MAX_FILES", 2)
    assert "holds over 2 files" in refusal(str(EXAMPLES))
    monkeypatch.setattr(documents, "MAX_CHARACTERS", 400)
    for content in (CROP, example("crop")):
        assert "over the limit" in refusal(write(tmp_path / "a.json", content))
    assert len(load_source(write(tmp_path / "a.jsonl", barc_line(example("crop")) * 10))) == 10


@settings(max_examples=100)
@given(st.data())
def test_any_json_in_any_place_is_read_or_refused_by_name(tmp_path_factory, data):
    value = replace_somewhere(data, data.draw(st.sampled_from([example("crop"), examples(), example("crop")["train"]])))
    path = write(tmp_path_factory.getbasetemp() / "fuzzed.json", json.dumps(value))
    try:
        tasks = load_source(path)
    except UserError as error:
        assert str(error).startswith(path)
    else:
        assert all(task.demos and pair.input.max() <= 9 for task in tasks for pair in (*task.demos, *task.tests))


def test_a_cut_file_is_refused_and_a_changed_archive_never_gives_other_grids(tmp_path):
    text = encoded(example("crop"))
    write_zip(tmp_path / "whole.zip", {"crop.json": text})
    archives = [gzip.compress(text), (tmp_path / "whole.zip").read_bytes()]
    for content in (text, *archives):
        for length in range(0, len(content), 3):
            assert "crop" in refusal(write(tmp_path / "crop", content[:length]))
    for content in archives:
        for at in range(len(content)):
            changed = content[:at] + bytes([content[at] ^ 0x89]) + content[at + 1 :]
            with contextlib.suppress(UserError):
                assert list(as_lists(load_source(write(tmp_path / "crop", changed))).values()) == [example("crop")]
