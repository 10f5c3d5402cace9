"""Parquet files with a task in each row, as Hugging Face stores them. They need the `parquet` extra."""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import IO, Any

from arcring.errors import UserError
from arcring.tasks import formats
from arcring.tasks.documents import check_ratio
from arcring.tasks.task import Task
from arcring.tasks.values import plain_key, some

_ROWS_AT_ONCE = 16
_TASK_COLUMNS = {"train", "examples", "fewshots", "data", "task", "traininput", "traininputs"}
_GRID_COLUMN = re.compile(r"(train|test)(input|output)s?")


def parse_parquet(stream: IO[bytes], name: str, extra: formats.ExtraPairs) -> Iterator[Task]:
    for number, row in enumerate(_rows(stream, name)):
        place = f"{name}: row {number}"
        record = formats.with_id(formats.unwrap(_with_pairs({key: _plain(cell) for key, cell in row.items()})))
        yield formats.parse_task(record, formats.own_id(record, place), place, extra)


class NoTaskColumns(UserError):
    """A sound Parquet file that holds something else."""


def _rows(stream: IO[bytes], name: str) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise UserError(
            f"{name}: reading Parquet needs pyarrow. Install the extra: pip install 'arcring[parquet]'."
        ) from None
    try:
        file = ParquetFile(stream, page_checksum_verification=True)
        names = file.schema_arrow.names
        if not (file.metadata.num_rows and _TASK_COLUMNS & set(map(plain_key, names))):
            found = f"the columns {some(names, 10)}" if file.metadata.num_rows else "no rows"
            raise NoTaskColumns(f"{name} has {found}. A row should be a task, with the columns train and test.")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_ratio(name, values, stream.seek(0, 2))
        # Pictures and prompts, which may be far larger than the tasks, are left on the disk.
        wanted = [
            column.name
            for column in file.schema_arrow
            if plain_key(column.name) in formats.RECORD_KEYS
            or _GRID_COLUMN.fullmatch(plain_key(column.name))
            or "input" in str(column.type).lower()
        ]
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{name}: the Parquet file is damaged or cut short ({some([cause])}). Copy it again.") from None


def _with_pairs(row: dict[str, Any]) -> dict[str, Any]:
    """Columns such as `test_inputs` and `test_outputs` become `test`, unless the row has that too."""
    splits: dict[str, dict[str, Any]] = {}
    for key, cell in row.items():
        if (match := _GRID_COLUMN.fullmatch(plain_key(key))) and isinstance(cell, list):
            splits.setdefault(match[1], {})[match[2]] = cell
    return row | {name: _pairs(sides) for name, sides in splits.items() if name not in map(plain_key, row)}


def _pairs(sides: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """From the inputs and the outputs. Each is a list of grids, or the grid of the only pair."""
    lists = [[side] if _depth(side) == 2 else side for side in sides.values()]
    return [dict(zip(sides, pair, strict=True)) for pair in zip_longest(*lists)]


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list) and value else 0


def _plain(cell: Any) -> Any:
    """Pairs as a list of objects. A cell may also hold them as JSON text, or as a list of inputs and one of outputs."""
    if isinstance(cell, str | bytes) and cell.lstrip()[:1] in ("[", "{", b"[", b"{"):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    if not isinstance(cell, dict):
        return cell
    if "input" in map(plain_key, cell) and all(isinstance(member, list | None) for member in cell.values()):
        return _pairs({key: member or [] for key, member in cell.items()})
    return {key: _plain(member) for key, member in cell.items()}
