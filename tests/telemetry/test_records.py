import json
import logging
from pathlib import Path

import numpy as np
import pytest

from arcring.errors import ArcringError, UserError
from arcring.telemetry import records
from arcring.telemetry.records import MetricsLog, log_event, read_records, read_status, write_status


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.getLogger("arcring.telemetry.records"), "warning", lambda m, *a: seen.append(m % a))
    return seen


def write_steps(run_dir, steps, resume_step=0):
    log = MetricsLog(run_dir, resume_step)
    for step in steps:
        log.write({"kind": "train", "step": step, "loss": 1 / step})
        log.write({"kind": "validation", "step": step, "name": "eval", "loss": 2 / step})
    log.close()
    return run_dir / "metrics.jsonl"


def test_a_kill_at_any_byte_and_a_resume_give_the_log_of_an_unbroken_run(tmp_path):
    path = write_steps(tmp_path, range(1, 5))
    whole = path.read_bytes()
    checkpointed = sum(map(len, whole.splitlines(keepends=True)[:4]))
    for size in range(checkpointed, len(whole) + 1):
        path.write_bytes(whole[:size])
        assert write_steps(tmp_path, [3, 4], resume_step=2).read_bytes() == whole


def test_a_resume_reads_only_the_end_of_the_log_and_keeps_the_file(tmp_path, monkeypatch):
    path, decoded, decode = write_steps(tmp_path, range(1, 1001)), [], records._decode
    whole, inode = path.read_bytes(), path.stat().st_ino
    monkeypatch.setattr(records, "_decode", lambda line: decoded.append(line) or decode(line))
    assert write_steps(tmp_path, [999, 1000], resume_step=998).read_bytes() == whole
    assert len(decoded) == 7 and path.stat().st_ino == inode


def test_lines_that_are_cut_off_can_be_kept(tmp_path):
    path = write_steps(tmp_path, [2, 4, 6])
    whole = path.read_bytes() + b"\0\0\n\0"
    for step in range(8):
        path.write_bytes(whole)
        records.truncate_metrics(tmp_path, step, keep_in=tmp_path / str(step))
        assert path.read_bytes().count(b"\n") == step // 2 * 2
        assert path.read_bytes() + (tmp_path / str(step) / path.name).read_bytes() == whole


def test_a_resume_does_not_change_a_copy_made_with_hard_links(tmp_path):
    whole = write_steps(tmp_path, [1, 2]).read_bytes()
    (tmp_path / "copy").hardlink_to(tmp_path / "metrics.jsonl")
    write_steps(tmp_path, [5], resume_step=1)
    assert (tmp_path / "copy").read_bytes() == whole


def test_a_new_run_starts_with_an_empty_log(tmp_path):
    write_steps(tmp_path, [1, 2])
    assert write_steps(tmp_path, []).read_bytes() == b""


def test_lines_are_strict_json_and_on_disk_at_once(tmp_path):
    log = MetricsLog(tmp_path, 0)
    log.write({"step": 1, "loss": float("nan"), "range": (np.float32(0.5), float("-inf")), "count": np.int64(3)})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "loss": null, "range": [0.5, null], "count": 3}\n'
    log.sync()
    log.close()


def test_the_newest_steps_lines_are_found_before_and_after_a_resume(tmp_path):
    write_steps(tmp_path, [1, 2, 3])
    log = MetricsLog(tmp_path, 2)
    assert log.find("validation", 2, "eval")["loss"] == 1
    assert log.find("train", 2)["loss"] == 0.5
    assert log.find("validation", 2, "other") is log.find("evaluation", 2) is log.find("train", 3) is None
    log.write({"kind": "train", "step": 3, "loss": 7.0})
    assert log.find("train", 3)["loss"] == 7
    log.close()


@pytest.mark.parametrize("damage", [b"\0\0\0\n", b'{"kind": "train", "step": 1, "lo\0\0}\n', b"[1]\n"])
def test_a_damaged_line_is_named_and_the_rest_kept(tmp_path, warnings, damage):
    path = write_steps(tmp_path, [1, 2])
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([lines[0], damage, *lines[1:], damage]))
    assert len(read_records(path)) == 4
    assert write_steps(tmp_path, [], resume_step=2).read_bytes() == b"".join([lines[0], damage, *lines[1:]])
    assert ["line 2" in warning for warning in warnings] == [True]


def test_a_line_that_is_being_written_is_no_damage(tmp_path, warnings):
    path = write_steps(tmp_path, [1])
    path.write_bytes(path.read_bytes() + b'{"kind": "tr')
    assert len(read_records(path)) == 2
    assert read_records(tmp_path / "absent.jsonl") == warnings == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr("arcring.telemetry.records.FileIO", lambda *_: Path("/dev/full").open("wb", 0))  # noqa: SIM115
    log = MetricsLog(tmp_path, 0)
    with pytest.raises(ArcringError, match=r"metrics\.jsonl: No space left") as caught:
        log.write({"kind": "train", "step": 1})
    assert caught.value.exit_status == 1
    log.close()


def test_status_is_read_back_and_a_newer_format_refused(tmp_path):
    assert read_status(tmp_path) is None
    write_status(tmp_path, "preempted", step=7, checkpoint=Path("latest"))
    status = read_status(tmp_path)
    assert status.pop("time").endswith("+00:00")
    assert status == {"format": 1, "state": "preempted", "step": 7, "checkpoint": "latest"}
    (tmp_path / "status.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        read_status(tmp_path)


def test_an_event_after_a_torn_one_is_kept(tmp_path, warnings):
    path = tmp_path / "events.jsonl"
    log_event(tmp_path, "start", 0, world_size=2)
    path.write_bytes(path.read_bytes() + b'{"event": "pre')
    log_event(tmp_path, "resume", 5, world_size=3)
    assert [(e["event"], e["step"], e["world_size"]) for e in read_records(path)] == [("start", 0, 2), ("resume", 5, 3)]
