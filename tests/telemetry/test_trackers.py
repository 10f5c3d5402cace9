import json
import logging
import os
import struct
import sys
import time

import pytest

from arcring.errors import UserError
from arcring.telemetry import trackers
from arcring.telemetry.records import MetricsLog
from arcring.telemetry.trackers import Trackers


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "LOSSY_ARTIFACT_PATH"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # No probes of the machine either, so that nothing asks a cloud provider what it is.
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 60)


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.getLogger(trackers.__name__), "warning", lambda m, *a: seen.append(m % a))
    return seen


def open_trackers(run_dir, resume_step=0, tensorboard=True, wandb_project=None):
    chosen = {"tensorboard": tensorboard, "wandb_project": wandb_project}
    return Trackers(run_dir, run_id="abc123", settings={"lr": 0.1}, resume_step=resume_step, **chosen)


def train(run_dir, steps, loss, **chosen):
    log, tracked = MetricsLog(run_dir, steps[0] - 1), open_trackers(run_dir, steps[0] - 1, **chosen)
    for step in steps:
        line = {"kind": "train", "step": step, "loss": loss, "tokens": 100 * step, "elapsed_s": step / 4, "lr": None}
        for record in (line, {"kind": "evaluation", "step": step, "name": "eval", "score": 0.5}):
            log.write(record)
            tracked.log(record)
    log.close()
    tracked.close()


def read_tensorboard(folder, tag):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [(event.step, event.value) for event in reader.EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_tensorboard_shows_each_step_once_after_a_resume_on_every_axis(tmp_path, warnings):
    pytest.importorskip("tensorboard")
    train(tmp_path, range(1, 6), loss=2.0)
    train(tmp_path, range(3, 5), loss=1.0)
    for folder, prefix, unit in [
        ("step", "", 1),
        ("tokens", "by_tokens/", 100),
        ("milliseconds", "by_milliseconds/", 250),
    ]:
        path, axis = tmp_path / "tensorboard" / f"by_{folder}", [unit * step for step in (1, 2, 3, 4)]
        assert read_tensorboard(path, f"{prefix}train/loss") == list(zip(axis, [2, 2, 1, 1], strict=True))
        assert read_tensorboard(path, f"{prefix}evaluation/eval/score") == [(x, 0.5) for x in axis]
    assert warnings == []


def test_tensorboard_writes_under_the_lossy_path_when_there_is_one(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setenv("LOSSY_ARTIFACT_PATH", str(tmp_path / "lossy"))
    train(tmp_path / "run", [1], loss=2.0)
    assert read_tensorboard(tmp_path / "lossy/tensorboard/abc123/by_step", "train/loss") == [(1, 2)]
    assert not (tmp_path / "run/tensorboard").exists()


def read_wandb(path):
    """An offline run is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, message = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (room := -place % 32768) < 7:
            place += room
        _, size, part = struct.unpack_from("<IHB", content, place)
        message += content[place + 7 : place + 7 + size]
        place += 7 + size
        if part in (1, 4):
            yield Record.FromString(message)
            message = b""


def test_wandb_continues_the_same_run_with_no_step_twice(tmp_path, warnings):
    pytest.importorskip("wandb")
    train(tmp_path, range(1, 5), loss=2.0, tensorboard=False, wandb_project="arc")
    train(tmp_path, range(3, 7), loss=1.0, tensorboard=False, wandb_project="arc")
    assert warnings == []
    records = [record for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in read_wandb(path)]
    runs = [(record.run.project, record.run.run_id) for record in records if record.HasField("run")]
    assert runs == [("arc", "abc123")] * 2
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    for key in ("train/loss", "evaluation/eval/score"):
        axes = [(row["step"], row["tokens"], row["elapsed_s"]) for row in rows if key in row]
        assert axes == [(step, 100 * step, step / 4) for step in range(1, 7)]


@pytest.mark.parametrize("package", ["tensorboard", "wandb"])
def test_a_missing_tracker_names_its_extra(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"arcring\[{package}\]"):
        open_trackers(tmp_path, tensorboard=package == "tensorboard", wandb_project="p" if package == "wandb" else None)


@pytest.fixture
def replace_tensorboard(tmp_path, monkeypatch):
    def replace(source):
        (tmp_path / "path").mkdir()
        (tmp_path / "path/tensorboard.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "path")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "path"), prepend=os.pathsep)

    return replace


def test_a_failing_tracker_warns_once_with_the_cause(tmp_path, replace_tensorboard, warnings):
    replace_tensorboard("raise RuntimeError('out of order')")
    tracked, deadline = open_trackers(tmp_path), time.monotonic() + 60
    while not warnings and time.monotonic() < deadline:
        tracked.log({"kind": "train", "step": 1})
        time.sleep(0.02)
    tracked.log({"kind": "train", "step": 2})
    tracked.close()
    assert len(warnings) == 1 and "RuntimeError: out of order" in warnings[0]


def test_a_frozen_tracker_delays_neither_training_nor_the_stop(tmp_path, replace_tensorboard, warnings, monkeypatch):
    replace_tensorboard("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.2)
    tracked = open_trackers(tmp_path)
    process = tracked._pipes[0]._process
    os.waitpid(process.pid, os.WUNTRACED)
    start = time.monotonic()
    for step in range(300):  # More than a pipe holds.
        tracked.log({"kind": "train", "step": step, "name": "x" * 10_000})
    tracked.close()
    assert time.monotonic() - start < 5
    assert len(warnings) == 1 and "does not answer" in warnings[0]
    assert process.wait(10) < 0
