"""From a path to JSON values, through folders and archives. A path may lead into an archive, as in `x.zip/a.json`."""

import contextlib
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from arcring.errors import UserError
from arcring.tasks.values import some

MAX_FILES = 2_000_000
MAX_DEPTH = 32
JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(\.txt|\.gz|\.zip)?$", re.IGNORECASE)
_IGNORED = re.compile(r"\..*|__MACOSX|__pycache__|.*(~|\.bak|\.orig|\.tmp|\.swp)", re.IGNORECASE | re.DOTALL)

Parts = tuple[str, ...]

MAX_DOCUMENT = 256 << 20  # characters of one JSON value: a whole file, or a line of JSON Lines
MAX_RATIO = 500  # of unpacked to packed bytes, beyond FREE_BYTES
FREE_BYTES = 4 << 20
GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
PARQUET_MAGIC = b"PAR1"
_CSV_SUBMISSION = re.compile(r'output[_ -]?id\b|_\d+[" ]*[,;\t][" ]*\|\d', re.IGNORECASE)
_BLANK = " \t\r\n\ufeff"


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


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what a missing, unreadable or damaged file raises into a message."""
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name}: the archive is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(
            f"{name}: cannot be read ({error.strerror or error}). Check the path and its permissions."
        ) from None


def check_ratio(name: str, unpacked: int, packed: int) -> None:
    if unpacked > FREE_BYTES + MAX_RATIO * packed:
        raise UserError(
            f"{name}: unpacks to over {MAX_RATIO} times its size, which is the limit for an archive. "
            "If you trust it, unpack it and give the result."
        )


class _Unpacked(io.RawIOBase):
    """A gzip stream that raises as soon as it exceeds MAX_RATIO."""

    def __init__(self, packed: IO[bytes], name: str) -> None:
        self._packed, self._name, self._stream = packed, name, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer)
        if self._packed.seekable():
            check_ratio(self._name, self._stream.tell(), self._packed.tell())
        return size


def open_text(stream: IO[bytes], name: str) -> tuple[IO[str], str]:
    """The text in `stream`, and its first characters."""
    buffered: Any = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)
    if buffered.peek(2).startswith(GZIP_MAGIC):
        buffered = io.BufferedReader(_Unpacked(buffered, name), 1 << 16)
    head = buffered.peek(512)[:4096]
    encoding = json.detect_encoding(head)
    # Undecodable bytes are harmless in a field that is ignored. In an id or a grid they are refused later.
    return io.TextIOWrapper(buffered, encoding, errors="replace"), head.decode(encoding, errors="replace")


def read_documents(stream: IO[bytes], name: str) -> Iterator[tuple[int, Any]]:
    """The one value of a JSON file, or each value of a JSON Lines file, with the number of its first line."""
    with reading(name):
        text, head = open_text(stream, name)
        if is_csv_submission(head):
            raise UserError(f"{name}: this is a submission in CSV. Give it to `arcring score`, with its --tasks.")
        yield from parse_documents(text, head, name)


def parse_documents(text: IO[str], head: str, name: str) -> Iterator[tuple[int, Any]]:
    with reading(name):
        _refuse_other_formats(head, name)
        lines = read_lines(text, name)
        number, line = next(lines, (0, ""))
        if not line:
            raise UserError(f"{name}: the file is empty. Copy it again, or remove it.")
        try:
            first = _decode(line, name)
        except json.JSONDecodeError as error:
            if error.pos >= len(line.rstrip()):  # The value goes on past this line.
                line += _rest(text, MAX_DOCUMENT - len(line), name)
            yield number, _parse(line, name, number)
            return
        yield number, first
        for number, line in lines:
            yield number, _parse(line, name, number)


def only_document(documents: Iterator[tuple[int, Any]], name: str) -> Any:
    _, value = next(documents)
    for line, _ in documents:
        raise UserError(f"{name}: line {line} starts a second JSON value, but this file should hold one object.")
    return value


def is_csv_submission(head: str) -> bool:
    """Whether a file's first characters have the header of Kaggle 2020's form, or one of its rows."""
    return not head.lstrip(_BLANK).startswith(("{", "[")) and bool(_CSV_SUBMISSION.search(head))


def _refuse_other_formats(head: str, name: str) -> None:
    if head.startswith((PARQUET_MAGIC.decode(), "ARROW1", "\ufffd" * 4)):
        raise UserError(f"{name}: this is a binary table. Only tasks are read from one, and only from plain Parquet.")
    if head.startswith("version https://git-lfs"):
        raise UserError(f"{name}: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head[257:262] == "ustar" or head.startswith(("PK\x03\x04", "BZh", "\ufffd7zXZ", "7z\ufffd", "(\ufffd/\ufffd")):
        raise UserError(f"{name}: this kind of archive is not read here. Unpack it and give the result.")


def read_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    number = 0
    while line := text.readline(MAX_DOCUMENT + 1):
        number += 1
        if len(line) > MAX_DOCUMENT:
            raise _too_large(name)
        if line.strip(_BLANK):
            yield number, line.lstrip("\ufeff")  # Files joined with `cat` keep each one's byte-order mark.


def _rest(text: IO[str], limit: int, name: str) -> str:
    parts = []
    while part := text.read(1 << 20):
        limit -= len(part)
        if limit < 0:
            raise _too_large(name)
        parts.append(part)
    return "".join(parts)


def _too_large(name: str) -> UserError:
    return UserError(
        f"{name}: one JSON value is over the limit of {MAX_DOCUMENT >> 20} MiB. "
        "Split it into several files, or write JSON Lines with a task on each line."
    )


def _parse(text: str, name: str, first_line: int) -> Any:
    text = text.rstrip(_BLANK)
    try:
        return _decode(text, name)
    except json.JSONDecodeError as error:
        place = f"{name}: line {first_line + error.lineno - 1}, column {error.colno}"
        if error.pos >= len(text) or error.msg.startswith("Unterminated string"):
            raise UserError(f"{place}: the JSON is cut short. Copy or write the file again.") from None
        found = text[error.pos : error.pos + 20].split("\n")[0]
        raise UserError(f"{place}: not valid JSON at {found!r}: {error.msg.removesuffix(' at')}.") from None


def _decode(text: str, name: str) -> Any:
    def unique(members: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(members)
        if len(value) < len(members):
            key = Counter(key for key, _ in members).most_common(1)[0][0]
            raise UserError(f"{name}: one object has the id or key {key!r} twice. Remove or rename one.")
        return value

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise UserError(f"{name}: the JSON is nested hundreds of levels deep, where a task needs five.") from None
    except ValueError:
        raise UserError(f"{name}: holds a number with thousands of digits. Correct the file.") from None
