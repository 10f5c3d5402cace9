"""The files that `arcring solve` writes, and what becomes of those that are there already.

A submission has no room for anything but answers. So a hidden record beside it says which work wrote it, and whether
that was finished. The record counts only while the file has the content that it names.
"""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from arcring.files import write_atomically, write_json
from arcring.inference.journal import digest

logger = logging.getLogger(__name__)

ANY_DIGEST = "[0-9a-f]" * 16


def record_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.work")


def read_object(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if it has none."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


class Output:
    """One file, on the rank that writes it."""

    def __init__(self, path: Path, work: str, progress_folder: Path) -> None:
        self.path, self._work, self._folder = path, work, progress_folder
        self._kept: tuple[Path, dict[str, Any]] | None = None

    @property
    def record(self) -> dict[str, Any]:
        """Empty if the file is absent, or nothing is known of it."""
        record = read_object(record_of(self.path))
        return record if self.path.is_file() and record.get("digest") == digest(self.path.read_bytes()) else {}

    def write_partial(self, content: str) -> bool:
        """Returns False, and writes no partial result, if this work has been finished before."""
        record, finished_before = self.record, self._aside(self._work)
        if record.get("complete") and record.get("work") == self._work:
            return False
        if self.path.is_file() and record.get("complete", True):  # A draft can be made again from its journal.
            earlier = self.path.read_bytes()
            self._kept = self._aside(record.get("work") or digest(earlier)), record
            write_atomically(self._kept[0], earlier)
            logger.info("The earlier %s is kept as %s until a solve is finished.", self.path, self._kept[0])
        if finished_before.is_file():  # Other work took its place, and was not finished.
            self._write(finished_before.read_bytes(), complete=True)
            finished_before.unlink()
            return False
        self._write(content.encode(), complete=False)
        return True

    def write_complete(self, content: str) -> None:
        self._write(content.encode(), complete=True)
        for path in self._folder.glob(f"{ANY_DIGEST}.{self._kind}"):
            path.unlink()

    def put_back(self) -> None:
        """Restore the file that `write_partial` kept aside, if any."""
        if self._kept is not None:
            kept, record = self._kept
            write_atomically(self.path, kept.read_bytes())
            if record:
                write_json(record_of(self.path), record)
            else:
                record_of(self.path).unlink()
            kept.unlink()
            with suppress(OSError):  # It holds other files.
                self._folder.rmdir()

    @property
    def _kind(self) -> str:
        return f"earlier-{digest(self.path.name)[:4]}{self.path.suffix}"

    def _aside(self, work: str) -> Path:
        return self._folder / f"{work}.{self._kind}"

    def _write(self, content: bytes, complete: bool) -> None:
        record = {"format": 1, "work": self._work, "complete": complete, "digest": digest(content)}
        write_json(record_of(self.path), record)  # First, so that a kill never leaves a complete file unrecorded.
        write_atomically(self.path, content)
