"""The process that feeds one tracker. Standard input has a line about the run, then the log lines."""

import contextlib
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from arcring.files import write_json
from arcring.telemetry.records import METRICS_FILE, Record, iterate_records

CALL_SECONDS = 300.0
FINISH_SECONDS = 30.0
AXES = ("step", "tokens", "elapsed_s")


def _series(record: Record) -> str:
    """`train`, or for example `validation/eval`."""
    return "/".join(str(record[key]) for key in ("kind", "name") if record.get(key) is not None)


def _figures(record: Record) -> dict[str, float]:
    numbers = {key: value for key, value in record.items() if isinstance(value, int | float) and key not in AXES}
    return {f"{_series(record)}/{key}": float(value) for key, value in numbers.items()}


def _position(record: Record) -> dict[str, float]:
    return {axis: record[axis] for axis in AXES if record.get(axis) is not None}


def _resume_position(run: Record) -> dict[str, float]:
    position = dict.fromkeys(AXES, 0.0)
    for record in iterate_records(Path(run["run_dir"]) / METRICS_FILE):
        if record.get("step", 0) <= run["resume_step"]:
            position |= _position(record)
    return position | {"step": run["resume_step"]}


class _TensorBoard:
    """TensorBoard has one whole-number axis, so there is a folder of event files for each of ours."""

    # Folder: the axis, its units per unit of the log, and the prefix that keeps its charts apart.
    _FOLDERS = (
        ("by_step", "step", 1, ""),
        ("by_tokens", "tokens", 1, "by_tokens/"),
        ("by_milliseconds", "elapsed_s", 1000, "by_milliseconds/"),
    )

    def __init__(self, run: Record, start: dict[str, float]) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = event_pb2.Event
        lossy = os.environ.get("LOSSY_ARTIFACT_PATH")
        root = Path(lossy, "tensorboard", run["run_id"]) if lossy else Path(run["run_dir"], "tensorboard")
        self._writers = []
        for folder, axis, scale, _ in self._FOLDERS:
            (root / folder).mkdir(parents=True, exist_ok=True)
            # Readers take the files in the order of their names.
            writer = RecordWriter((root / folder / f"events.out.tfevents.{time.time_ns()}.arcring").open("wb"))
            self._write(writer, file_version="brain.Event:2")
            # Readers forget what earlier files hold from this step on.
            first = round(start[axis] * scale) + 1 if start["step"] else 0
            self._write(writer, step=first, session_log={"status": event_pb2.SessionLog.START})
            self._writers.append(writer)

    def log(self, records: list[Record]) -> None:
        for writer, (_, axis, scale, prefix) in zip(self._writers, self._FOLDERS, strict=True):
            for record in records:
                values = [{"tag": prefix + tag, "simple_value": value} for tag, value in _figures(record).items()]
                self._write(writer, step=round(record[axis] * scale), summary={"value": values})
            writer.flush()

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _write(self, writer: Any, **fields: Any) -> None:
        writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())


class _WeightsAndBiases:
    """W&B cannot forget steps. So a file remembers how far each series got, and repeated steps are not sent."""

    def __init__(self, run: Record, start: dict[str, float]) -> None:
        import wandb

        run_dir = Path(run["run_dir"])
        self._sent_path = run_dir / "wandb" / "sent.json"
        self._sent = {"format": 1, "run": [run["wandb_project"], run["run_id"]], "steps": {}}
        with contextlib.suppress(OSError, ValueError):
            earlier = json.loads(self._sent_path.read_text())
            if earlier["run"] == self._sent["run"]:
                self._sent = earlier
        self._run = wandb.init(
            project=run["wandb_project"],
            id=run["run_id"],
            name=os.environ.get("WANDB_NAME", run_dir.name),
            dir=run_dir,
            config=run["settings"],
            resume="allow",
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, records: list[Record]) -> None:
        steps: Any = self._sent["steps"]
        fresh = [record for record in records if record["step"] > steps.get(_series(record), -1)]
        steps.update({_series(record): record["step"] for record in fresh})
        write_json(self._sent_path, self._sent)
        for record in fresh:
            self._run.log(_position(record) | _figures(record))

    def close(self) -> None:
        self._run.finish()


def _die(cause: str) -> NoReturn:
    """End at once: a tracker's exit hooks may wait for a server."""
    with contextlib.suppress(OSError):
        print(cause, file=sys.stderr, flush=True)
    os._exit(1)


def _read_input(lines: "queue.SimpleQueue[Record | None]") -> None:
    with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as pipe:
        for line in pipe:
            if line.endswith(b"\n"):
                lines.put(json.loads(line))
    lines.put(None)
    time.sleep(FINISH_SECONDS)
    _die(f"it did not finish within {FINISH_SECONDS:.0f} s of the run's end")


def _batches(lines: "queue.SimpleQueue[Record | None]", position: dict[str, float]) -> Iterator[list[Record]]:
    """The lines that are waiting, each with all three axes."""
    batch = []
    while (record := lines.get()) is not None:
        position = position | _position(record)
        batch.append(record | position)
        if lines.empty() or len(batch) == 100:
            yield batch
            batch = []
    if batch:
        yield batch


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    watchdog = threading.Timer(CALL_SECONDS, _die, [f"it did not answer for {CALL_SECONDS:.0f} s"])
    watchdog.daemon = True
    watchdog.start()
    yield
    watchdog.cancel()


def main(name: str) -> None:
    # A scheduler warns every process of the job. This one ends when its input does.
    for warning in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: None)
    lines: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
    threading.Thread(target=_read_input, args=[lines], daemon=True).start()
    if (run := lines.get()) is None:
        return
    with _time_limit():
        start = _resume_position(run)
        tracker = _TensorBoard(run, start) if name == "tensorboard" else _WeightsAndBiases(run, start)
    for batch in _batches(lines, start):
        with _time_limit():
            tracker.log(batch)
    tracker.close()


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Exception:
        _die(traceback.format_exc().rstrip())
