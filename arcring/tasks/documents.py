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
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from arcring.errors import UserError
from arcring.tasks.values import names_of, outline, shorten, some

MAX_FILES = 2_000_000
MAX_DEPTH = 32
# The next three limit one JSON value, which is a whole file or a line of JSON Lines. Tiny grids take far more memory
# than their text, so lists and objects are limited too. Grids of 10x10 or more reach the limit on characters first.
MAX_CHARACTERS = 256 << 20
MAX_LISTS = 16_000_000
MAX_OBJECTS = 1_000_000
MAX_RATIO = 500  # An archive may unpack to this many times its size, plus FREE_BYTES.
FREE_BYTES = 4 << 20
JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(\.txt|\.gz|\.zip)?$", re.IGNORECASE)

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_IGNORED = re.compile(r"\..*|__MACOSX|__pycache__|.*(~|\.bak|\.orig|\.tmp|\.swp)", re.IGNORECASE | re.DOTALL)
_JSON_START = re.compile(r"[\s\ufeff]*(\{|\[(?![A-Za-z])|$)")
_BLANK = " \t\r\n\ufeff"
_SPLIT_IT = "Split it into several files, or write JSON Lines with a task on each line."


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The file as messages name it."""
    path: PurePosixPath
    """Its path inside the source."""
    opener: Callable[[], Any]
    file: Path
    """The file itself on the disk, or the archive that it is in."""

    @property
    def stem(self) -> str:
        return without_suffix(self.path.name)

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        with reading(self.name), self.opener() as stream:
            yield stream


def without_suffix(name: str) -> str:
    stem, removed = JSON_SUFFIX.subn("", name)
    return stem if removed else re.sub(r"(\.txt)?(\.gz)?$", "", name, flags=re.IGNORECASE)


def named_file(path: Path) -> SourceFile | None:
    """The one file that `path` names, or None if it names a folder or an archive of several."""
    if archive_around(path):
        exact = (member for member in _members(path, []) if not member.path.parts)
        return next((replace(member, path=PurePosixPath(path.name)) for member in exact), None)
    if (starts_with(path, _ZIP_MAGIC) and not _is_zipped_file(path)) or path.is_dir():
        return None
    return _disk_file(path)


def files_beside(path: Path) -> list[SourceFile]:
    if archive_around(path):
        return [member for member in _members(path.parent, []) if len(member.path.parts) == 1]
    with reading(str(path.parent)):
        return [_disk_file(other) for other in sorted(path.parent.iterdir()) if not other.is_dir()]


def listings(path: Path, passed_over: list[str]) -> Iterator[list[SourceFile]]:
    """The files of each folder and archive under `path`. Hidden files and backups go to `passed_over` unread."""
    files = 0
    for entries in _folder(path, (), set(), passed_over) if path.is_dir() else _archive(path, (), passed_over):
        files += len(entries)
        if files > MAX_FILES:
            raise UserError(f"{path}: holds over {MAX_FILES:,} files, which is the limit. Name a folder inside it.")
        yield entries


def archive_around(path: Path) -> Path | None:
    """The zip archive that `path` leads into, if any."""
    if os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a long name)
        return None
    file = next(filter(os.path.isfile, path.parents), None)
    return file if file and starts_with(file, _ZIP_MAGIC) else None


def starts_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    """Whether `path` is a regular file that starts with `magic`. It never uses up a pipe's data."""
    with reading(str(path)):
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return stream.read(16).startswith(magic)


def _disk_file(path: Path, folders: tuple[str, ...] = ()) -> SourceFile:
    def opener() -> Any:
        return _members(path, [])[0].opener() if _is_zipped_file(path) else path.open("rb")

    return SourceFile(str(path), PurePosixPath(*folders, path.name), opener, path)


def _is_zipped_file(path: Path) -> bool:
    """X.json.zip with one file in it, as Kaggle serves single files, stands for that file."""
    return path.name.lower().endswith(".json.zip") and starts_with(path, _ZIP_MAGIC) and len(_members(path, [])) == 1


def _folder(path: Path, inside: tuple[str, ...], seen: set[Path], passed_over: list[str]) -> Iterator[list[SourceFile]]:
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
                entries.append(_disk_file(child, inside))
    yield entries
    for listing in nested:
        yield from listing


def _archive(path: Path, inside: tuple[str, ...], passed_over: list[str]) -> Iterator[list[SourceFile]]:
    members = _members(path, passed_over)
    # Zipping a folder puts its name before every path. Drop it, so the families match the folder's.
    tops = {member.path.parts[:-1][:1] for member in members}
    dropped = 1 if len(tops) == 1 and tops != {()} and not archive_around(path) else 0
    yield [replace(member, path=PurePosixPath(*inside, *member.path.parts[dropped:])) for member in members]


def _members(path: Path, passed_over: list[str]) -> list[SourceFile]:
    """The files of an archive, or those under a path that leads into one. Their paths are relative to `path`."""
    file = archive_around(path) or path
    wanted = path.relative_to(file).parts
    with reading(str(file)), _supported(str(file)):
        archive = zipfile.ZipFile(file)  # It is closed when nothing refers to its members any more.
        check_ratio(str(file), sum(info.file_size for info in archive.infolist()), file.stat().st_size)
    members = []
    for info in archive.infolist():
        stored = info.filename.replace("\\", "/")
        parts = tuple(part for part in stored.split("/") if part not in ("", ".", ".."))
        if stored.endswith("/") or not parts or parts[: len(wanted)] != wanted:
            continue
        if any(_IGNORED.fullmatch(part) for part in parts):
            passed_over.append("/".join(parts))
        else:
            name = "/".join((str(file), *parts))
            opener = partial(_open_member, archive, info, name)
            members.append(SourceFile(name, PurePosixPath(*parts[len(wanted) :]), opener, file))
    if wanted and not members:
        held = some(sorted(archive.namelist()), 10) or "nothing"
        raise UserError(f"{path}: there is no such file or folder. {file} holds {held}.")
    return sorted(members, key=lambda member: member.path.parts)


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str) -> IO[bytes]:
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
    """Turn what a missing, unreadable, damaged or oversized file raises into a message."""
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name}: the archive is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"{name}: cannot be read ({cause}). Check the path and its permissions.") from None
    except MemoryError:
        raise UserError(f"{name}: there is not enough memory to read it. {_SPLIT_IT}") from None


def check_ratio(name: str, unpacked: int, packed: int) -> None:
    if unpacked > FREE_BYTES + MAX_RATIO * packed:
        raise UserError(
            f"{name}: unpacks to over {MAX_RATIO} times its size, which is the limit for an archive. "
            "If you trust it, unpack it and give the result."
        )


class Text:
    """The text of an open file, whatever its compression, encoding and line ends. It can be read only once."""

    def __init__(self, stream: io.BufferedReader, name: str) -> None:
        self._packed = stream
        self._unpacked = gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
        head = self._unpacked.peek(4096)[:4096]
        encoding = json.detect_encoding(head)
        self.name, self.head = name, head.decode(encoding, errors="replace")
        self.is_json = bool(_JSON_START.match(self.head))
        # Undecodable bytes are harmless in a field that is ignored. In an id or a grid they are refused later.
        self._text = io.TextIOWrapper(self._unpacked, encoding, errors="replace")

    def lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers."""
        for number, line in enumerate(iter(partial(self._text.readline, MAX_CHARACTERS + 1), ""), 1):
            self._check_length(len(line))
            if line.strip(_BLANK):
                yield number, line.lstrip("\ufeff")  # Files joined with `cat` keep each one's byte-order mark.

    def values(self, expected: str) -> Iterator[tuple[int, Any]]:
        """The one value of a JSON file, or each value of a JSON Lines file, with the number of its first line."""
        lines = self.lines()
        number, line = next(lines, (0, ""))
        if not line:
            raise UserError(f"{self.name}: the file is empty. Copy it again, or remove it.")
        try:
            first = self._decode(line)
        except json.JSONDecodeError as error:
            if not self.is_json:
                raise self.refusal(expected) from None
            if error.pos >= len(line.rstrip()):  # The value goes on in the next lines.
                while part := self._text.read(1 << 20):
                    line += part
                    self._check_length(len(line))
            yield number, self._parse(line, number)
            return
        yield number, first
        for number, line in lines:
            yield number, self._parse(line, number)

    def only_value(self, expected: str) -> Any:
        values = self.values(expected)
        _, first = next(values)
        if next(values, None):
            raise UserError(f"{self.name}: holds JSON Lines that begin with {outline(first)}, but {expected}.")
        return first

    def refusal(self, expected: str) -> UserError:
        """The error for a file that is in no format that is read. It says what the file holds instead."""
        head, line = self.head, re.split("[\r\n]", self.head.lstrip(_BLANK))[0]
        if head.startswith("version https://git-lfs"):
            return UserError(f"{self.name}: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if head[257:262] == "ustar" or head.startswith(("PK\x03", "BZh", "\ufffd7zXZ", "7z\ufffd", "(\ufffd/\ufffd")):
            return UserError(f"{self.name}: this kind of archive is not read here. Unpack it and give the result.")
        if head.startswith(("PAR1", "ARROW1", "\ufffd" * 4)):
            found = "an Arrow or Parquet table"
        elif "\0" in head:
            found = "binary data"
        elif self.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            found = "a table with " + names_of("column", [cell.strip('" ') for cell in re.split("[,;\t]", line)])
        else:
            found = f"text that begins with {shorten(repr(line))} and is not JSON"
        return UserError(f"{self.name}: holds {found}, but {expected}.")

    def _check_length(self, length: int) -> None:
        if self._unpacked is not self._packed and self._packed.seekable():
            check_ratio(self.name, self._unpacked.tell(), self._packed.tell())
        if length > MAX_CHARACTERS:
            raise UserError(f"{self.name}: one JSON value is over the limit of {MAX_CHARACTERS >> 20} MiB. {_SPLIT_IT}")

    def _parse(self, text: str, first_line: int) -> Any:
        text = text.rstrip(_BLANK)
        try:
            return self._decode(text)
        except json.JSONDecodeError as error:
            place = f"{self.name}: line {first_line + error.lineno - 1}, column {error.colno}"
            if error.pos >= len(text) or error.msg.startswith("Unterminated string"):
                raise UserError(f"{place}: the JSON is cut short. Copy or write the file again.") from None
            found = text[error.pos : error.pos + 20].split("\n")[0]
            raise UserError(f"{place}: not valid JSON at {found!r}: {error.msg.removesuffix(' at')}.") from None

    def _decode(self, text: str) -> Any:
        if text.count("[") > MAX_LISTS or text.count("{") > MAX_OBJECTS:
            raise UserError(
                f"{self.name}: one JSON value is over the limit of {MAX_LISTS:,} lists or {MAX_OBJECTS:,} objects, "
                f"and would take gigabytes of memory. {_SPLIT_IT}"
            )
        try:
            return json.loads(text, object_pairs_hook=self._unique)
        except json.JSONDecodeError:
            raise
        except RecursionError:
            raise UserError(f"{self.name}: the JSON is nested hundreds of levels deep. A task needs five.") from None
        except ValueError:
            raise UserError(f"{self.name}: holds a number with thousands of digits. Correct the file.") from None

    def _unique(self, members: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(members)
        if len(value) < len(members):
            key = Counter(key for key, _ in members).most_common(1)[0][0]
            raise UserError(f"{self.name}: one object has the id or key {key!r} twice. Remove or rename one.")
        return value
