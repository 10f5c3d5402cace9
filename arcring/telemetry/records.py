"""The records in a run folder: metrics.jsonl, events.jsonl, status.json and the evaluations' results."""

import contextlib
import json
import logging
import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

from arcring.errors import ArcringError, UserError
from arcring.files import sync_path, write_json

logger = logging.getLogger(__name__)

FORMAT = 1
METRICS_FILE = "metrics.jsonl"
EVENTS_FILE = "events.jsonl"
STATUS_FILE = "status.json"
AXES = ("step", "tokens", "elapsed_s")  # Every line of metrics.jsonl has these.

Record = dict[str, Any]


class MetricsLog:
    """metrics.jsonl, truncated to the step that the run resumes from, so that each step appears once."""

    def __init__(self, run_dir: Path, resume_step: int) -> None:
        self._path = Path(run_dir) / METRICS_FILE
        with _writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._newest = truncate_metrics(run_dir, resume_step)
            self._file = FileIO(self._path, "a")

    def write(self, record: Mapping[str, Any]) -> None:
        line = plain(record)
        with _writing(self._path):
            _append(self._file, line)
        self._newest = [*(each for each in self._newest if each["step"] == line["step"]), line]

    def find(self, kind: str, step: int, name: str | None = None) -> Record | None:
        """A line of the newest step. Those of earlier steps are not remembered."""
        lines = {(each.get("kind"), each["step"], each.get("name")): each for each in self._newest}
        return lines.get((kind, step, name))

    def sync(self) -> None:
        with _writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with _writing(self._path):
            self._file.close()


def truncate_metrics(run_dir: Path, step: int, keep_in: Path | None = None) -> list[Record]:
    """Remove the lines after `step`, or move them to the folder `keep_in`. Returns the lines of `step`."""
    path = Path(run_dir) / METRICS_FILE
    if not path.exists():
        return []
    if path.is_symlink() or path.stat().st_nlink > 1:  # A copy by `cp -al` shares the file, and must not change.
        staged = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
        shutil.copyfile(path, staged)
        sync_path(staged)
        staged.replace(path)
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        end, newest = _find_step(file, step) if step and size else (0, [])
        if keep_in is not None and end < size:
            keep_in.mkdir(exist_ok=True)
            file.seek(end)
            with (keep_in / METRICS_FILE).open("xb") as kept:
                shutil.copyfileobj(file, kept)
            sync_path(keep_in / METRICS_FILE)
        file.truncate(end)
    return newest


def _find_step(file: BinaryIO, step: int) -> tuple[int, list[Record]]:
    """The offset at which the lines up to `step` end, and that step's lines. Only the end of the log is read."""
    with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as log:
        end, found, start = 0, list[Record](), log.rfind(b"\n") + 1
        while stop := start:
            start = log.rfind(b"\n", 0, stop - 1) + 1
            record = _decode(log[start:stop]) or {}
            if isinstance(record.get("step"), int) and record["step"] <= step:
                end = end or stop
                if record["step"] < step:
                    break
                found.insert(0, record)
    return end, found


def iterate_records(path: Path) -> Iterator[Record]:
    """The objects of a JSON Lines log; none if it does not exist. A last line that is being written is left out."""
    damaged = []
    with contextlib.suppress(FileNotFoundError), Path(path).open("rb") as file:
        for number, line in enumerate(file, 1):
            if (record := _decode(line)) is not None:
                yield record
            elif line.endswith(b"\n") and line.strip():
                damaged.append(number)
    if damaged:
        logger.warning("%s: left out %d damaged line(s), the first being line %d.", path, len(damaged), damaged[0])


def read_records(path: Path) -> list[Record]:
    return list(iterate_records(path))


def write_status(run_dir: Path, state: str, **details: Any) -> None:
    path = Path(run_dir) / STATUS_FILE
    with _writing(path):
        write_json(path, plain({"format": FORMAT, "state": state, "time": _now(), **details}))


def read_status(run_dir: Path) -> Record | None:
    """The run's status, or None if it has none that can be read."""
    return read_object(Path(run_dir) / STATUS_FILE)


def read_object(path: Path, warn: Callable[[str], None] = logger.warning) -> Record | None:
    """A JSON file of a run, or None if it is absent or damaged."""
    try:
        content = _decode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    if content is None:
        warn(f"{path} is damaged and was ignored.")
    elif isinstance(found := content.get("format"), int) and found > FORMAT:
        raise UserError(f"{path} has format {found}, but this arcring reads format {FORMAT}. Upgrade arcring.")
    return content


def result_endings(folder: Path) -> list[str]:
    """What follows the file names of each evaluation in a set's folder, newest first, as in ["", ".2", ".1"]."""
    endings = {path.suffix for path in folder.glob("*.json.*") if path.suffix[1:].isdecimal()}
    return ["", *sorted(endings, key=lambda ending: int(ending[1:]), reverse=True)]


def log_event(run_dir: Path, event: str, step: int, **details: Any) -> None:
    """Add a start, a resume or an ending to events.jsonl."""
    path = Path(run_dir) / EVENTS_FILE
    with _writing(path), FileIO(path, "a+") as file:
        if (size := file.seek(0, os.SEEK_END)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")  # A kill has cut the last line short.
        _append(file, plain({"format": FORMAT, "event": event, "step": step, "time": _now(), **details}))


def plain(value: Any) -> Any:
    """`value` in the types of strict JSON. A number that is not finite becomes None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def _decode(text: bytes) -> Record | None:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _append(file: FileIO, record: Record) -> None:
    content = json.dumps(record, allow_nan=False).encode() + b"\n"
    while content:
        content = content[file.write(content) :]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArcringError(
            f"cannot write {path}: {error.strerror or error}. Free some space or fix the folder, then run again."
        ) from error
