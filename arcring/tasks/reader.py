"""Stream the tasks of a file, folder or archive, detecting each file's format from its content."""

import itertools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from arcring.errors import UserError
from arcring.outputs import is_same_path
from arcring.tasks import formats
from arcring.tasks.documents import (
    JSON_SUFFIX,
    SourceFile,
    Text,
    files_beside,
    listings,
    named_file,
    without_suffix,
)
from arcring.tasks.formats import TASK_FORM, ExtraPairs, NoTasks
from arcring.tasks.pack import MAGIC
from arcring.tasks.task import Task
from arcring.tasks.values import count, outline, plain_key, some

logger = logging.getLogger(__name__)

_EXPECTED = f"tasks are read from JSON, JSON Lines or a plain Parquet file, and {TASK_FORM}"
_MOST_CHOICES = 30
_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}.*\.parquet")  # Hugging Face's name for a part of a split.
_TASK_TEXT = re.compile(
    r'[\s\ufeff\[]*\{(?=\s*").*("(train|test|input|examples)"\s*:\s*\[|"source"\s*:\s*")', re.I | re.DOTALL
)


def read_tasks(path: Path, extra: ExtraPairs) -> Iterator[Task]:
    """The tasks under `path`, in the order of their files. One file's content at most is in memory at a time."""
    origins: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    entry = named_file(path)
    tasks = _file_tasks(entry, _solutions_beside(path, entry), extra) if entry else _container_tasks(path, extra)
    for task, place in tasks:
        if not task.id:
            # The id comes from the content, so that neither the order of lines nor the name of the file matters.
            name = task.key[:16]
            repeats[name] += 1
            task = replace(task, id=name if repeats[name] == 1 else f"{name}-{repeats[name]}")
        if task.id in origins:
            raise _repeated_id(task.id, origins[task.id], place, path)
        origins[task.id] = place
        yield task


def _repeated_id(task_id: str, first: str, second: str, path: Path) -> UserError:
    if first == second:
        return UserError(f"{first}: two of its tasks have the id {task_id!r}. Rename or remove one.")
    files = (entry for entry, _ in _paired_files(path, []) if _holds_tasks(entry))
    choices = [entry.name for entry in itertools.islice(files, _MOST_CHOICES + 1)]
    choices = choices if len(choices) <= _MOST_CHOICES else [first, second]
    return UserError(
        f"{second}: the id {task_id!r} is also that of a task in {first}. "
        f"In place of {path}, give one file, or several as separate sources. "
        f"Choose from {some(choices, _MOST_CHOICES)}"
    )


def reads_file(path: Path, file: Path) -> bool:
    """Whether reading `path` takes tasks or solutions from `file`, or would once that exists."""
    named, stem = named_file(path), without_suffix(file.name).lower()
    if not (os.path.lexists(file) or "solution" in stem):
        return False
    return any(
        (Path(_solutions_key(entry)).name == stem and is_same_path(entry.file.parent, file.parent))
        or (solutions and is_same_path(solutions.file, file))
        or (is_same_path(entry.file, file) and (named or _holds_tasks(entry)))
        for entry, solutions in ([(named, _solutions_beside(path, named))] if named else _paired_files(path, []))
    )


def _holds_tasks(entry: SourceFile) -> bool:
    """Whether it is a task file, even a faulty one."""
    try:
        return (_is_parquet(entry) or _may_hold_tasks(entry)) and any(_parse_file(entry, "", ExtraPairs()))
    except UserError as error:
        return not isinstance(error, NoTasks)


def _solutions_beside(path: Path, entry: SourceFile) -> SourceFile | None:
    key = _solutions_key(entry)
    return {_key(other): other for other in files_beside(path)}.get(key) if key else None


def _paired_files(path: Path, passed_over: list[str]) -> Iterator[tuple[SourceFile, SourceFile | None]]:
    """Each file under `path`, with its solutions."""
    for entries in listings(path, passed_over):
        by_key = {_key(entry): entry for entry in entries}
        solutions = {entry: by_key.get(_solutions_key(entry)) for entry in entries}
        paired = set(solutions.values())
        yield from ((entry, solutions[entry]) for entry in entries if entry not in paired)


def _container_tasks(path: Path, extra: ExtraPairs) -> Iterator[tuple[Task, str]]:
    shared = _shared_names(path)
    splits: dict[str, str] = {}
    # Parquet files beside JSON tasks are mostly a copy of them, so they are read only where there are none.
    for is_wanted in (_may_hold_tasks, _is_parquet):
        passed_over: list[str] = []
        found = False
        for entry, solutions in _paired_files(path, passed_over):
            if not is_wanted(entry):
                passed_over.append(str(entry.path))
                continue
            try:
                yield from _file_tasks(entry, solutions, extra, with_folder=entry.stem in shared)
                found = True
                if shard := _SHARD.fullmatch(entry.path.name):
                    splits.setdefault(shard[1], entry.name)
            except NoTasks as stray:
                passed_over.insert(0, f"{entry.path} ({stray.label})")
        if found or not any(name.lower().endswith(".parquet") for name in passed_over):
            break
    if not found:
        seen = f" Passed over: {some(passed_over)}." if passed_over else ""
        raise UserError(f"{path}: holds no task files.{seen} Give a folder or archive of ARC tasks in JSON or Parquet.")
    if passed_over:
        logger.warning("%s: passed over %s: %s.", path, count(len(passed_over), "file"), some(passed_over, 10))
    if len(splits) > 1:
        logger.warning(
            "%s: the splits %s are read as one set. For one of them, give its files, such as %s",
            *(path, some(list(splits), 10), some(list(splits.values()), 10)),
        )
    if shared:
        logger.warning(
            "%s: several sub-folders use %s (%s), so those tasks' ids begin with their sub-folder. "
            "If the sub-folders are different splits, give one of them.",
            *(path, count(len(shared), "file name"), some(sorted(shared))),
        )


def _shared_names(path: Path) -> set[str]:
    """The names that several task files share. As ids they would clash."""
    stems = Counter(entry.stem for entries in listings(path, []) for entry in entries)
    if max(stems.values(), default=0) < 2:
        return set()
    alike = (entry for entry, _ in _paired_files(path, []) if stems[entry.stem] > 1)
    ids = Counter(entry.stem for entry in alike if _may_hold_tasks(entry) and _names_its_task(entry))
    return {name for name, files in ids.items() if files > 1}


def _names_its_task(entry: SourceFile) -> bool:
    with entry.open() as stream:
        value, *more = (value for _, value in itertools.islice(Text(stream, entry.name).values(_EXPECTED), 2))
    return not more and formats.holds_pairs(value) and _takes_the_files_name(value)


def _is_parquet(entry: SourceFile) -> bool:
    return entry.path.suffix.lower() == ".parquet"


def _may_hold_tasks(entry: SourceFile) -> bool:
    """A file that is named as JSON or zip is always read. Any other is read only if it begins like a task file."""
    if JSON_SUFFIX.search(entry.path.name) or entry.path.suffix.lower() == ".zip":
        return True
    try:
        with entry.open() as stream:
            return bool(_TASK_TEXT.match(Text(stream, entry.name).head))
    except UserError:
        if entry.path.suffix.lower() == ".gz":
            raise
        return False


def _key(entry: SourceFile) -> str:
    return str(entry.path.parent / entry.stem).lower()


def _solutions_key(entry: SourceFile) -> str:
    """The `_key` of the X_solutions that would go with this file, if it is an X_challenges."""
    stem, replaced = re.subn("challenge(?!.*challenge)", "solution", entry.stem.lower())
    return str(entry.path.parent / stem).lower() if replaced else ""


def _file_tasks(
    entry: SourceFile, solutions: SourceFile | None, extra: ExtraPairs, with_folder: bool = False
) -> Iterator[tuple[Task, str]]:
    folders = entry.path.parent.parts
    tasks = _parse_file(entry, "/".join((*folders, entry.stem)) if with_folder else entry.stem, extra)
    if solutions is not None:
        with solutions.open() as stream:
            value = Text(stream, solutions.name).only_value(formats.SOLUTIONS_FORM)
        tasks = formats.with_solutions(tasks, value, solutions.name)
    return ((replace(task, family="/".join(folders)), entry.name) for task in tasks)


def _parse_file(entry: SourceFile, file_id: str, extra: ExtraPairs) -> Iterator[Task]:
    with entry.open() as stream:
        if stream.peek(len(MAGIC)).startswith(MAGIC):
            raise NoTasks(f"{entry.name}: a pack is read only as a plain file. Unpack it and give that.", "a pack")
        if stream.peek(4).startswith(b"PAR1"):
            yield from formats.parse_parquet(stream, entry.name, extra)
            return
        documents = Text(stream, entry.name).values(_EXPECTED)
        head = list(itertools.islice(documents, 2))
        values = [value for _, value in head]
        if values in ([[]], [{}], [None]):
            raise UserError(f"{entry.name} holds only {json.dumps(values[0])}. Write the task again, or remove it.")
        if not any(map(formats.holds_pairs, values)):
            if any(formats.holds_pairs(value) for _, value in documents):
                raise UserError(f"{entry.name}: line {head[0][0]} holds {outline(values[0])}, but {TASK_FORM}.")
            raise _no_tasks(entry.name, values)
        if len(head) == 1:
            yield from _parse_value(values[0], entry.name, file_id, extra)
        else:
            for line, value in itertools.chain(head, documents):
                is_row = isinstance(value, Mapping) and "fewshots" in value
                yield from _parse_value([value] if is_row else value, f"{entry.name}: line {line}", "", extra)


def _parse_value(value: Any, place: str, file_id: str, extra: ExtraPairs) -> Iterator[Task]:
    if formats.is_record(value):
        value, file_id = formats.unwrap(value), ""
    if not formats.is_one_task(value) and formats.holds_pairs(value):
        return formats.parse_collection(value, place, extra)
    task_id = file_id if file_id and _takes_the_files_name(value) else formats.own_id(value, place)
    return iter([formats.parse_task(value, task_id, place, extra)])


def _takes_the_files_name(value: Any) -> bool:
    """Whether the file's name is the task's id. It is not for a BARC record, which has no "train"."""
    return formats.is_one_task(value) and (not isinstance(value, Mapping) or "train" in map(plain_key, value))


def _no_tasks(name: str, values: list[Any]) -> NoTasks:
    """The error for a file that begins with these JSON values."""
    if len(values) == 1 and formats.is_solutions(values[0]) and "solution" in Path(name).name.lower():
        remedy = "Give the X_challenges file: its X_solutions is read from the same folder"
        return NoTasks(f"{name}: holds solutions only. {remedy}.", "solutions with no X_challenges file")
    found = outline(values[0]) if len(values) == 1 else f"JSON Lines that begin with {outline(values[0])}"
    return NoTasks(f"{name}: holds {found}, but {TASK_FORM}.", "JSON, but no task")
