"""Submissions. arcring writes Kaggle's JSON, and also reads Kaggle 2020's CSV and ARC Prize's file for each task."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from arcring.errors import UserError
from arcring.files import write_atomically
from arcring.tasks.attempts import ANSWER_FORM, Collector, Submission
from arcring.tasks.documents import is_csv_submission, only_document, open_text, parse_documents, read_lines, reading
from arcring.tasks.folders import JSON_SUFFIX, SourceFile, is_container, listings, named_entry
from arcring.tasks.formats import holds_pairs
from arcring.tasks.submission_csv import parse_csv
from arcring.tasks.task import Grid, Task, TaskSet
from arcring.tasks.values import count, describe, plain_key, some

__all__ = ["Submission", "as_json", "read_submission", "refuse_other_tasks", "submission_files", "write_submission"]

logger = logging.getLogger(__name__)

_SMALL_OUTPUT = 9  # A model may write a grid of up to this many cells by chance.


def as_json(submission: Submission) -> dict[str, list[dict[str, list[list[int]]]]]:
    return {
        task_id: [{"attempt_1": first.tolist(), "attempt_2": second.tolist()} for first, second in entries]
        for task_id, entries in sorted(submission.items())
    }


def write_submission(path: Path | str, submission: Submission) -> None:
    write_atomically(Path(path), json.dumps(as_json(submission), separators=(",", ":")) + "\n")


def read_submission(path: Path | str) -> Submission:
    """Read a submission file, the one in a folder or zip archive, or a folder with a file for each task."""
    path, collector = Path(path), Collector()
    file = _only_submission(path) if is_container(path) else path
    if file is None:
        _read_task_files(path, collector)
    else:
        _read_file(named_entry(file), collector)
    for warning in collector.warnings():
        logger.warning("%s: %s", file or path, warning)
    return collector.submission


def submission_files(path: Path) -> list[Path]:
    """The files on the disk that `read_submission` may take answers from."""
    if not is_container(path):
        return [named_entry(path).file]
    return [entry.file for entries in listings(path, []) for entry in entries if _is_json(entry) or _is_csv(entry)]


def refuse_other_tasks(submission: Submission, tasks: TaskSet, name: str, source: str) -> None:
    """Raise if the submission `name` was made for other tasks than those of `source`. It may be incomplete."""
    answered = tasks.select(row for row, task_id in enumerate(tasks.ids) if task_id in submission)
    if submission and not answered:
        unnamed = all(task_id.startswith(key[:16]) for task_id, key in zip(tasks.ids, tasks.keys, strict=True))
        cause = ", whose file gives them no ids" if unnamed else ""
        raise UserError(
            f"{name} answers none of the tasks of {source}{cause}. It answers {some(sorted(submission))}. "
            "Give --tasks the set that it was made for, with the same ids."
        )
    if others := [task.id for task in answered if _is_for_other_inputs(submission[task.id], task)]:
        raise UserError(
            f"{name} was made for other tasks than those of {source}: its answers differ in number or order from the "
            f"test inputs of {count(len(others), 'task')}: {some(others)}. Give --tasks the files that it was made "
            "from. Kaggle's ARC-AGI-2 is another revision than arc2:eval, so answers to it need "
            "`--tasks arc-agi_evaluation_challenges.json`, with the solutions file beside it."
        )


def _is_for_other_inputs(answers: Sequence[Sequence[Grid]], task: Task) -> bool:
    """Whether there are more answers than test inputs, or some answers solve another test input than their own."""
    attempts = [{_content(grid) for grid in grids if grid.size} for grids in answers]
    if any(attempts[len(task.tests) :]):
        return True
    solutions = [None if pair.output is None else _content(pair.output) for pair in task.tests]
    # A solution in the wrong place proves nothing if the model could have copied it from the task or guessed it.
    shown = [*(grid for pair in task.demos for grid in pair), *(pair.input for pair in task.tests)]
    copies = {_content(view) for grid in shown if grid is not None for view in _symmetries(grid)}
    telling = {solution for solution in solutions if solution and len(solution[1]) > _SMALL_OUTPUT} - copies
    misplaced = sum(own not in given and bool(given & telling) for own, given in zip(solutions, attempts, strict=False))
    # A full list in another order misplaces two answers or more. A list that lacks an input may misplace just one.
    return misplaced >= (1 if len(answers) < len(task.tests) else 2)


def _symmetries(grid: Grid) -> list[Grid]:
    return [side[::down, ::across] for side in (grid, grid.T) for down in (1, -1) for across in (1, -1)]


def _content(grid: Grid) -> tuple[tuple[int, ...], bytes]:
    return grid.shape, grid.tobytes()


def _only_submission(path: Path) -> Path | None:
    """The one file under `path` that holds all answers, if it is not a folder of files for each task."""
    folders = [[entry for entry in entries if _is_json(entry) or _is_csv(entry)] for entries in listings(path, [])]
    files = [entry for entries in folders for entry in entries]
    for name in ("submission.json", "submission.csv"):
        found = [entry.name for entry in files if entry.path.name.lower() == name]
        if len(found) > 1:
            raise UserError(f"{path}: holds {len(found)} files named {name}. Give one of {some(found, 10)}")
        if found:
            return Path(found[0])
    alone = [entry for entries in folders if len(entries) == 1 for entry in entries]
    if len(alone) == 1 and (len(files) == 1 or _is_whole(named_entry(Path(alone[0].name)))):
        return Path(alone[0].name)
    return None


def _is_json(entry: SourceFile) -> bool:
    return bool(JSON_SUFFIX.search(entry.path.name))


def _is_csv(entry: SourceFile) -> bool:
    return entry.path.suffix.lower() == ".csv"


def _is_whole(entry: SourceFile) -> bool:
    value = _read_json(entry) if _is_json(entry) else None
    return isinstance(value, Mapping) and any(map(_are_answers, value.values()))


def _read_json(entry: SourceFile) -> Any:
    with reading(entry.name), entry.open() as stream:
        return only_document(parse_documents(*open_text(stream, entry.name), entry.name), entry.name)


def _read_file(entry: SourceFile, collector: Collector) -> None:
    with reading(entry.name), entry.open() as stream:
        text, head = open_text(stream, entry.name)
        if is_csv_submission(head) or (_is_csv(entry) and "," in head and not head.lstrip().startswith(("{", "["))):
            parse_csv(read_lines(text, entry.name), entry.name, collector)
            return
        value = only_document(parse_documents(text, head, entry.name), entry.name)
    if _are_answers(value):
        value = {entry.stem: value}
    if not isinstance(value, Mapping) or any(
        isinstance(item, Mapping) and holds_pairs(item) for item in value.values()
    ):
        found = "tasks" if holds_pairs(value) else describe(value)
        raise UserError(f"{entry.name}: holds {found}, but a submission is {{task_id: [{ANSWER_FORM}, ...]}}.")
    for task_id, answers in value.items():
        collector.add_json(task_id, answers, f"{entry.name}: task {task_id!r}")


def _are_answers(value: Any) -> bool:
    """Whether `value` is one task's list of answers."""
    return isinstance(value, list) and any(
        plain_key(key).startswith("attempt") for answer in value if isinstance(answer, Mapping) for key in answer
    )


def _read_task_files(path: Path, collector: Collector) -> None:
    """A file named for each task, as arc-agi-benchmarking writes them beside its results.json."""
    origins: dict[str, SourceFile] = {}
    others = []
    for entry in (entry for entries in listings(path, []) for entry in entries):
        value = _read_json(entry) if _is_json(entry) else None
        if not (_are_answers(value) or (isinstance(value, list) and not any(value))):
            others += [] if entry.stem == "results" else [str(entry.path)]
        elif (first := origins.setdefault(entry.stem, entry)) is entry:
            collector.add_json(entry.stem, value, entry.name)
        else:
            raise UserError(
                f"{path}: both {first.name} and {entry.name} answer task {entry.stem!r}. "
                f"Give a folder with one file for each task, such as {Path(first.name).parent}"
            )
    if not origins:
        seen = f" Passed over: {some(others, 10)}." if others else ""
        raise UserError(f"{path}: holds no submission.json, and no answer file for each task.{seen} Give the file.")
    if others:
        logger.warning("%s: passed over %s: %s.", path, count(len(others), "file"), some(others, 10))
