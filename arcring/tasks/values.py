"""Checks of single JSON values: grids, objects and lists. A `place` is the file and the path to the value in it."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from arcring.errors import UserError
from arcring.tasks.task import Grid

MAX_SIDE = 1024
_COLOURS = bytes(range(10))
_SPELLINGS = {*range(10), *"0123456789"}


def parse_grid(value: Any, place: str) -> Grid:
    rows = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(rows, list | tuple):
        raise UserError(f"{place} is {describe(rows)}, but a grid is a list of rows, such as [[0, 1], [2, 3]].")
    cells = _plain_cells(rows)
    if cells is None:
        cells = _checked_cells(rows, place)
    return np.frombuffer(cells, np.uint8).reshape(len(rows), -1)


def _plain_cells(rows: Sequence[Any]) -> bytes | None:
    """The cells of a valid grid of ints, or None. This is the fast path, with no Python loop over cells."""
    if set(map(type, rows)) != {list} or len(set(map(len, rows))) != 1 or max(len(rows), len(rows[0])) > MAX_SIDE:
        return None
    if set(map(type, itertools.chain.from_iterable(rows))) != {int}:
        return None
    try:
        cells = b"".join(map(bytes, rows))
    except ValueError:
        return None
    return None if cells.translate(None, _COLOURS) else cells


def _checked_cells(rows: Sequence[Any], place: str) -> bytes:
    if not rows:
        raise UserError(f"{place} is an empty grid. A grid needs at least one cell.")
    cells = bytearray()
    for number, row in enumerate(rows):
        here = f"{place} row {number}"
        if not is_list(row):
            raise UserError(f"{here} is {describe(row)}, not a list of cells. A grid of one row is [[0, 1, 2]].")
        if len(row) != len(rows[0]):
            raise UserError(f"{here} has {count(len(row), 'cell')}, but the rows above have {len(rows[0])}.")
        if len(row) == 0:
            raise UserError(f"{here} is empty. A grid needs at least one cell.")
        if max(len(rows), len(row)) > MAX_SIDE:
            raise UserError(f"{place} is {len(rows)}x{len(row)}, over the limit of {MAX_SIDE} cells a side.")
        for column, cell in enumerate(row):
            if not _is_colour(cell):
                raise UserError(f"{here}, column {column} is {describe(cell)}, but a colour is a number from 0 to 9.")
        cells.extend(map(int, row))
    return bytes(cells)


def _is_colour(cell: Any) -> bool:
    """3, 3.0 and "3" are colours, but 3.5 and true are not."""
    return type(cell) is not bool and isinstance(cell, int | float | str | np.number) and cell in _SPELLINGS


def parse_fields(value: Any, place: str, expected: str) -> dict[str, Any]:
    """An object's members under their `plain_key`. `expected` says what belongs at this place."""
    if not isinstance(value, Mapping):
        raise UserError(f"{place} is {describe(value)}, but {expected}.")
    fields: dict[str, Any] = {}
    for key, member in value.items():
        name = plain_key(key)
        if name in fields:
            raise UserError(f"{place} has the key {name!r} twice, in different spellings. Remove one.")
        fields[name] = member
    return fields


def parse_list(value: Any, place: str, items: str) -> Sequence[Any]:
    if not is_list(value):
        raise UserError(f"{place} is {describe(value)}, but should be a list of {items}.")
    return value


def plain_key(key: object) -> str:
    """A key without its letter case and separators: `Attempt 1` and `attempt_1` are both `attempt1`."""
    return str(key).strip().lower().replace("_", "").replace("-", "").replace(" ", "")


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) > 0


def describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return "an object"
    if is_list(value):
        return "a list"
    text = json.dumps(value) if value is None or isinstance(value, str | bool) else str(value)
    return ("the text " if isinstance(value, str) else "") + shorten(text)


def outline(value: Any) -> str:
    """As `describe`, with an object's keys and a list's first item."""
    if isinstance(value, Mapping) and value:
        return f"an object with {names_of('key', list(value))}"
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return f"a list that begins with {outline(value[0])}"
    return describe(value)


def names_of(noun: str, names: Sequence[Any]) -> str:
    return f"the {noun}{'s' * (len(names) != 1)} {some([shorten(repr(name)) for name in names], 8)}"


def shorten(text: str) -> str:
    return text if len(text) <= 40 else text[:37] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 5) -> str:
    """The first few of `names`, for a message."""
    return printable(", ".join(names[:shown])) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a name from a file cannot control the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
