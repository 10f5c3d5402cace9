import json
import logging
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from arcring.config.settings import LoggingSettings
from arcring.errors import UserError
from arcring.telemetry import trackers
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
    options = LoggingSettings(tensorboard=tensorboard, wandb_project=wandb_project)
    return Trackers(run_dir, options, {"run_id": "abc123", "settings": {"lr": 0.1}}, clock(resume_step))


def clock(step):
    return {"step": step, "tokens": 100 * step, "elapsed_s": step / 4}


def train(run_dir, steps, loss, **chosen):
    threads = set(threading.enumerate())
    tracked = open_trackers(run_dir, steps[0] - 1, **chosen)
    for step in steps:
        axes = clock(step)
        line = {"kind": "train", **axes, "loss": loss, "loss_extra": loss / 2, "lr": None}
        for record in (line, {"kind": "evaluation", **axes, "name": "eval", "score": 0.5}):
            tracked.log(record)
    tracked.close()
    assert set(threading.enumerate()) <= threads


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
        assert read_tensorboard(path, f"{prefix}train/loss_extra") == list(zip(axis, [1, 1, 0.5, 0.5], strict=True))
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
    for key in ("train/loss", "train/loss_extra", "evaluation/eval/score"):
        axes = [(row["step"], row["tokens"], row["elapsed_s"]) for row in rows if key in row]
        assert axes == [(step, 100 * step, step / 4) for step in range(1, 7)]


@pytest.mark.parametrize("package", ["tensorboard", "wandb"])
def test_a_missing_tracker_names_its_extra(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"arcring\[{package}\]"):
        trackers.require_trackers(
            tensorboard=package == "tensorboard", wandb_project="p" if package == "wandb" else None
        )


@pytest.fixture
def replace_writer(monkeypatch):
    pytest.importorskip("tensorboard")
    return lambda name, function: monkeypatch.setattr(f"torch.utils.tensorboard.SummaryWriter.{name}", function)


def line(step):
    return {"kind": "train", "step": step, "tokens": step, "elapsed_s": step, "loss": 1.0}


@pytest.mark.parametrize("method", ["__init__", "add_scalar"])
def test_a_failing_tracker_warns_once_with_the_cause(tmp_path, replace_writer, warnings, method):
    def fail(*_, **__):
        raise RuntimeError("out of order")

    replace_writer(method, fail)
    tracked, deadline = open_trackers(tmp_path), time.monotonic() + 60
    while not warnings and time.monotonic() < deadline:
        tracked.log(line(1))
        time.sleep(0.02)
    tracked.log(line(2))
    tracked.close()
    assert len(warnings) == 1 and "RuntimeError: out of order" in warnings[0]
    assert "Traceback" in (tmp_path / "tensorboard.log").read_text()


@pytest.mark.parametrize(("limit", "value"), [("CLOSE_SECONDS", 0.2), ("HANG_SECONDS", 0)])
def test_a_hung_tracker_delays_neither_training_nor_the_stop(
    tmp_path, replace_writer, warnings, monkeypatch, limit, value
):
    released = threading.Event()
    replace_writer("__init__", lambda *_, **__: released.wait())
    monkeypatch.setattr(trackers, limit, value)
    tracked, start = open_trackers(tmp_path), time.monotonic()
    for step in range(300):
        tracked.log(line(step))
    tracked.close()
    released.set()
    assert time.monotonic() - start < 5
    assert len(warnings) == 1 and "does not answer" in warnings[0]
    assert "does not answer" in (tmp_path / "tensorboard.log").read_text()


HUNG_SERVICE = """
import os, signal, sys, time, wandb
from pathlib import Path
from arcring.config.settings import LoggingSettings
from arcring.telemetry import trackers

run_dir = Path(sys.argv[1])
tracked = trackers.Trackers(run_dir, LoggingSettings(wandb_project="p"), {"run_id": "a", "settings": {}}, {})
tracked.log({"kind": "train", "step": 1, "tokens": 1, "elapsed_s": 1})
while not (run_dir / "wandb/sent.json").exists():
    time.sleep(0.05)
[service] = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
(run_dir / "service").write_text(service)
os.kill(int(service), signal.SIGSTOP)
trackers.CLOSE_SECONDS = 0.2
tracked.close()
"""


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's list of child processes")
def test_python_exits_although_wandbs_service_hangs(tmp_path):
    pytest.importorskip("wandb")
    try:
        with (tmp_path / "err").open("w") as err:
            subprocess.run([sys.executable, "-c", HUNG_SERVICE, tmp_path], stderr=err, timeout=90, check=True)
    finally:
        with suppress(OSError):
            os.kill(int((tmp_path / "service").read_text()), signal.SIGKILL)
    assert "wandb is off until the next start: it does not answer" in (tmp_path / "err").read_text()


def test_wandb_without_a_key_is_turned_off_and_never_prompts(tmp_path, monkeypatch, warnings):
    wandb = mock.Mock(run=None, __spec__=mock.Mock())
    wandb.login.return_value = False
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    open_trackers(tmp_path, tensorboard=False, wandb_project="arc").close()
    assert len(warnings) == 1 and "wandb login" in warnings[0]
    assert wandb.login.call_args.kwargs["prompt"] is False and not wandb.init.called


def test_the_models_own_score_and_each_source_get_curves():
    record = {"kind": "evaluation", "name": "eval", "step": 3, "score": None, "by_solver": {"model": 0.25}}
    assert trackers._metrics(record | {"by_source": {"a": {"loss": 2}}}) == {
        "evaluation/eval/by_solver/model": 0.25,
        "evaluation/eval/by_source/a/loss": 2.0,
    }
