"""Finished work on disk, so that a stopped evaluation goes on where it was.

Each rank of each launch appends to a file of its own. A line is `{"format": 2, "results": [[job, result], ...]}`.
"""

import contextlib
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any, Literal, NamedTuple

from arcring.errors import UserError

FORMAT = 2
SUFFIX = ".journal"

Kind = Literal["answer", "rescore", "draft", "networks", "adaptation", "memory"]
"""A draft is the unadapted model's answer, which stands in until the adapted model has one.

"memory" is no work. It records that a task ran out of memory, and got a cheaper answer.
"""


class Job(NamedTuple):
    """The smallest piece of work, which has one result. Networks and adaptation have one job for a whole task."""

    kind: Kind
    task: str
    test: int = 0
    upright: bool = False
    member: int = 0
    view: int = 0


Results = dict[Job, Any]


def count_done(results: Results) -> int:
    return sum(job.kind != "memory" for job in results)


def digest(value: object) -> str:
    """A short name for bytes or a JSON value."""
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:16]


class Journal:
    def __init__(self, folder: Path, work: str, weights_id: str) -> None:
        """`work` is the `digest` of all that the results depend on. Files with another digest are left alone."""
        self._folder, self._prefix, self._weights = folder, work, digest(weights_id)[:8]
        self._own = folder / f"{work}-{self._weights}{uuid.uuid4().hex[:12]}{SUFFIX}"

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
                file.write(json.dumps({"format": FORMAT, "results": [*results.items()]}, separators=(",", ":")) + "\n")
        except OSError as error:
            error.filename = str(self._own)  # The OSError of a failed write has no file name.
            raise

    def forget(self, also_other_weights: bool = False) -> None:
        """Remove this work's files, once its answers are safely written. One rank calls this."""
        for path in self._folder.glob(f"{'[0-9a-f]' * len(self._prefix)}-*{SUFFIX}"):
            work, _, rest = path.name.partition("-")
            if work == self._prefix or (also_other_weights and not rest.startswith(self._weights)):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is absent, or holds other files.
            self._folder.rmdir()


def _parse(line: bytes, path: Path) -> Results:
    try:
        record = json.loads(line)
        version = int(record["format"])
        results = {Job(*job): result for job, result in record["results"]} if version == FORMAT else {}
    except (ValueError, KeyError, TypeError):
        return {}  # Torn by a kill or a full disk. That work is done again.
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, but this arcring reads {FORMAT}. Upgrade, or delete the file.")
    return results
