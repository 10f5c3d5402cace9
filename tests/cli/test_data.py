import json
import subprocess
import sys

import pytest

from arcring.cli import main
from arcring.cli.data import draw_task
from arcring.tasks.sources import parse_tasks
from tests.tasks.samples import EXAMPLES, example, messages, write


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with messages():
            main(["data", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def test_json_is_alone_on_standard_output_and_torch_is_not_imported():
    code = (
        "import sys, arcring.cli.score; from arcring.cli import main; main(sys.argv[1:]);"
        "assert not {'torch', 'arckit'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, "data", "arc2:eval@max_side=30", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    report = json.loads(result.stdout)
    assert (report["tasks"], report["test_inputs"]) == (120, 167)
    assert "kept 120 tasks" in result.stderr


def test_the_table_has_counts_lengths_and_overlap(run):
    lines = [" ".join(line.split()) for line in run(EXAMPLES, "--overlap", EXAMPLES / "frame.json").splitlines()]
    assert lines[:3] == ["tasks 3", "demo pairs 9", "test inputs 4"]
    assert "demo cells per task 76 104 157 169 170" in lines
    assert lines.count("test inputs with their answers 2") == 2
    assert "tasks with such an answer 1: frame (in frame)" in lines


def test_a_pack_reports_what_its_source_does_and_damage_is_found(run, tmp_path, capsys):
    path = tmp_path / "new" / "small.pack"
    run(f"{EXAMPLES}@max_side=6", "--pack", path)
    source, packed = (json.loads(run(name, "--json")) for name in (f"{EXAMPLES}@max_side=6", path))
    assert packed == {**source, "source": str(path)} and packed["tasks"] == 2
    content = bytearray(path.read_bytes())
    content[40] ^= 1
    with pytest.raises(SystemExit, match="2"):
        run(write(path, bytes(content)))
    assert "the grids of task 'crop' are damaged" in capsys.readouterr().err


def test_show_draws_a_task_or_prints_its_json(run):
    drawn = run(EXAMPLES, "--show", "crop")
    assert "train[1]  4x4 -> 2x2\n0 0 0 0   ->  8 1\n0 0 0 0       1 0\n0 0 8 1\n" in drawn
    assert json.loads(run(EXAMPLES, "--show", "crop", "--json")) == example("crop")


def test_a_drawing_fits_the_terminal_and_ids_cannot_drive_it():
    value = {"train": [{"input": [[1] * 30], "output": [[2] * 30]}], "test": [{"input": [[3]]}]}
    task = parse_tasks({"a\x1b[2J": value}, "tasks")[0]
    plain = draw_task(task, colour=False, columns=80)
    assert plain == f"a\\x1b[2J\n\ntrain[0]  1x30 -> 1x30\n{'1 ' * 29}1\n->\n{'2 ' * 29}2\n\ntest[0]  1x1 -> ?\n3"
    assert draw_task(task, colour=True, columns=200).endswith("\x1b[48;5;41;38;5;16m3 \x1b[0m")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--show", "fram"], "Did you mean frame?"),
        (["--show", "crop", "--pack", "x"], "--show prints one task"),
        (["--overlap", "arc3:eval"], "no such file or folder"),
        (["--pack", EXAMPLES / "crop.json" / "x.pack"], "cannot write"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(run, capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        run(EXAMPLES, *arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_overlap_warns_of_a_leak_by_id(tmp_path, capsys):
    generated = write(tmp_path / "crop.json", example("fall")["train"])
    with messages() as lines:
        main(["data", str(EXAMPLES), "--overlap", generated])
    assert f"possible leak by id: {generated} has other grids under the ids of 1 task" in lines[0]
    assert "ids with other grids 1: crop" in " ".join(capsys.readouterr().out.split())


def test_a_pack_never_replaces_what_it_is_made_from(run, tmp_path, capsys):
    write(tmp_path / "crop.json", example("crop"))
    pack, link = tmp_path / "all.pack", tmp_path / "link.pack"
    for _ in range(2):  # A folder's packs are not among its tasks.
        run(tmp_path, "--pack", pack)
    link.symlink_to(pack)
    before = pack.stat().st_ino
    for *inputs, out in (
        (f"{pack}@max_side=9", pack),
        (link, pack),
        (pack, link),
        (EXAMPLES, "--overlap", pack, pack),
        (tmp_path, tmp_path / "crop.json"),
    ):
        with pytest.raises(SystemExit, match="2"):
            run(*inputs, "--pack", out)
        assert f"{out} would overwrite" in capsys.readouterr().err
    assert link.is_symlink() and pack.stat().st_ino == before
