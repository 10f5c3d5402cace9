"""Parquet files with a task in each row, as Hugging Face stores them. They need the `parquet` extra."""

import json
from collections.abc import Iterator
from typing import IO, Any

from arcring.errors import UserError
from arcring.tasks import formats
from arcring.tasks.documents import check_ratio
from arcring.tasks.task import Task
from arcring.tasks.values import plain_key, some

_ROWS_AT_ONCE = 16
_TASK_COLUMNS = {"train", "examples", "fewshots", "data", "task"}


def parse_parquet(stream: IO[bytes], name: str, extra: formats.ExtraPairs) -> Iterator[Task]:
    for number, row in enumerate(_rows(stream, name)):
        place = f"{name}: row {number}"
        record = formats.with_id(formats.unwrap({key: _plain(cell) for key, cell in row.items()}))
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
            if plain_key(column.name) in formats.RECORD_KEYS or "input" in str(column.type).lower()
        ]
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{name}: the Parquet file is damaged or cut short ({some([cause])}). Copy it again.") from None


def _plain(cell: Any) -> Any:
    """Pairs as a list of objects. A cell may also hold them as JSON text, or as a list of inputs and one of outputs."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    if not isinstance(cell, dict):
        return cell
    lists = [member for member in cell.values() if isinstance(member, list)]
    if "input" in map(plain_key, cell) and len(lists) == len(cell) and len(set(map(len, lists))) == 1:
        return [dict(zip(cell, pair, strict=True)) for pair in zip(*lists, strict=True)]
    return {key: _plain(member) for key, member in cell.items()}
