"""The JSON document that lists a folder's files with their checksums, and carries a checksum of its own."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from arcring.errors import ArcringError, UserError

FORMAT = 1
MANIFEST = "manifest.json"
METADATA = ".metadata"
STATE = "arcring_state.json"

Manifest = dict[str, Any]
Files = dict[str, dict[str, Any]]  # Each file's size and checksum, by name.

_DAMAGE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.ESTALE)


class CheckpointVanished(UserError):
    """The folder was pruned or replaced while it was being read."""

    def __init__(self, folder: Path, cause: str = "it was removed or replaced while it was being read") -> None:
        super().__init__(f"cannot use {folder}: {cause}. Try again, or name the run folder to get its newest.")
        self.cause = cause


class CheckpointDamaged(UserError):
    """The folder does not hold what its manifest says."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"{folder} is damaged: {cause}. Restore it from a copy, or use another checkpoint.")
        self.cause = cause


class NewerFormat(UserError):
    """A later version of arcring wrote the folder."""


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Classify an OSError: the folder has vanished, it is damaged, or it cannot be accessed."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DAMAGE_ERRNOS:
            kind = UserError if isinstance(error, PermissionError) else ArcringError
            raise kind(f"cannot read {folder}: {error}. Check its permissions and its disk.") from error
        if not folder.exists():
            raise CheckpointVanished(folder) from error
        name = Path(error.filename).name if error.filename else "a file"
        raise CheckpointDamaged(folder, f"{name} cannot be read ({error.strerror})") from error


def flush_file(path: Path) -> dict[str, Any]:
    """Flush a file to the disk, and return its entry for a manifest."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
        return {"checksum": _label(hashlib.file_digest(file, "sha256")), "size": file.tell()}


def write_file(path: Path, content: bytes) -> dict[str, Any]:
    path.write_bytes(content)
    return flush_file(path)


def write_manifest(path: Path, **fields: Any) -> None:
    # The checksum must be of what a reader will parse: JSON turns tuples into lists and keys into strings.
    manifest = json.loads(json.dumps({"format": FORMAT, **fields}))
    write_file(path, (json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=2) + "\n").encode())


def read_manifest(folder: Path, name: str = MANIFEST) -> Manifest:
    with reading(folder):
        content = (folder / name).read_bytes()
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointDamaged(folder, f"{name} is not JSON") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise CheckpointDamaged(folder, f"{name} gives no format")
    if manifest["format"] > FORMAT:
        raise NewerFormat(
            f"{folder} has format {manifest['format']}, which is newer than the format {FORMAT} "
            "that this version reads. Upgrade arcring."
        )
    if manifest.get("checksum") != _checksum(manifest):
        raise CheckpointDamaged(folder, f"{name} does not match its checksum")
    if not _is_well_formed(manifest):
        raise CheckpointDamaged(folder, f"{name} lacks the step or the epoch, or has a bad list of files")
    return manifest


def check_sizes(folder: Path, manifest: Manifest) -> None:
    for name, entry in manifest["files"].items():
        with reading(folder):
            size = (folder / name).stat().st_size
        if size != entry["size"]:
            raise CheckpointDamaged(folder, f"{name} has {size} bytes, not {entry['size']}")


def check_contents(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        if name not in manifest["files"]:
            raise CheckpointDamaged(folder, f"its manifest does not list {name}")
        with reading(folder), (folder / name).open("rb") as file:
            if _label(hashlib.file_digest(file, "sha256")) != manifest["files"][name]["checksum"]:
                raise CheckpointDamaged(folder, f"{name} does not match its checksum")


def _label(digest: Any) -> str:
    return f"sha256:{digest.hexdigest()}"


def _checksum(manifest: Manifest) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    return _label(hashlib.sha256(json.dumps(fields, sort_keys=True).encode()))


def _is_well_formed(manifest: Manifest) -> bool:
    files = manifest.get("files")
    return (
        all(isinstance(manifest.get(key), int | float) for key in ("step", "epoch"))
        and isinstance(files, dict)
        and all(_is_file_entry(name, entry) for name, entry in files.items())
    )


def _is_file_entry(name: str, entry: Any) -> bool:
    """A name must not lead out of the folder. Size 0 is refused, because pipes and devices report it."""
    if name in ("", ".", "..") or "/" in name or not name.isprintable() or not isinstance(entry, dict):
        return False
    return isinstance(entry.get("size"), int) and entry["size"] > 0 and "checksum" in entry
