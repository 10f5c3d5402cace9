"""The packed store: one file that every rank maps into memory, so that the machine holds one copy of the data.

header: MAGIC, format (uint32), CRC-32 of the footer (uint32), start and length of the footer (uint64 each)
cells: a byte each
index: the arrays of `task.ALL_COLUMNS`, each at a multiple of 8
footer: JSON that places the arrays, with the index's CRC-32 and the fingerprint
"""

import json
import mmap
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from arcring.errors import UserError
from arcring.outputs import write_outputs
from arcring.tasks.documents import reading, starts_with
from arcring.tasks.hashing import set_fingerprint
from arcring.tasks.task import ALL_COLUMNS, RECOLOURED, Task, TaskSet, index_tasks

FORMAT = 1
MAGIC = b"\x89ARCPACK"
_HEADER = struct.Struct("<8sIIQQ")


def is_pack(path: Path) -> bool:
    return starts_with(path, MAGIC)


def write_pack(path: Path, tasks: Iterable[Task]) -> None:
    """Write `tasks` as they arrive. A reader finds the old pack or the new one, never a part."""

    def write(temporary: Path) -> None:
        with temporary.open("wb") as file:
            _write(file, tasks)

    write_outputs({path: write})


def _write(file: BinaryIO, tasks: Iterable[Task]) -> None:
    file.write(bytes(_HEADER.size))
    columns = index_tasks(tasks, file)
    cells = file.tell() - _HEADER.size
    places, checksum = {}, 0
    for name in ALL_COLUMNS:
        padding = bytes(-file.tell() % 8)
        places[name] = [file.tell() + len(padding), columns[name].size]
        for content in (padding, columns[name].tobytes()):
            file.write(content)
            checksum = zlib.crc32(content, checksum)
    fingerprint = set_fingerprint(columns["digests"])
    footer = json.dumps(
        {"cells": cells, "arrays": places, "index_crc32": checksum, "fingerprint": fingerprint}
    ).encode()
    header = _HEADER.pack(MAGIC, FORMAT, zlib.crc32(footer), file.tell(), len(footer))
    file.write(footer)
    file.seek(0)
    file.write(header)


def open_pack(path: Path) -> TaskSet:
    """Map a pack, checking its length and its index. Each pair is checked when it is read."""
    with reading(str(path)), path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if len(content) < _HEADER.size:
        raise _damaged(path, "it ends inside its header")
    _, version, checksum, start, length = _HEADER.unpack_from(content)
    if version > FORMAT:
        raise UserError(
            f"{path}: the pack has format {version}, and this arcring reads up to {FORMAT}. "
            "Upgrade arcring, or pack the source again."
        )
    if start + length != len(content):
        raise _damaged(path, f"it has {len(content):,} bytes and should have {start + length:,}")
    if version < 1 or zlib.crc32(content[start:]) != checksum:
        raise _damaged(path, "its header and footer disagree")
    try:
        footer = json.loads(bytes(content[start:]))
        if zlib.crc32(content[_HEADER.size + footer["cells"] : start]) != footer["index_crc32"]:
            raise _damaged(path, "its index fails the checksum")
        columns = {}
        for name, (dtype, row) in ALL_COLUMNS.items():
            if name != RECOLOURED or name in footer["arrays"]:
                offset, items = footer["arrays"][name]
                columns[name] = np.frombuffer(content, dtype, items, offset).reshape(-1, *row)
        cells = np.frombuffer(content, np.uint8, footer["cells"], _HEADER.size)
        return TaskSet(cells, columns, str(path), footer["fingerprint"])
    except (KeyError, TypeError, ValueError):
        raise _damaged(path, "its footer does not describe it") from None


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path}: the pack is damaged or cut short: {cause}. Copy it or pack the source again.")
