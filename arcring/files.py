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
    """As a path, gs://bucket/run would be a local folder named `gs:`. Path has by then dropped one of the slashes."""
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


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` so that a reader finds the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        sync_path(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(value, indent=indent) + "\n")
