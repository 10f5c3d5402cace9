from pathlib import Path

import pytest

from arcring.checkpoint import open_checkpoint, recover
from tests.checkpoint.states import assert_holds, folder, numbers, save_steps

cycling_utils = pytest.importorskip("cycling_utils", reason="needs the `isc` extra")


def test_atomic_directory_and_arcring_take_turns_in_one_folder(tmp_path):
    theirs = cycling_utils.AtomicDirectory(str(tmp_path), is_master=True, strategy="mono")

    def save_theirs():
        directory = theirs.prepare_checkpoint_directory()
        cycling_utils.atomic_torch_save({}, Path(directory) / "checkpoint.pt")
        theirs.symlink_latest(directory)
        return Path(directory)

    save_steps(tmp_path, [0, 1], best=[1])
    assert_holds(open_checkpoint((tmp_path / theirs.symlink_name).readlink()), 1)
    assert save_theirs() == folder(tmp_path, 2)
    assert_holds(recover(tmp_path), 1)
    assert save_theirs() == folder(tmp_path, 3)
    assert numbers(tmp_path) == ["0", "1_force", "2", "3"]
    save_steps(tmp_path, [2], keep_last=1)
    assert save_theirs() == folder(tmp_path, 5)
    assert numbers(tmp_path) == ["1_force", "2", "3", "4", "5"]
    assert_holds(recover(tmp_path), 2)
