"""From JSON values and Parquet rows to tasks: task files, Kaggle's files, RE-ARC's lists of pairs, and records."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import IO, Any

from arcring.errors import UserError
from arcring.tasks.documents import check_ratio, without_suffix
from arcring.tasks.task import Pair, Task
from arcring.tasks.values import count, is_list, outline, parse_fields, parse_grid, parse_list, plain_key, some

logger = logging.getLogger(__name__)

TASK_FORM = 'a task is {"train": [{"input": grid, "output": grid}, ...], "test": [...]}'
SOLUTIONS_FORM = "by its name this holds solutions, which are {task_id: [grid, ...]}"
_PAIR_FORM = 'a pair is {"input": grid, "output": grid}'
_PAIR_LISTS = ("train", "test", "examples")
_NAMES = ("id", "taskid", "name", "filename", "taskname")
_OTHER_KEYS = {"fewshots": "train", "question": "test"}  # ARC-AGI-2 has these keys on Hugging Face.
_RECORD_KEYS = (*_PAIR_LISTS, *_NAMES, *_OTHER_KEYS, "data", "task")

_ROWS_AT_ONCE = 16
_TASK_COLUMNS = {"train", "examples", "fewshots", "data", "task", "traininput", "traininputs"}
_GRID_COLUMN = re.compile(r"(train|test)(input|output)s?")


class NoTasks(UserError):
    """Valid JSON or Parquet that holds no task. It is an error if the user named the file, and skipped in a folder."""

    def __init__(self, message: str, label: str) -> None:
        super().__init__(message)
        self.label = label


@dataclass
class ExtraPairs:
    """Pairs under further keys of a task, such as ARC-GEN's "arc-gen": how many to read, and what was found."""

    most: int | None = None
    """How many to read from each task. None reads none, and means that the user has not chosen."""
    found: Counter[str] = field(default_factory=Counter)
    """The number of pairs under each key."""
    tasks: int = 0

    def take(self, lists: Mapping[str, Any], place: str) -> list[Pair]:
        self.tasks += bool(lists)
        pairs: list[Pair] = []
        for key, members in lists.items():
            self.found[key] += len(members)
            wanted = members[: (self.most or 0) - len(pairs)]
            pairs += [_parse_pair(pair, f"{place}: {key}[{index}]", False) for index, pair in enumerate(wanted)]
        return pairs

    def describe(self) -> str:
        keys = some([repr(key) for key in self.found])
        return f"{count(self.found.total(), 'pair')} under {keys} in {count(self.tasks, 'task')}"


def holds_pairs(value: Any, depth: int = 5) -> bool:
    """Whether `value` looks like tasks, even faulty ones. Other JSON in a folder is skipped."""
    if isinstance(value, Mapping):
        if any(_is_task_member(plain_key(key), member) for key, member in value.items()):
            return True
        value = list(value.values())
    if depth == 0 or not isinstance(value, list):
        return False
    return any(holds_pairs(item, depth - 1) for item in value if isinstance(item, dict | list))


def _is_task_member(name: str, member: Any) -> bool:
    if name in ("input", "output"):
        return is_list(member) and not _starts_with(member, str)
    if name == "train" and (member is None or (is_list(member) and len(member) == 0)):
        return True
    if name in _PAIR_LISTS and _starts_with(member, Mapping):
        # Records such as {"step": 1, "loss": 0.5} make a log, not a task.
        return not member[0] or any(plain_key(key) == "input" or is_list(item) for key, item in member[0].items())
    return name in _PAIR_LISTS and _starts_with(member, list)


def is_one_task(value: Any) -> bool:
    """Whether `value` is a single task, rather than an `{id: task}` object or a list of tasks."""
    if isinstance(value, Mapping):
        # "test" may also be the id of a task.
        return any(plain_key(key) in _PAIR_LISTS and not _is_task_object(member) for key, member in value.items())
    return not (is_list(value) and any(_is_task_object(unwrap(item)) for item in value[:1]))


def _is_task_object(value: Any) -> bool:
    return isinstance(value, Mapping) and any(plain_key(key) in _PAIR_LISTS for key in value)


def unwrap(value: Any) -> Any:
    """A record such as `{"name": id, "data": task}` as the task with that id. Any other value stays as it is."""
    if not isinstance(value, Mapping) or _is_task_object(value) or "input" in map(plain_key, value):
        return value
    if "fewshots" in map(plain_key, value):
        return _with_id({_OTHER_KEYS.get(plain_key(key), str(key)): member for key, member in value.items()})
    inner = [member for member in value.values() if _is_task_object(member)]
    return _with_id({**inner[0]}, value) if len(inner) == 1 else value


def _with_id(task: dict[str, Any], record: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`task` with the id or name that `record`, or else the task itself, gives it."""
    fields = {plain_key(key): member for key, member in (record or task).items()}
    name = next((fields[key] for key in _NAMES if fields.get(key) is not None), None)
    if name is None:
        return task
    task = {key: member for key, member in task.items() if plain_key(key) != "id"}
    return task | {"id": without_suffix(name) if isinstance(name, str) else name}


def is_record(value: Any) -> bool:
    """Whether an object is one wrapped task with its name, rather than `{id: task}`."""
    return (
        isinstance(value, Mapping)
        and any(plain_key(key) in _NAMES and isinstance(member, str | int) for key, member in value.items())
        and unwrap(value) is not value
    )


def is_solutions(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(_starts_with(grids, list) for grids in value.values())


def _starts_with(value: Any, kind: Any) -> bool:
    return is_list(value) and len(value) > 0 and isinstance(value[0], kind)


def parse_collection(value: Any, place: str, extra: ExtraPairs) -> Iterator[Task]:
    """The tasks of an `{id: task}` object, or of a list. A task with no id of its own gets the id ""."""
    if isinstance(value, Mapping):
        for task_id, task in value.items():
            task = unwrap(task) if is_record(task) else task
            yield parse_task(task, _parse_id(task_id, place), f"{place}: task {task_id!r}", extra)
    else:
        for index, task in enumerate(map(unwrap, value)):
            yield parse_task(task, own_id(task, place), f"{place}: task [{index}]", extra)


def own_id(value: Any, place: str) -> str:
    """The id that a record gives itself, or ""."""
    fields = parse_fields(value, place, TASK_FORM) if isinstance(value, Mapping) else {}
    found = [fields[key] for key in ("id", "taskid") if fields.get(key) is not None]
    return _parse_id(found[0], place) if found else ""


def _parse_id(value: Any, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise UserError(f"{place}: {value!r} cannot be a task's id. Use text that is not empty.")
    if "\ufffd" in str(value):
        raise UserError(f"{place}: the id {value!r} has bytes that are not UTF-8. Save the file as UTF-8.")
    return str(value)


def parse_task(value: Any, task_id: str, place: str, extra: ExtraPairs) -> Task:
    if is_list(value):
        return Task(task_id, _parse_demos(value, f"{place}: pairs"), [])
    fields = parse_fields(value, place, TASK_FORM)
    name = "examples" if "examples" in fields and "train" not in fields else "train"
    if name not in fields:
        raise UserError(f'{place} has no "train"{_among(value)}, but {TASK_FORM}.')
    others = {key: member for key, member in value.items() if plain_key(key) not in (name, "test")}
    for key, member in others.items():
        if fields.get("test") is None and plain_key(key) != "arcgen" and holds_pairs(member):
            raise UserError(f'{place} has pairs under {key!r} and no "test". Rename that key, or add "test": [].')
    demos = _parse_demos(fields[name], f"{place}: {name}")
    demos += extra.take({key: member for key, member in others.items() if _are_pairs(plain_key(key), member)}, place)
    tests = [] if fields.get("test") is None else parse_list(fields["test"], f"{place}: test", "pairs")
    return Task(task_id, demos, [_parse_pair(pair, f"{place}: test[{at}]", True) for at, pair in enumerate(tests)])


def _are_pairs(name: str, member: Any) -> bool:
    if name in ("arcgen", "examples") and _starts_with(member, list):
        return True
    return _starts_with(member, Mapping) and {"input", "output"} <= set(map(plain_key, member[0]))


def _parse_demos(value: Any, place: str) -> list[Pair]:
    pairs = parse_list(value, place, "pairs")
    if len(pairs) == 0:
        raise UserError(f"{place} is empty. A task needs at least one demonstration pair.")
    return [_parse_pair(pair, f"{place}[{index}]", False) for index, pair in enumerate(pairs)]


def _parse_pair(value: Any, place: str, is_test: bool) -> Pair:
    if is_list(value) and len(value) == 2:
        value = {"input": value[0], "output": value[1]}
    fields = parse_fields(value, place, _PAIR_FORM)
    # A test may lack its output, but a grid under another key is more likely a misspelt one.
    optional = is_test and not any(_starts_with(member, list) for key, member in fields.items() if key != "input")
    for name in ("input",) if optional else ("input", "output"):
        if name not in fields:
            raise UserError(f'{place} has no "{name}"{_among(value)}, but {_PAIR_FORM}.')
    grid = parse_grid(fields["input"], f"{place}.input")
    if is_test and fields.get("output") is None:
        return Pair(grid, None)
    return Pair(grid, parse_grid(fields["output"], f"{place}.output"))


def _among(value: Mapping) -> str:
    return f" (it has {some([repr(key) for key in value])})" if value else ""


def with_solutions(tasks: Iterator[Task], solutions: Any, name: str) -> Iterator[Task]:
    """`tasks` with the test outputs of Kaggle's solutions file `name`."""
    if not isinstance(solutions, Mapping) or any(_starts_with(grids, Mapping) for grids in solutions.values()):
        raise UserError(f"{name}: holds {outline(solutions)}, but {SOLUTIONS_FORM}. Correct or rename it.")
    unused, missing = dict(solutions), []
    for task in tasks:
        if task.id in unused:
            yield _solved(task, unused.pop(task.id), f"{name}: task {task.id!r}")
        else:
            missing.append(task.id)
            yield task
    if missing:
        logger.warning("%s has no solutions for %s: %s.", name, count(len(missing), "task"), some(missing))
    if unused:
        logger.warning("%s has solutions for %s: %s.", name, count(len(unused), "unknown task"), some(list(unused)))


def _solved(task: Task, value: Any, place: str) -> Task:
    grids = parse_list(value, place, "grids")
    if len(grids) != len(task.tests):
        raise UserError(
            f"{place} has {count(len(grids), 'solution')} for {count(len(task.tests), 'test input')}. "
            "Give a list with one grid for each."
        )
    tests = []
    for index, (pair, grid) in enumerate(zip(task.tests, grids, strict=True)):
        output = parse_grid(grid, f"{place}: solution [{index}]")
        if pair.output is not None and pair.output.tolist() != output.tolist():
            raise UserError(f"{place}: solution [{index}] differs from the output in the challenges. Remove one.")
        tests.append(Pair(pair.input, output))
    return replace(task, tests=tests)


def parse_parquet(stream: IO[bytes], name: str, extra: ExtraPairs) -> Iterator[Task]:
    for number, row in enumerate(_rows(stream, name)):
        place = f"{name}: row {number}"
        record = _with_id(unwrap(_with_pairs({key: _plain(cell) for key, cell in row.items()})))
        yield parse_task(record, own_id(record, place), place, extra)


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
            message = f"{name} has {found}. A row should be a task, with the columns train and test."
            raise NoTasks(message, "Parquet, but no task")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_ratio(name, values, stream.seek(0, 2))
        # Pictures and prompts, which may be far larger than the tasks, are left on the disk.
        wanted = [
            column.name
            for column in file.schema_arrow
            if plain_key(column.name) in _RECORD_KEYS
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
    """Pair up the inputs and the outputs. Each side is a list of grids, or a single grid if there is one pair."""
    lists = [[side] if _depth(side) == 2 else side for side in sides.values()]
    return [dict(zip(sides, pair, strict=True)) for pair in zip_longest(*lists)]


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list) and value else 0


def _plain(cell: Any) -> Any:
    """A table's cell with its pairs as a list of objects. They may be stored as JSON text, or as two lists."""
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
