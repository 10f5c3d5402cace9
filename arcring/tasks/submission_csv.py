"""Kaggle 2020's submission: rows such as `007bbfb7_0,|12|34| |00|00|`, under the header `output_id,output`."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from arcring.errors import UserError
from arcring.tasks.attempts import Collector
from arcring.tasks.values import count, describe, plain_key

_FORM = "a row is TASK_0,|12|34| |56|78| under the header output_id,output"
_LINES_TO_THE_HEADER = 20
_OUTPUT_ID = re.compile(r"(.+)_([0-9]{1,9})")


def parse_csv(lines: Iterator[tuple[int, str]], name: str, collector: Collector) -> None:
    tasks: dict[str, dict[int, list[Any]]] = defaultdict(dict)
    for place, output_id, output in _rows(lines, name):
        if not (match := _OUTPUT_ID.fullmatch(output_id)) or "\ufffd" in output_id:
            raise UserError(f"{place}: the output_id is {describe(output_id)}, but {_FORM}, in UTF-8.")
        answers, index = tasks[match[1]], int(match[2])
        if index in answers:
            raise UserError(f"{place}: {output_id!r} has a row already. Remove one.")
        answers[index] = [_grid(attempt) for attempt in output.split()] or [[]]
    if not tasks:
        raise UserError(f"{name}: holds no answers, but {_FORM}.")
    for task_id, answers in tasks.items():
        collector.add(task_id, answers, f"{name}: task {task_id!r}")


def _grid(text: str) -> Any:
    if not re.fullmatch(r"\|?[0-9][0-9|]*", text):
        return text
    return [list(map(int, row)) for row in text.strip("|").split("|")]


def _rows(lines: Iterator[tuple[int, str]], name: str) -> Iterator[tuple[str, str, str]]:
    """The place, output_id and output of each row."""
    head = list(itertools.islice(lines, _LINES_TO_THE_HEADER))
    start, delimiter, header = _header(head, name)
    columns = [header.index("outputid"), header.index("output")]
    for number, line in itertools.chain(head[start:], lines):
        place = f"{name}: line {number}"
        cells = _cells(line, delimiter, place)
        if not any(cells) or list(map(plain_key, cells)) == header:
            continue
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise UserError(f"{place} has {count(len(cells), 'column')}, but {_FORM}.")
        yield place, cells[columns[0]], cells[columns[1]]


def _header(head: list[tuple[int, str]], name: str) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the delimiter, and the columns' names. The header may be missing."""
    for (index, (number, line)), delimiter in itertools.product(enumerate(head), ",;\t"):
        cells = _cells(line, delimiter, f"{name}: line {number}")
        if {"outputid", "output"} <= set(names := list(map(plain_key, cells))):
            return index + 1, delimiter, names
        if len(cells) == 2 and _OUTPUT_ID.fullmatch(cells[0]) and cells[1][:1] in ("|", ""):
            return index, delimiter, ["outputid", "output"]
    raise UserError(f"{name}: has no columns output_id and output. In a CSV submission, {_FORM}.")


def _cells(line: str, delimiter: str, place: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise UserError(f"{place} is not CSV ({error}): {_FORM}.") from None
