"""Stream the tasks of a file, folder or archive, detecting each file's format from its content."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from arcring.errors import UserError
from arcring.tasks import formats
from arcring.tasks.documents import open_text, read_document, read_documents, reading
from arcring.tasks.folders import Entry, file_entry, is_container, is_same_file, listings
from arcring.tasks.task import Task
from arcring.tasks.values import count, describe, plain_key, some

logger = logging.getLogger(__name__)

_JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(\.txt|\.gz|\.zip)?$", re.IGNORECASE)
_TASK_TEXT = re.compile(
    r'[\s\ufeff\[]*\{(?=\s*").*("(train|test|input|examples)"\s*:\s*\[|"source"\s*:\s*")', re.I | re.DOTALL
)


class _NoTasks(UserError):
    """Valid JSON that holds no tasks. It is an error for a file that the user named, and skipped in a folder."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name} {_what_it_is(value)}.")
        self.label = "solutions with no X_challenges file" if formats.is_solutions(value) else "JSON, but no task"


def read_tasks(path: Path) -> Iterator[Task]:
    """The tasks under `path`, in the order of their files. One file's content at most is in memory at a time."""
    origins: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    for task, place in _container_tasks(path) if is_container(path) else _file_tasks(*_named_file(path)):
        if not task.id:
            # Named by content, so that neither the order of lines nor the name of the file matters.
            name = task.key[:16]
            repeats[name] += 1
            task = replace(task, id=name if repeats[name] == 1 else f"{name}-{repeats[name]}")
        if task.id in origins:
            raise UserError(
                f"{place}: the id {task.id!r} is also that of a task in {origins[task.id]}. "
                "Rename one, or give them as separate sources."
            )
        origins[task.id] = place
        yield task


def reads_file(path: Path, file: Path) -> bool:
    """Whether reading `path` takes tasks or solutions from `file`. A stray in a folder is not read in that sense."""
    if not is_container(path):
        return any(entry and is_same_file(entry.file, file) for entry in _named_file(path))
    return any(
        (solutions and is_same_file(solutions.file, file)) or (is_same_file(entry.file, file) and _holds_tasks(entry))
        for entry, solutions in _paired_files(path, [])
    )


def _holds_tasks(entry: Entry) -> bool:
    """A faulty task file does too."""
    try:
        return _may_hold_tasks(entry) and next(_parse_file(entry), None) is not None
    except UserError as error:
        return not isinstance(error, _NoTasks)


def _named_file(path: Path) -> tuple[Entry, Entry | None]:
    """The file, and the solutions beside it."""
    entry, beside = file_entry(path), {}
    if _solutions_key(entry):
        with reading(str(path.parent)):
            others = [other for other in path.parent.iterdir() if "solution" in other.name.lower()]
            beside = {_key(file_entry(other)): file_entry(other) for other in sorted(others) if not other.is_dir()}
    return entry, beside.get(_solutions_key(entry))


def _paired_files(path: Path, passed_over: list[str]) -> Iterator[tuple[Entry, Entry | None]]:
    """Each file under `path`, with its solutions."""
    for entries in listings(path, passed_over):
        by_key = {_key(entry): entry for entry in entries}
        solutions = {entry: by_key.get(_solutions_key(entry)) for entry in entries}
        paired = set(solutions.values())
        yield from ((entry, solutions[entry]) for entry in entries if entry not in paired)


def _container_tasks(path: Path) -> Iterator[tuple[Task, str]]:
    passed_over: list[str] = []
    found = False
    for entry, solutions in _paired_files(path, passed_over):
        if not _may_hold_tasks(entry):
            passed_over.append(str(entry.path))
            continue
        try:
            yield from _file_tasks(entry, solutions)
            found = True
        except _NoTasks as stray:
            passed_over.insert(0, f"{entry.path} ({stray.label})")
    if not found:
        seen = f" Passed over: {some(passed_over)}." if passed_over else ""
        raise UserError(f"{path}: holds no task files.{seen} Give a folder or archive of ARC tasks in JSON.")
    if passed_over:
        logger.warning("%s: passed over %s: %s.", path, count(len(passed_over), "file"), some(passed_over, 10))


def _may_hold_tasks(entry: Entry) -> bool:
    """A JSON or zip file must be readable. Any other is read only if it begins as tasks do."""
    if _JSON_SUFFIX.search(entry.path.name) or entry.path.suffix.lower() == ".zip":
        return True
    try:
        with reading(entry.name), entry.open() as stream:
            return bool(_TASK_TEXT.match(open_text(stream, entry.name)[1]))
    except UserError:
        if entry.path.suffix.lower() == ".gz":
            raise
        return False


def _stem(path: PurePosixPath) -> str:
    stem, removed = _JSON_SUFFIX.subn("", path.name)
    return stem if removed else re.sub(r"(\.txt)?(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def _key(entry: Entry) -> str:
    return str(entry.path.parent / _stem(entry.path)).lower()


def _solutions_key(entry: Entry) -> str:
    """The `_key` of the X_solutions that would go with this file, if it is an X_challenges."""
    stem, replaced = re.subn("challenge(?!.*challenge)", "solution", _stem(entry.path).lower())
    return str(entry.path.parent / stem).lower() if replaced else ""


def _file_tasks(entry: Entry, solutions: Entry | None) -> Iterator[tuple[Task, str]]:
    tasks = _parse_file(entry)
    if solutions is not None:
        with reading(solutions.name), solutions.open() as stream:
            tasks = formats.with_solutions(tasks, read_document(stream, solutions.name), solutions.name)
    family = "/".join(entry.path.parent.parts)
    return ((replace(task, family=family), entry.name) for task in tasks)


def _parse_file(entry: Entry) -> Iterator[Task]:
    with reading(entry.name), entry.open() as stream:
        documents = read_documents(stream, entry.name)
        head = list(itertools.islice(documents, 2))
        values = [value for _, value in head]
        if values in ([[]], [{}], [None]):
            raise UserError(f"{entry.name} holds only {json.dumps(values[0])}. Write the task again, or remove it.")
        if not any(map(formats.holds_pairs, values)):
            if not any(formats.holds_pairs(value) for _, value in documents):
                raise _NoTasks(entry.name, values[0])
            raise UserError(f"{entry.name}: line {head[0][0]} {_what_it_is(values[0])}.")
        if len(head) == 1:
            yield from _parse_value(values[0], entry.name, _stem(entry.path))
        else:
            for line, value in itertools.chain(head, documents):
                yield from _parse_value(value, f"{entry.name}: line {line}", "")


def _parse_value(value: Any, place: str, file_id: str) -> Iterator[Task]:
    if not formats.is_one_task(value) and formats.holds_pairs(value):
        return formats.parse_collection(value, place)
    is_barc = isinstance(value, Mapping) and "train" not in map(plain_key, value)
    task_id = file_id if file_id and not is_barc else formats.own_id(value, place)
    return iter([formats.parse_task(value, task_id, place)])


def _what_it_is(value: Any) -> str:
    if formats.is_solutions(value):
        return "holds solutions only. Give the X_challenges file: its X_solutions is read from the same folder"
    keys = f" with the keys {some([repr(key) for key in value])}" if isinstance(value, Mapping) and value else ""
    return f"holds {describe(value)}{keys} and no task: {formats.TASK_FORM}"
