import io
import json
import struct
import threading
import time
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from arcring.checkpoint import open_checkpoint, reading, recover, writing
from arcring.checkpoint.reading import find_values
from arcring.errors import UserError
from tests.checkpoint.states import (
    assert_holds,
    assert_same,
    averaged_weights,
    folder,
    make_saver,
    numbers,
    one_rank,
    save,
    save_steps,
    sharded_state,
    whole_state,
)
from tests.ranks import run_ranks


def load_then_save(run_dir, step):
    if step > 1:
        ours, theirs = sharded_state(0), sharded_state(0)
        open_checkpoint(run_dir, verify=dist.get_rank() == 0).load(ours)
        dcp.load(theirs, checkpoint_id=run_dir / "latest")
        assert_same(ours, sharded_state(step - 1))
        assert_same(theirs, sharded_state(step - 1))
    saver = make_saver(run_dir)
    save(saver, step)
    saver.close()


def test_we_and_torch_load_at_any_world_size(tmp_path):
    for step, world_size in enumerate([2, 3, 1], start=1):
        run_ranks(load_then_save, world_size, tmp_path, step)
        assert_holds(recover(tmp_path), step)
        assert_same(open_checkpoint(tmp_path).weights(), averaged_weights(step))
    with warnings.catch_warnings(action="ignore"):
        dcp_to_torch_save(folder(tmp_path, 1), tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), whole_state(2))


def save_while_training_goes_on(run_dir):
    gate, write = threading.Event(), writing.Snapshot.write
    writing.Snapshot.write = lambda *arguments: gate.wait() and write(*arguments)
    saver = make_saver(run_dir)
    tensors, state = sharded_state(1), {"progress": {"step": 1 + dist.get_rank()}}
    saver.save(tensors, state, step=1, epoch=0)
    for tensor in tensors.values():
        tensor.zero_()
    state["progress"]["step"] = -1
    dist.barrier()  # The default group is free while the save is under way.
    assert not numbers(run_dir)
    dist.barrier()
    gate.set()
    save(saver, 2, tensors=sharded_state(2) | {"grad.uneven": sharded_state(9)["model.uneven"]})
    save(saver, 3)
    save(saver, 4)
    saver.save({"model.only": torch.ones(2)}, {}, step=5, epoch=0)  # Rank 1 has nothing to write.
    saver.close()


def test_a_save_holds_the_moment_of_the_call_whatever_follows(tmp_path):
    run_ranks(save_while_training_goes_on, 2, tmp_path)
    saved = [open_checkpoint(folder(tmp_path, number)) for number in range(5)]
    for step in (1, 3, 4):
        assert_holds(saved[step - 1], step)
    assert_same(saved[1].read("grad."), {"uneven": whole_state(9)["model.uneven"]})
    assert_same(saved[4].read(""), {"model.only": torch.ones(2)})
    assert len({checkpoint.identity for checkpoint in saved}) == 5


def test_every_tensor_is_a_valid_archive_also_when_the_plan_is_reused(tmp_path):
    save_steps(tmp_path, [1, 2])
    content = (folder(tmp_path, 1) / "__0_0.distcp").read_bytes()
    places = dcp.FileSystemReader(folder(tmp_path, 1)).read_metadata().storage_data.values()
    assert len(places) == len(whole_state(2))
    for place in places:
        archive = content[place.offset : place.offset + place.length]
        entries, values = zipfile.ZipFile(io.BytesIO(archive)), find_values(archive)
        assert entries.testzip() is None
        if values:  # A reader that streams takes the CRC from behind the values.
            crc = entries.getinfo("archive/data/0").CRC
            assert struct.unpack_from("<4sI", archive, values.stop) == (b"PK\x07\x08", crc)


def test_released_checkpoints_read_as_torch_reads_them(tmp_path):
    indexes = sorted((Path(__file__).parents[1] / "runs/fixtures").rglob(".metadata"))
    assert len(indexes) >= 2
    for index in indexes:
        with warnings.catch_warnings(action="ignore"):
            dcp_to_torch_save(index.parent, tmp_path / "whole.pt")
        assert_same(open_checkpoint(index.parent).read(""), torch.load(tmp_path / "whole.pt"))


def test_any_dtype_and_any_strides_come_back(tmp_path):
    dtypes = [torch.float16, torch.complex64, torch.uint8, torch.int16, torch.uint32, torch.float8_e4m3fn]
    tensors = {str(dtype): torch.arange(6).view(2, 3).to(dtype).T for dtype in dtypes}
    tensors["parameter"] = torch.nn.Parameter(torch.randn(100)[10:20:3])
    with one_rank():
        saver = make_saver(tmp_path, background=False)
        saver.save(tensors, {}, step=0, epoch=0)
        theirs = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        dcp.load(theirs, checkpoint_id=tmp_path / "latest")
    assert_same(open_checkpoint(tmp_path).read(""), tensors)
    assert_same(theirs, tensors)


def test_the_layout_is_the_documented_one_even_from_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_steps("run", [4, 5])
    newest = folder(tmp_path / "run", 1)
    assert str((tmp_path / "run/latest").readlink()) == newest.name
    assert (tmp_path / "run/AtomicDirectory.latest_checkpoint").readlink() == newest
    manifest = json.loads((newest / "manifest.json").read_text())
    assert (manifest["format"], manifest["step"], manifest["epoch"]) == (1, 5, 2)
    sizes = {path.name: path.stat().st_size for path in newest.iterdir() if path.name != "manifest.json"}
    assert {name: entry["size"] for name, entry in manifest["files"].items()} == sizes


@pytest.mark.parametrize(
    ("options", "best", "kept"),
    [
        ({"keep_last": -1}, [1, 2], ["0", "1_force", "2_force", "3", "4", "5", "6"]),
        ({"keep_last": 2}, [], ["5", "6"]),
        ({"keep_last": 0}, [], ["6"]),
        ({"keep_last": 1, "keep_every": 3}, [], ["2_force", "5_force", "6"]),
        ({"keep_last": 1}, [0, 3], ["3_force", "6"]),
        ({"keep_last": 1, "keep_every": 3}, [1, 2, 4], ["2_force", "4_force", "5_force", "6"]),
        ({"keep_last": 2}, [4, 5, 6], ["5_force", "6_force"]),
    ],
)
def test_retention_keeps_the_last_the_periodic_and_the_best_across_restarts(tmp_path, options, best, kept):
    save_steps(tmp_path, range(4), best, **options)
    save_steps(tmp_path, range(4, 7), best, **options)
    assert numbers(tmp_path) == kept
    if best:
        assert_holds(open_checkpoint(tmp_path / "best"), best[-1])


def test_a_folder_that_the_user_marks_is_kept(tmp_path):
    save_steps(tmp_path, [0, 1])
    folder(tmp_path, 0).rename(folder(tmp_path, 0, "_force"))
    save_steps(tmp_path, [2], keep_last=1)
    assert numbers(tmp_path) == ["0_force", "2"]


def test_a_tensor_that_does_not_fit_is_named_before_anything_is_filled(tmp_path):
    save_steps(tmp_path, [1])
    checkpoint, untouched = open_checkpoint(tmp_path), torch.zeros(7, 3)
    with pytest.raises(UserError, match=r"no tensor model\.other"):
        checkpoint.load({"model.uneven": untouched, "model.other": torch.zeros(1)})
    with pytest.raises(UserError, match=r"model\.one_row with shape \[1, 4\], not \[2, 4\]"):
        checkpoint.load({"model.uneven": untouched, "model.one_row": torch.zeros(2, 4)})
    assert not untouched.any()


def time_pauses(run_dir):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tensors = {f"model.{i}": distribute_tensor(torch.ones(96, 64), mesh, [Shard(0)]) for i in range(200)}
    saver, pauses = make_saver(run_dir), []
    for step in range(5):
        started = time.perf_counter()
        saver.save(tensors, {}, step=step, epoch=0)
        pauses.append(time.perf_counter() - started)
        saver.wait()
    plain = []
    for attempt in range(2):
        started = time.perf_counter()
        dcp.save(tensors, checkpoint_id=run_dir / f"plain{attempt}")
        plain.append(time.perf_counter() - started)
    return min(pauses) / min(plain)


def test_the_pause_is_under_a_fifth_of_a_plain_save(tmp_path):
    assert max(run_ranks(time_pauses, 2, tmp_path)) < 0.2


def test_one_archive_of_each_shape_is_built_and_parsed(tmp_path, monkeypatch):
    calls, torch_save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *arguments: calls.append("save") or torch_save(*arguments))
    monkeypatch.setattr(reading, "find_values", lambda archive: calls.append("find") or find_values(archive))
    tensors = {str(index): torch.randn(13, 17) for index in range(20)}
    with one_rank():
        saver = make_saver(tmp_path, background=False)
        for step in range(2):
            saver.save(tensors, {}, step=step, epoch=0)
    assert_same(open_checkpoint(tmp_path).read(""), tensors)
    assert calls == ["save", "find"]


def test_a_save_reads_no_kept_checkpoint_twice(tmp_path, monkeypatch):
    read, read_manifest = [], writing.read_manifest
    monkeypatch.setattr(writing, "read_manifest", lambda path: read.append(path.name) or read_manifest(path))
    save_steps(tmp_path, range(4), keep_last=1, keep_every=1)
    assert len(read) == len(set(read)) == len(numbers(tmp_path)) == 4
