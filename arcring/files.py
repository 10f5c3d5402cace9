"""Paths that users name, and file writes that a kill or a power cut cannot leave half done."""

import json
import os
import re
import tempfile
import uuid
from pathlib import Path
from typing import Any

from arcring.errors import UserError, is_wrong_path


def refuse_url(text: str | os.PathLike[str]) -> None:
    """As a path, gs://bucket/run would be a local folder named `gs:`. One slash counts, since Path drops the other."""
    if re.match(r"\s*[A-Za-z][A-Za-z0-9+.:_-]+:/", name := os.fspath(text)):
        raise UserError(
            f"{re.sub(':/+', '://', name, count=1)} is a URL, but arcring reads and writes only paths. "
            "Give a path on a local or shared disk, and copy files to or from there."
        )


def user_path(text: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, which no shell does for a settings file or for `--flag=~/x`."""
    refuse_url(text)
    try:
        path = Path(text).expanduser()
        os.fsencode(path)
    except RuntimeError:
        raise UserError(f"{text}: there is no such home folder. Write ~/NAME for a folder in your own.") from None
    except UnicodeEncodeError:
        raise UserError(f"{text}: this locale cannot spell that name. Set PYTHONUTF8=1.") from None
    return path


def require_writable(folder: Path, flag: str) -> None:
    """Make `folder` and write in it, so that a wrong path is found before the work is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if is_wrong_path(error):
            raise UserError(f"cannot write in {folder}: {error.strerror}. Choose another path for {flag}.") from None
        raise


def sync_path(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def numbered_paths(folder: Path, pattern: str | re.Pattern[str]) -> list[tuple[int, Path]]:
    """The entries whose names match, each with the number that the pattern's first group finds, highest first."""
    matches = filter(None, map(re.compile(pattern).fullmatch, os.listdir(folder)))  # noqa: PTH208  (It is much faster.)
    return sorted(((int(match[1]), folder / match[0]) for match in matches), reverse=True)


def last_number(folder: Path, pattern: str | re.Pattern[str], default: int = 0) -> int:
    return next((number for number, _ in numbered_paths(folder, pattern)), default)


def temporary(path: Path) -> Path:
    """A new hidden name beside `path`."""
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")


def write_json(path: Path, value: Any) -> None:
    """Replace `path` so that a reader finds the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = temporary(path)
    try:
        staged.write_text(json.dumps(value, indent=2) + "\n")
        sync_path(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
