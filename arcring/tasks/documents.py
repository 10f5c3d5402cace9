"""From the bytes of one file to JSON values, whatever its compression, encoding and line ends."""

import contextlib
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from arcring.errors import UserError

MAX_DOCUMENT = 256 << 20  # characters of one JSON value: a whole file, or a line of JSON Lines
MAX_RATIO = 500  # of unpacked to packed bytes, beyond FREE_BYTES
FREE_BYTES = 4 << 20
GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
PARQUET_MAGIC = b"PAR1"
_CSV_SUBMISSION = re.compile(r'output[_ -]?id\b|_\d+[" ]*[,;\t][" ]*\|\d', re.IGNORECASE)
_BLANK = " \t\r\n\ufeff"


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
