import errno
import json
import os
import shutil

import pytest
from safetensors.torch import load_file

from arcring.checkpoint import CheckpointVanished, open_checkpoint
from arcring.cli import main
from tests.checkpoint.states import assert_same, averaged_weights, flip_bit, folder, save_steps, sharded_state
from tests.ranks import run_ranks


@pytest.fixture
def run(tmp_path):
    save_steps(tmp_path / "run", [0, 1, 2], best=[1])
    return tmp_path / "run"


@pytest.fixture
def arcring(capsys):
    def call(*arguments, status=0):
        try:
            main(list(map(str, arguments)))
            assert status == 0
        except SystemExit as exit:
            assert exit.code == status, capsys.readouterr().err
        return capsys.readouterr()

    return call


def test_checkpoints_lists_and_only_verify_reads_the_tensors(run, arcring):
    listed = json.loads(arcring("checkpoints", run, "--json", "--verify").out)["checkpoints"]
    assert [(entry["step"], entry["status"], entry["links"]) for entry in listed] == [
        (0, "sound", []),
        (1, "sound", ["best"]),
        (2, "sound", ["latest"]),
    ]
    flip_bit(folder(run, 0) / "__0_0.distcp")
    assert arcring("checkpoints", run).out.count("unverified") == 3
    output = arcring("checkpoints", run, "--verify", status=1)
    assert "damaged: __0_0.distcp does not match" in output.out and folder(run, 0).name in output.err
    arcring("checkpoints", run / "latest", "--verify")
    shutil.rmtree(folder(run, 0))
    shutil.rmtree(folder(run, 2))
    assert "(missing)" in arcring("checkpoints", run, "--verify", status=1).err
    assert "does not exist" in arcring("checkpoints", run / "nothing", status=2).err
    assert "no sound checkpoint" in arcring("checkpoints", run.parent, "--verify", status=1).err


def load_shards(export):
    def model(step):
        return {name: tensor for name, tensor in sharded_state(step).items() if name.startswith("model.")}

    tensors = model(0)
    open_checkpoint(export).load(tensors)
    assert_same(tensors, model(2))


def test_an_export_holds_the_weights_and_the_settings(run, arcring):
    out = run.parent / "exports/model"
    arcring("export", run, out)
    assert_same(load_file(out / "model.safetensors"), averaged_weights(2))
    averaged = open_checkpoint(out)
    assert (averaged.is_export, averaged.step, averaged.epoch) == (True, 2, 1)
    assert averaged.state == {"settings": {"width": 3}}
    assert averaged.shapes == {f"model.{name}": tensor.shape for name, tensor in averaged_weights(2).items()}
    assert "only averaged" in arcring("export", out, run.parent / "again", "--no-use-ema", status=2).err

    arcring("export", "--checkpoint", run / "latest", "--out", out, "--no-use-ema")
    assert_same(open_checkpoint(out).weights(), open_checkpoint(run).weights(averaged=False))
    assert open_checkpoint(out).identity != averaged.identity == open_checkpoint(out.with_name("model.1")).identity
    arcring("export", run, out, "--no-use-ema")
    assert sorted(path.name for path in out.parent.iterdir()) == ["model", "model.1"]
    with pytest.raises(CheckpointVanished):
        averaged.weights()
    run_ranks(load_shards, 3, out)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("position", [0, -5])
def test_a_damaged_export_is_refused(run, arcring, name, position):
    arcring("export", run, run / "export")
    flip_bit(run / "export" / name, position)
    assert "is damaged" in arcring("export", run / "export", run / "again", status=2).err
    arcring("checkpoints", run / "export", "--verify", status=1)


def test_export_overwrites_nothing_but_an_export(run, arcring):
    out = run.parent / "out"
    arcring("export", run, out)
    (out / "README.md").touch()
    foreign = run.parent / "foreign"
    foreign.mkdir()
    (foreign / "config.json").write_text('{"format": 1}')
    (foreign / "model.safetensors").touch()
    for target in (run, run / "latest", out, out / "README.md", foreign):
        assert "other than an export" in arcring("export", run, target, status=2).err
    assert "CHECKPOINT OUT" in arcring("export", run, status=2).err


def test_a_failed_export_leaves_the_earlier_one(run, arcring, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = run.parent / "exports/model"
    arcring("export", run / "best", out)
    monkeypatch.setattr(os, "fsync", refuse)
    assert "No space left" in arcring("export", run, out, status=1).err
    assert open_checkpoint(out).step == 1 and list(out.parent.iterdir()) == [out]


def test_a_path_that_cannot_be_used_is_the_users_mistake(run, arcring):
    assert "cannot write" in arcring("export", run, "/proc/nowhere/model", status=2).err
    assert "no such home folder" in arcring("export", run, "~no-such-user/model", status=2).err
    assert "too long" in arcring("report", "x" * 300, status=2).err
