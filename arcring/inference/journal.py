"""Finished work on disk, so that a stopped evaluation goes on where it was.

Each rank of each launch appends to a file of its own. A line is `{"format": 1, "results": {key: value}}`.
"""

import contextlib
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

from arcring.errors import UserError

FORMAT = 1
SUFFIX = ".journal"

Results = dict[str, Any]


class Journal:
    def __init__(self, folder: Path, identity: object) -> None:
        """`identity` is a JSON value with everything that the results depend on. Files of other work are ignored."""
        self._folder = folder
        self._prefix = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        self._own = folder / f"{self._prefix}-{uuid.uuid4().hex[:12]}{SUFFIX}"

    def read(self) -> Results:
        results: Results = {}
        for path in sorted(self._folder.glob(f"{self._prefix}-*{SUFFIX}")):
            for line in path.read_bytes().splitlines():
                results |= _parse(line, path)
        return results

    def append(self, results: Results) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with self._own.open("a") as file:
                file.write(json.dumps({"format": FORMAT, "results": results}, separators=(",", ":")) + "\n")
        except OSError as error:
            error.filename = str(self._own)  # A failed write names no file.
            raise


def forget_journal(folder: Path) -> None:
    """Remove a journal, once the answers are safely written. One rank calls this."""
    for path in folder.glob(f"*{SUFFIX}"):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It is absent, or holds files that are not ours.
        folder.rmdir()


def _parse(line: bytes, path: Path) -> Results:
    try:
        record = json.loads(line)
        version, results = int(record["format"]), dict(record["results"])
    except (ValueError, KeyError, TypeError):
        return {}  # Torn by a kill or a full disk. That work is done again.
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, but this arcring reads {FORMAT}. Upgrade, or delete the file.")
    return results
