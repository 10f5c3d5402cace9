"""The files of a source: one file, a folder or a zip archive. A path may lead into an archive, as in `x.zip/a.json`."""

import contextlib
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from arcring.errors import UserError
from arcring.tasks.documents import ZIP_MAGIC, check_ratio, reading
from arcring.tasks.values import some

MAX_FILES = 2_000_000
MAX_DEPTH = 32
JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(\.txt|\.gz|\.zip)?$", re.IGNORECASE)
_IGNORED = re.compile(r"\..*|__MACOSX|__pycache__|.*(~|\.bak|\.orig|\.tmp|\.swp)", re.IGNORECASE | re.DOTALL)

Parts = tuple[str, ...]


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The file as messages name it."""
    path: PurePosixPath
    """Its path inside the source."""
    open: Callable[[], IO[bytes]]
    file: Path
    """What holds it on the disk: the file itself, or its archive."""

    @property
    def stem(self) -> str:
        return without_suffix(self.path.name)


def without_suffix(name: str) -> str:
    stem, removed = JSON_SUFFIX.subn("", name)
    return stem if removed else re.sub(r"(\.txt)?(\.gz)?$", "", name, flags=re.IGNORECASE)


def file_entry(path: Path, folder: str = "") -> SourceFile:
    opener = partial(_open_zipped_file, path) if _is_zipped_file(path) else lambda: path.open("rb")
    return SourceFile(str(path), PurePosixPath(folder, path.name), opener, path)


def named_entry(path: Path) -> SourceFile:
    """The file that a user names, which may be inside an archive."""
    archive, member = _locate(path)
    if not member:
        return file_entry(path)
    return SourceFile(str(path), PurePosixPath(path.name), partial(_open_zipped_file, archive, member), archive)


def files_beside(path: Path) -> list[Path]:
    archive, member = _locate(path)
    if member:
        return [archive.joinpath(*parts) for parts in _member_paths(archive) if parts[:-1] == member[:-1]]
    with reading(str(path.parent)):
        return [other for other in sorted(path.parent.iterdir()) if not other.is_dir()]


def archive_around(path: Path) -> Path | None:
    """The zip archive that `path` leads into, if any."""
    if os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a long name)
        return None
    file = next(filter(os.path.isfile, path.parents), None)
    return file if file and starts_with(file, ZIP_MAGIC) else None


def _locate(path: Path) -> tuple[Path, Parts]:
    """What is on the disk, and the path inside it."""
    archive = archive_around(path)
    if archive is None:
        return path, ()
    wanted, members = path.relative_to(archive).parts, _member_paths(archive)
    if any(parts[: len(wanted)] == wanted for parts in members):
        return archive, wanted
    found = [depth for depth in range(len(wanted)) if any(parts[:depth] == wanted[:depth] for parts in members)]
    depth = max(found, default=0)
    near = sorted({"/".join(parts[: depth + 1]) for parts in members if parts[:depth] == wanted[:depth]})
    raise UserError(f"{path}: there is no such file or folder. {archive} holds {some(near, 10) or 'nothing'}.")


def _member_paths(path: Path) -> list[Parts]:
    with _open_archive(path) as archive:
        return [parts for parts, _ in _members(archive, [])]


def _is_zipped_file(path: Path) -> bool:
    """X.json.zip with one file in it, as Kaggle serves single files, stands for that file."""
    if not path.name.lower().endswith(".json.zip") or not starts_with(path, ZIP_MAGIC):
        return False
    return len(_member_paths(path)) == 1


def _open_zipped_file(path: Path, member: Parts = ()) -> IO[bytes]:
    # An open member keeps the file open after its archive is closed.
    with _open_archive(path) as archive:
        parts, info = next(found for found in _members(archive, []) if member in ((), found[0]))
        return _member(archive, info, "/".join((str(path), *parts)))


def starts_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    """Whether `path` is a regular file that starts with `magic`. A pipe, which reads only once, is not opened."""
    with reading(str(path)):
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return stream.read(16).startswith(magic)


def is_same_file(first: Path, second: Path) -> bool:
    """Whether both exist and are one file, by any link."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def is_container(path: Path) -> bool:
    archive, member = _locate(path)
    if member:
        return member not in _member_paths(archive)
    return not _is_zipped_file(path) if starts_with(path, ZIP_MAGIC) else path.is_dir()


def listings(path: Path, passed_over: list[str]) -> Iterator[list[SourceFile]]:
    """The files of each folder and archive under `path`. Hidden files and backups go to `passed_over` unread."""
    files, (file, member) = 0, _locate(path)
    for entries in _folder(path, (), set(), passed_over) if path.is_dir() else _archive(file, (), passed_over, member):
        files += len(entries)
        if files > MAX_FILES:
            raise UserError(f"{path}: holds over {MAX_FILES:,} files, which is the limit. Name a folder inside it.")
        yield entries


def _folder(path: Path, inside: Parts, seen: set[Path], passed_over: list[str]) -> Iterator[list[SourceFile]]:
    if len(inside) > MAX_DEPTH:
        raise UserError(f"{path}: folders are nested over {MAX_DEPTH} deep, which is the limit. Name a deeper one.")
    if path.resolve() in seen:
        passed_over.append(f"{'/'.join(inside)} (a folder already read)")
        return
    seen.add(path.resolve())
    entries, nested = [], []
    with reading(str(path)):
        for child in sorted(path.iterdir()):
            # A dangling link is kept, so that reading it says what is wrong.
            if _IGNORED.fullmatch(child.name) or (child.exists() and not (child.is_dir() or child.is_file())):
                passed_over.append("/".join((*inside, child.name)))
            elif child.is_dir():
                nested.append(_folder(child, (*inside, child.name), seen, passed_over))
            elif child.suffix.lower() == ".zip" and not _is_zipped_file(child):
                nested.append(_archive(child, inside, passed_over))
            else:
                entries.append(file_entry(child, "/".join(inside)))
    yield entries
    for listing in nested:
        yield from listing


def _archive(path: Path, inside: Parts, passed_over: list[str], folder: Parts = ()) -> Iterator[list[SourceFile]]:
    """The files of an archive, or of one `folder` in it."""
    with _open_archive(path) as archive:
        members = _members(archive, passed_over, folder)
        # Zipping a folder puts its name before every path. Drop it, so the families match the folder's.
        one_folder = len({parts[0] for parts, _ in members}) == 1 and all(len(parts) > 1 for parts, _ in members)
        top = len(folder) or int(one_folder)
        entries = []
        for parts, info in members:
            name = "/".join((str(path), *parts))
            opener = partial(_member, archive, info, name)
            entries.append(SourceFile(name, PurePosixPath(*inside, *parts[top:]), opener, path))
        yield entries


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with contextlib.ExitStack() as stack:
        with reading(str(path)), _supported(str(path)):
            archive = stack.enter_context(zipfile.ZipFile(path))
            check_ratio(str(path), sum(info.file_size for info in archive.infolist()), path.stat().st_size)
        yield archive


def _members(
    archive: zipfile.ZipFile, passed_over: list[str], folder: Parts = ()
) -> list[tuple[Parts, zipfile.ZipInfo]]:
    members = []
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")
        parts = tuple(part for part in name.split("/") if part not in ("", ".", ".."))
        if name.endswith("/") or not parts or parts[: len(folder)] != folder:
            continue
        if any(_IGNORED.fullmatch(part) for part in parts):
            passed_over.append("/".join(parts))
        else:
            members.append((parts, info))
    return sorted(members, key=lambda member: member[0])


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str) -> IO[bytes]:
    if info.flag_bits & 1:
        raise UserError(f"{name}: the archive has a password. Unpack it and give the folder.")
    with _supported(name):
        return archive.open(info)


@contextlib.contextmanager
def _supported(name: str) -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        raise UserError(f"{name}: the archive cannot be read ({error}). Unpack it and give the folder.") from None
