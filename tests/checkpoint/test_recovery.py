import io
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp

from arcring.checkpoint import CheckpointVanished, open_checkpoint, recover
from arcring.checkpoint.recovery import list_checkpoints
from arcring.checkpoint.writing import write_file, write_manifest
from arcring.errors import UserError
from tests.checkpoint.states import assert_holds, flip_bit, folder, numbers, save_steps

CYCLING_LINK = "AtomicDirectory.latest_checkpoint"
DATA = "__0_0.distcp"
FILES = [DATA, ".metadata", "arcring_state.json", "manifest.json"]
HARMS = {"flip": flip_bit, "truncate": lambda path: os.truncate(path, path.stat().st_size // 2), "delete": os.unlink}


@pytest.fixture
def run(tmp_path):
    save_steps(tmp_path / "run", [0, 1, 2])
    return tmp_path / "run"


def assert_linked(run, target):
    assert str((run / "latest").readlink()) == target.name
    assert (run / CYCLING_LINK).readlink() == target


def contents(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


def forge(checkpoint, name=None, content=None, **fields):
    """Change a checkpoint and make its checksums agree, as its author could."""
    manifest = json.loads((checkpoint / "manifest.json").read_text()) | fields
    del manifest["checksum"]
    if name:
        (checkpoint / name).unlink()
        manifest["files"][name] = write_file(checkpoint / name, content)
    (checkpoint / "manifest.json").unlink()
    write_manifest(checkpoint / "manifest.json", **manifest)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", FILES)
def test_damage_is_named_and_kept_aside_and_the_one_before_is_used(run, caplog, name, harm):
    HARMS[harm](folder(run, 2) / name)
    before = contents(run)
    with pytest.raises(UserError, match=f"is damaged: .*{name}"):
        open_checkpoint(run / "latest")
    assert_holds(open_checkpoint(run), 1)
    assert folder(run, 2).name in caplog.text and contents(run) == before
    caplog.clear()
    assert_holds(recover(run), 1)
    assert folder(run, 2).name in caplog.text
    assert_linked(run, folder(run, 1))
    save_steps(run, [2], keep_last=1)
    assert numbers(run) == ["3"] and (run / f"damaged_{folder(run, 2).name}").is_dir()


def test_an_edit_to_the_manifest_is_damage(run):
    path = folder(run, 2) / "manifest.json"
    path.write_text(path.read_text().replace('"step": 2', '"step": 3'))
    assert_holds(recover(run), 1)


def test_a_run_with_no_sound_checkpoint_never_starts_again_in_silence(run):
    def assert_refused():
        for start in (recover, recover, open_checkpoint):
            with pytest.raises(UserError, match="none is sound"):
                start(run)

    for number in range(3):
        flip_bit(folder(run, number) / DATA)
    assert_refused()
    flip_bit(folder(run, 0) / DATA)
    assert_holds(recover(run), 0)
    shutil.rmtree(folder(run, 0))
    (run / "latest").unlink()
    (run / CYCLING_LINK).unlink()
    assert_refused()  # Only what was set aside is left.


@pytest.mark.parametrize("link", ["latest", CYCLING_LINK])
def test_a_link_alone_shows_that_a_checkpoint_existed(tmp_path, link):
    (tmp_path / link).symlink_to(folder(tmp_path, 4))
    with pytest.raises(UserError, match="checkpoint_4: the link"):
        recover(tmp_path)


def test_a_folder_that_never_had_a_checkpoint_starts_afresh(tmp_path):
    (tmp_path / ".saving.0123abcd.tmp").mkdir()
    (tmp_path / ".status.json.0123abcd.tmp").touch()
    (tmp_path / "notes.tmp").touch()
    assert recover(tmp_path) is None and recover(tmp_path / "new") is None
    assert [path.name for path in tmp_path.iterdir()] == ["notes.tmp"]
    for path, cause in [(tmp_path, "no checkpoint"), (tmp_path / "new", "not exist"), (tmp_path / "notes.tmp", "file")]:
        with pytest.raises(UserError, match=cause):
            open_checkpoint(path)


def test_a_checkpoint_is_not_taken_for_a_run_folder(run):
    with pytest.raises(UserError, match="not a run folder"):
        recover(run / "latest")


def test_a_run_folder_is_not_taken_for_a_checkpoint(run):
    (run / "manifest.json").write_text("{}")
    assert_holds(recover(run), 2)
    assert_holds(open_checkpoint(run), 2)


def test_missing_stale_and_dangling_links_are_repaired(run, caplog):
    (run / "latest").unlink()
    (run / CYCLING_LINK).unlink()
    (run / CYCLING_LINK).symlink_to(folder(run, 0))
    assert_holds(recover(run), 2)
    assert_linked(run, folder(run, 2))
    shutil.rmtree(folder(run, 2))
    assert_holds(recover(run), 1)
    assert_linked(run, folder(run, 1))
    assert folder(run, 2).name in caplog.text


def test_best_falls_back_to_an_earlier_best_or_goes(tmp_path):
    save_steps(tmp_path, range(3), best=[0, 1])
    flip_bit(folder(tmp_path, 1, "_force") / DATA)
    recover(tmp_path)
    assert_holds(open_checkpoint(tmp_path / "best"), 0)
    shutil.rmtree(folder(tmp_path, 0, "_force"))
    assert_holds(recover(tmp_path), 2)
    assert not (tmp_path / "best").is_symlink()


def test_a_newer_format_is_refused_and_left_alone(run):
    forge(folder(run, 2), format=2)
    before = contents(run)
    for start in (recover, open_checkpoint):
        with pytest.raises(UserError, match=r"format 2.*Upgrade arcring"):
            start(run)
    assert contents(run) == before


@pytest.mark.parametrize("how", ["move", "copy", "copy through links"])
def test_a_moved_or_copied_run_uses_its_own_files(run, how):
    other = run.with_name("other")
    if how == "move":
        run.rename(other)
    else:
        shutil.copytree(run, other, symlinks=how == "copy")
        save_steps(run, [7])
    before = contents(run)
    for path in (other, other / CYCLING_LINK):
        assert open_checkpoint(path).path.parent == other
    assert_holds(recover(other), 2)
    assert_linked(other, folder(other, 2))
    save_steps(other, [3], keep_last=1)
    assert sorted(path.name for path in other.iterdir()) == [CYCLING_LINK, folder(other, 3).name, "latest"]
    assert contents(run) == before


def test_a_copy_of_latest_alone_is_a_run(run):
    other = run.with_name("other")
    shutil.copytree(run / "latest", other / "latest")
    assert_holds(open_checkpoint(other), 2)
    assert_holds(recover(other), 2)
    assert_linked(other, folder(other, 2))


def test_a_checkpoint_pruned_under_a_reader_has_vanished(run):
    checkpoint = open_checkpoint(run)
    save_steps(run, [3], keep_last=1)
    with pytest.raises(CheckpointVanished):
        checkpoint.weights()
    with pytest.raises(CheckpointVanished):
        open_checkpoint(checkpoint.path)
    assert_holds(open_checkpoint(run), 3)


def test_a_reader_beside_a_live_run_never_takes_pruning_for_damage(run):
    with ThreadPoolExecutor() as pool:
        writer, steps = pool.submit(save_steps, run, range(3, 60), keep_last=1), set()
        while not writer.done():
            with suppress(CheckpointVanished):
                checkpoint = open_checkpoint(run)
                assert_holds(checkpoint, checkpoint.step)
                steps.add(checkpoint.step)
            assert {entry.status for entry in list_checkpoints(run, verify=True)} <= {"sound"}
        writer.result()
    assert steps


def test_folders_of_other_savers_are_left_alone(run, caplog):
    theirs = folder(run, 3)
    theirs.mkdir()
    (theirs / "checkpoint.pt").touch()
    (run / CYCLING_LINK).unlink()
    (run / CYCLING_LINK).symlink_to(theirs)
    assert_holds(recover(run), 2)
    assert theirs.name in caplog.text and (run / CYCLING_LINK).readlink() == theirs
    save_steps(run, [3, 4], keep_last=1)
    assert numbers(run) == ["3", "5"]


class Payload:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@contextmanager
def forged_metadata(checkpoint):
    metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
    yield metadata
    forge(checkpoint, ".metadata", pickle.dumps(metadata))


def test_loading_runs_no_code_from_the_checkpoint(run):
    marker = run / "marker"
    forge(folder(run, 2), ".metadata", pickle.dumps(Payload(marker)))
    with pytest.raises(UserError, match="mkdir, which is not allowed"):
        open_checkpoint(folder(run, 2))

    torch.save([Payload(marker), torch.ones(2)], archive := io.BytesIO())
    forge(folder(run, 1), DATA, archive.getvalue())
    with forged_metadata(folder(run, 1)) as metadata:
        for place in metadata.storage_data.values():
            place.offset, place.length = 0, len(archive.getvalue())
    with pytest.raises(UserError, match="is damaged: a tensor cannot be read"):
        open_checkpoint(folder(run, 1)).read("")

    with forged_metadata(folder(run, 0)) as metadata:
        metadata.state_dict_metadata["model.gain"] = dcp.BytesStorageMetadata()
    with pytest.raises(UserError, match="BytesStorageMetadata, which is not allowed"):
        open_checkpoint(folder(run, 0))
    assert not marker.exists()


def test_a_missing_shard_is_damage(run):
    with forged_metadata(folder(run, 2)) as metadata:
        metadata.state_dict_metadata["model.gain"].chunks.clear()
    with pytest.raises(UserError, match=r"shards of model\.gain do not add up"):
        open_checkpoint(folder(run, 2))
    with forged_metadata(folder(run, 1)) as metadata:
        metadata.state_dict_metadata["model.uneven"].chunks[0].sizes = torch.Size([3, 7])
    with pytest.raises(UserError, match=r"shards of model\.uneven are not consecutive rows"):
        open_checkpoint(folder(run, 1))


def test_no_name_leads_out_of_the_checkpoint(run):
    outside = f"../{folder(run, 0).name}/{DATA}"
    files = open_checkpoint(folder(run, 2)).manifest["files"]
    forge(folder(run, 2), files=files | {outside: open_checkpoint(folder(run, 0)).manifest["files"][DATA]})
    with forged_metadata(folder(run, 1)) as metadata:
        next(iter(metadata.storage_data.values())).relative_path = outside
    for number, cause in [(2, "bad list of files"), (1, "does not list")]:
        with pytest.raises(UserError, match=cause):
            open_checkpoint(folder(run, number))
