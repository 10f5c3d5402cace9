import errno
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

from arcring.errors import ArcringError, UserError
from arcring.tasks import pack
from arcring.tasks.sources import load_source, parse_tasks
from arcring.tasks.task import Pair, Task
from tests.tasks.samples import EXAMPLES, as_lists, challenges, example, examples, write

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.pack"


def test_a_pack_of_format_1_opens_for_ever():
    tasks = load_source(str(FORMAT_1))
    assert as_lists(tasks) == examples()
    assert list(tasks.families) == ["shapes", "", "shapes"]
    read = load_source(str(EXAMPLES))
    assert (tasks.fingerprint, [*tasks.keys]) == (read.fingerprint, [*read.keys])
    assert tasks.input_hashes.tolist() == read.input_hashes.tolist()
    assert tasks.pair_hashes.tolist() == read.pair_hashes.tolist()


def test_a_pack_equals_its_source_whatever_the_order_and_its_name(tmp_path):
    tasks = parse_tasks({**examples(), "é究": challenges(examples())["crop"], "0": example("fall")["train"]}, "tasks")
    pack.write_pack(tmp_path / "tasks.json", reversed(tasks))
    packed = load_source(str(tmp_path / "tasks.json"))
    assert ([*as_lists(packed).items()], packed.fingerprint) == ([*as_lists(tasks).items()], tasks.fingerprint)
    assert list(load_source(f"{tmp_path}/tasks.json@max_side=6").ids) == ["0", "crop", "fall", "é究"]
    with pytest.raises(UserError, match="every task has a grid over max_side=2"):
        load_source(f"{tmp_path}/tasks.json@max_side=2")


def test_a_cut_longer_or_changed_pack_is_refused(tmp_path):
    whole = FORMAT_1.read_bytes()
    damaged = [whole[:length] for length in range(0, len(whole), 13)] + [whole + b"\0"]
    for at in (*range(32), *range(32, len(whole), 3)):
        damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for content in damaged:
        with pytest.raises(UserError, match=r"x\.pack"):
            list(load_source(write(tmp_path / "x.pack", content)))


def test_a_newer_format_is_refused_as_such(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pack, "FORMAT", pack.FORMAT + 1)
        pack.write_pack(tmp_path / "x.pack", load_source(str(EXAMPLES)))
    with pytest.raises(UserError, match="Upgrade arcring"):
        load_source(str(tmp_path / "x.pack"))


@pytest.mark.parametrize("error", [UserError("a broken file"), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_packing_leaves_the_old_pack_and_nothing_else(tmp_path, error):
    def failing():
        yield load_source(str(EXAMPLES))[0]
        raise error

    path = Path(write(tmp_path / "x.pack", FORMAT_1.read_bytes()))
    with pytest.raises(ArcringError, match=error.args[-1]):
        pack.write_pack(path, failing())
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == FORMAT_1.read_bytes()


def test_packing_makes_a_backup_of_another_file(tmp_path):
    path = Path(write(tmp_path / "notes", b"mine"))
    for _ in range(2):
        pack.write_pack(path, load_source(str(EXAMPLES)))
    assert pack.is_pack(path) and [each.read_bytes() for each in tmp_path.glob("notes.*")] == [b"mine"]


def test_packing_holds_one_task_and_opening_copies_nothing(tmp_path):
    alive = weakref.WeakSet()

    def tasks():
        grid = np.ones((10, 10), np.uint8)
        for number in range(2500):
            assert len(alive) <= 2
            alive.add(task := Task(f"task-{number}", [Pair(grid, grid)], []))
            yield task

    pack.write_pack(tmp_path / "x.pack", tasks())
    tracemalloc.start()
    try:
        packed = load_source(str(tmp_path / "x.pack"))
        assert packed.ids[-1] == "task-999" and packed.pair(2499).output.sum() == 100
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < packed.input_hashes.nbytes
