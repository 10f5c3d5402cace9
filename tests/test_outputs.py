import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from arcring import outputs
from arcring.errors import ArcringError, UserError
from arcring.outputs import check_output, write_outputs
from arcring.tasks.sources import source_reads


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_other_files_become_backups_with_one_number(tmp_path, caplog):
    first, second, third = (tmp_path / name for name in ("a[1].json", "b.json", "c.json"))
    write_outputs({first: "1", second: None})
    write_outputs({first: b"1"})
    assert contents(tmp_path) == {"a[1].json": "1"}
    assert not caplog.text
    write_outputs({first: "2", second: lambda path: path.write_text("3"), third: "4"})
    assert f"The earlier {first} is now {first}.1" in caplog.text
    write_outputs({first: "2", second: "5", third: None})
    write_outputs({first: "6", second: "7"}, unfinished=[first])
    assert contents(tmp_path) == {
        **{"a[1].json": "6", "a[1].json.1": "1"},
        **{"b.json": "7", "b.json.2": "3", "b.json.3": "5", "c.json.2": "4"},
    }


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("far/out")
    write_outputs({link: "1"})
    write_outputs({link: "2"})
    assert link.is_symlink()
    assert contents(tmp_path) == {"link": "2", "far/out": "2", "far/out.1": "1"}


def test_a_failure_at_any_point_loses_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(ArcringError, match=f"cannot write {tmp_path}/other: No space"):
        write_outputs({path: "new", tmp_path / "other": fail})
    assert contents(tmp_path) == {"out": "old"}
    with monkeypatch.context() as patch, pytest.raises(ArcringError):
        patch.setattr(Path, "replace", fail)
        write_outputs({path: "new"})
    assert contents(tmp_path) == {"out": "old", "out.1": "old"}
    monkeypatch.setattr(os, "link", fail)
    write_outputs({path: "new"})
    assert contents(tmp_path) == {"out": "new", "out.1": "old", "out.2": "old"}


def test_inputs_and_folders_are_refused(tmp_path):
    source, absent = tmp_path / "in", tmp_path / "absent"
    source.write_text("tasks")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("in", "soft", "hard", "absent", "read"):
        with pytest.raises(UserError, match=r"--out .* an input of this command"):
            check_output("--out", tmp_path / name, [source, absent], lambda path: path.name == "read")
    with pytest.raises(UserError, match="is a folder"):
        check_output("--out", tmp_path)
    with pytest.raises(UserError, match="cannot write"):
        check_output("--out", source / "out")
    check_output("--out", tmp_path / "new" / "out", [source])


def test_a_pipe_is_never_replaced_and_never_hangs(tmp_path, monkeypatch):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    for attempt in (lambda: check_output("--out", pipe), lambda: write_outputs({pipe: "1"})):
        with pytest.raises(UserError, match="nothing reads from"):
            attempt()
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_outputs({pipe: "answers"})
    assert os.read(reader, 100) == b"answers"
    monkeypatch.setattr(outputs, "SECONDS_FOR_A_READER", 0.05)
    with pytest.raises(ArcringError, match="nothing has read"):
        write_outputs({pipe: bytes(1 << 21)})
    os.close(reader)
    assert pipe.is_fifo()
    assert list(tmp_path.iterdir()) == [pipe]


def test_a_file_that_is_the_standard_output_is_appended_to(tmp_path):
    log = tmp_path / "log"
    log.write_text("before ")
    program = "from arcring.outputs import *; write_outputs({Path('/dev/stdout'): 'answers'})"
    with log.open("a") as file:
        subprocess.run([sys.executable, "-c", program], stdout=file, check=True, timeout=60)
    assert contents(tmp_path) == {"log": "before answers"}


def test_a_file_that_would_be_read_as_solutions_is_an_input(tmp_path):
    challenges = tmp_path / "x_challenges.json"
    challenges.write_text("{}")
    for source in (str(challenges), str(tmp_path)):
        assert source_reads(source, tmp_path / "x_solutions.json")
        assert source_reads(source, tmp_path / "X_Solutions.jsonl")
        assert not source_reads(source, tmp_path / "y_solutions.json")
        assert not source_reads(source, tmp_path / "other" / "x_solutions.json")
