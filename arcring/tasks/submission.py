"""Submissions. arcring writes Kaggle's JSON, and also reads Kaggle 2020's CSV and ARC Prize's file for each task."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arcring.errors import UserError
from arcring.files import write_atomically
from arcring.tasks.attempts import ANSWER_FORM, Collector, Submission
from arcring.tasks.documents import is_csv_submission, only_document, open_text, parse_documents, read_lines, reading
from arcring.tasks.folders import JSON_SUFFIX, SourceFile, is_container, listings, named_entry
from arcring.tasks.formats import holds_pairs
from arcring.tasks.submission_csv import parse_csv
from arcring.tasks.values import count, describe, plain_key, some

__all__ = ["Submission", "as_json", "read_submission", "submission_files", "write_submission"]

logger = logging.getLogger(__name__)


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
