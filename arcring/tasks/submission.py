"""Kaggle's submission file: `{task_id: [{"attempt_1": grid, "attempt_2": grid}, ...]}`, an entry per test input."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from arcring.errors import UserError
from arcring.files import write_atomically
from arcring.tasks.documents import read_document, reading
from arcring.tasks.folders import Entry, file_entry, is_container, listings
from arcring.tasks.formats import holds_pairs
from arcring.tasks.task import Grid
from arcring.tasks.values import count, describe, parse_fields, parse_grid, parse_list, some

logger = logging.getLogger(__name__)

Submission: TypeAlias = dict[str, list[tuple[Grid, Grid]]]
_ENTRY_FORM = '{"attempt_1": grid, "attempt_2": grid}'


def as_json(submission: Submission) -> dict[str, list[dict[str, list[list[int]]]]]:
    return {
        task_id: [{"attempt_1": first.tolist(), "attempt_2": second.tolist()} for first, second in entries]
        for task_id, entries in sorted(submission.items())
    }


def write_submission(path: Path | str, submission: Submission) -> None:
    write_atomically(Path(path), json.dumps(as_json(submission), separators=(",", ":")) + "\n")


def read_submission(path: Path | str) -> Submission:
    """Read a submission file, or the one in a folder or zip archive."""
    path = Path(path)
    if not is_container(path):
        return _read(file_entry(path))
    found = [
        _read(entry) for entries in listings(path, []) for entry in entries if _is_submission(entry, len(entries) == 1)
    ]
    if len(found) != 1:
        raise UserError(f"{path}: holds {len(found)} files named submission.json. Give the file to score.")
    return found[0]


def _is_submission(entry: Entry, alone: bool) -> bool:
    return entry.path.name.lower() == "submission.json" or (alone and entry.path.suffix.lower() == ".json")


def _read(entry: Entry) -> Submission:
    with reading(entry.name), entry.open() as stream:
        value = read_document(stream, entry.name)
    if not isinstance(value, Mapping) or any(
        isinstance(item, Mapping) and holds_pairs(item) for item in value.values()
    ):
        found = "tasks" if holds_pairs(value) else describe(value)
        raise UserError(f"{entry.name}: holds {found}, but a submission is {{task_id: [{_ENTRY_FORM}, ...]}}.")
    warnings: dict[str, list[str]] = {}
    submission: Submission = {}
    for task_id, answers in value.items():
        place = f"{entry.name}: task {task_id!r}"
        submission[task_id] = []
        for index, answer in enumerate(parse_list(answers, place, f"{_ENTRY_FORM}, one for each test input")):
            attempts, warning = _parse_entry(answer, f"{place}: [{index}]")
            submission[task_id].append(attempts)
            if warning:
                warnings.setdefault(warning, []).append(f"{task_id}[{index}]")
    for warning, places in warnings.items():
        logger.warning("%s: %s with %s: %s.", entry.name, count(len(places), "answer"), warning, some(places))
    return submission


def _parse_entry(value: Any, place: str) -> tuple[tuple[Grid, Grid], str]:
    """Both attempts, and what to warn about, or ""."""
    fields = parse_fields(value, place, f"an answer is {_ENTRY_FORM}")
    if "attempt1" not in fields:
        raise UserError(f'{place} has no "attempt_1", but an answer is {_ENTRY_FORM}.')
    if "attempt0" in fields:
        raise UserError(f'{place} has an "attempt_0", but attempts are numbered from 1: {_ENTRY_FORM}.')
    first = parse_grid(fields["attempt1"], f"{place}.attempt_1")
    if fields.get("attempt2") is None:
        return (first, first), 'no "attempt_2", which Kaggle requires'
    surplus = any(re.fullmatch(r"attempt(?![12]$)\d+", key) for key in fields)
    second = parse_grid(fields["attempt2"], f"{place}.attempt_2")
    return (first, second), "attempts beyond the two that count" if surplus else ""
