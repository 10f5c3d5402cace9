"""Answers beside their tasks, with a verdict on each, and their scores where none were recorded."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from arcring.errors import UserError
from arcring.tasks.hashing import task_digest
from arcring.tasks.scoring import candidate_ceiling, mismatches, score_submission
from arcring.tasks.sources import load_source
from arcring.tasks.submission import StoredCandidate, StoredCandidates, Submission, read_submission, refuse_other_tasks
from arcring.tasks.task import Grid, Pair, Task, TaskSet
from arcring.tasks.values import count, some
from arcring.telemetry.records import Record

logger = logging.getLogger(__name__)

NEAR_MISS_SHARE = 0.05
MAX_DEMONSTRATIONS = 20  # The most that the page shows of a task. Generated tasks have hundreds.
MAX_CANDIDATES = 10  # The most that it shows of a test input, besides the right one. A search may find thousands.
_BEST_TO_WORST = ("solved", "unknown", "near_miss", "wrong", "wrong_size", "unanswered")


class TaskStore:
    """The tasks that a page shows. Each source is read once, and each task stored once for all runs."""

    def __init__(self, given: str | None = None) -> None:
        self.given = given
        """The source that --tasks names."""
        self.given_is_used = False
        self.shown: list[Record] = []
        self.sources: dict[str, TaskSet] = {} if given is None else {given: load_source(given)}
        self._indices: dict[bytes, int] = {}
        self._tests: dict[bytes, int] = {}

    def load(self, source: str) -> TaskSet:
        if source not in self.sources:
            self.sources[source] = load_source(source)
        return self.sources[source]

    def find(self, source: str, ids: Collection[str]) -> dict[str, Task]:
        """Those of `ids` that the source holds."""
        tasks = self.load(source)
        return {task_id: tasks[row] for row, task_id in enumerate(tasks.ids) if task_id in ids}

    def show(self, task: Task) -> int:
        """The task's index in `shown`."""
        digest = task_digest(task.id, task.demos, task.tests)
        if digest not in self._indices:
            self._indices[digest] = len(self.shown)
            # Two results are compared on the tasks that have the same id and tests, whatever their sources.
            identity = self._tests.setdefault(task_digest(task.id, (), task.tests), len(self._tests))
            grids = {"train": _pairs(task.demos[:MAX_DEMONSTRATIONS]), "test": _pairs(task.tests)}
            self.shown.append(grids | {"demonstrations": len(task.demos), "identity": identity})
        return self._indices[digest]


def judge_submission(
    submission: Submission, candidates: StoredCandidates, name: str, source: str, store: TaskStore
) -> Record:
    """The result of a submission on all tasks of `source`. A task that it lacks is shown as unanswered."""
    tasks = store.load(source)
    refuse_other_tasks(submission, tasks, name, source)
    store.given_is_used = True
    scores: Record = {"source": source}
    notes: list[str] = []
    answers, scored = [], list[Record]()
    for task in (task for task in tasks if task.tests):
        answer = _judge_task(task.id, submission.get(task.id, ()), task, store)
        for index, (test, pair) in enumerate(zip(answer["tests"], task.tests, strict=True)):
            if ranked := candidates.get((task.id, index)):
                test |= _judge_candidates(ranked, pair.output)
        answers.append(answer | {"absent": task.id not in submission})
        scored += answer["tests"] if task.has_solutions else []
    if scored:
        scores |= score_submission(submission, tasks)
        notes += mismatches(submission, tasks)
    if scored and candidates:
        grids = {
            task.id: [[each.grid for each in candidates.get((task.id, index), ())] for index in range(len(task.tests))]
            for task in tasks
        }
        scores |= {"ceiling": candidate_ceiling(grids, tasks), "outcomes": _describe_outcomes(scored)}
    return {"scores": scores, "answers": answers, "notes": notes}


def judge_evaluation(path: Path, summary: Record, store: TaskStore) -> Record:
    """The result of an evaluation. `path` holds its answers, and `summary` is its scores.json or protocol.json."""
    notes: list[str] = []
    try:
        submission = read_submission(path)
    except UserError as error:
        note(notes, f"The answers cannot be shown: {error}")
        return {"scores": summary, "answers": [], "notes": notes}
    tasks, given = _answered_tasks(path, submission, summary.get("source"), store, notes)
    leaked = set(summary.get("leaked_ids", ()))
    scores: Record = summary | {"solutions": given}
    recorded = summary.get("tasks", 0) + summary.get("leaked", {}).get("tasks", 0)
    if sum(task.has_solutions for task in tasks.values()) > recorded:
        # Solutions have appeared since the evaluation. These two scores need candidates, which are not stored.
        scores |= {"by_solver": None, "ceiling": None}
        scores |= score_submission(submission, TaskSet.from_tasks(tasks.values()), leaked=leaked)
    answers = [
        _judge_task(task_id, entries, tasks.get(task_id), store) | {"leaked": task_id in leaked}
        for task_id, entries in submission.items()
    ]
    solved = sum(answer["verdict"] == "solved" and not answer["leaked"] for answer in answers)
    if not notes and scores.get("score") is not None and solved != round(scores["fully_solved"] * scores["tasks"]):
        note(notes, f"The answers in {path} do not give the recorded scores. They or their source have changed since.")
    return {"scores": scores, "answers": answers, "notes": notes}


def note(notes: list[str], text: str) -> None:
    """Say something both on the page and on the console."""
    notes.append(text)
    logger.warning("%s", text)


def _answered_tasks(
    path: Path, submission: Submission, source: str | None, store: TaskStore, notes: list[str]
) -> tuple[dict[str, Task], str | None]:
    """The tasks from their own source, or from --tasks where that lacks solutions; and --tasks, if it was used."""
    tasks, taken, cause = {}, {}, f"no scores.json or protocol.json in {path.parent} names their source."
    if source is not None:
        try:
            tasks, cause = store.find(source, submission), f"{source} no longer holds them."
        except UserError as error:
            cause = str(error)
    wanted = submission.keys() - {task.id for task in tasks.values() if task.has_solutions}
    if store.given is not None and wanted:
        try:
            taken = _take_given(store.given, path, submission, tasks, wanted, store)
        except UserError as error:
            note(notes, f"--tasks is not used for these answers: {error}")
    store.given_is_used |= bool(taken)
    tasks |= taken
    if missing := len(submission) - len(tasks):
        note(notes, f"Only the attempts are shown for {count(missing, 'task')}, which cannot be read: {cause}")
    return tasks, store.given if taken else None


def _take_given(
    given: str, path: Path, submission: Submission, own: Mapping[str, Task], wanted: Collection[str], store: TaskStore
) -> dict[str, Task]:
    """The `wanted` tasks of --tasks, after checking that they are the ones that were answered."""
    refuse_other_tasks(submission, store.load(given), str(path), given)
    found = store.find(given, wanted)
    if changed := [each for each in found if each in own and _test_inputs(own[each]) != _test_inputs(found[each])]:
        raise UserError(
            f"{given} has other test inputs in {count(len(changed), 'task')}: {some(changed)}. "
            "Give --tasks the set that was evaluated, with its solutions."
        )
    return {task_id: task for task_id, task in found.items() if task.has_solutions or task_id not in own}


def _test_inputs(task: Task) -> list[str]:
    return [_digits(pair.input) for pair in task.tests]


def _judge_task(task_id: str, entries: Sequence[Sequence[Grid]], task: Task | None, store: TaskStore) -> Record:
    """The verdict on each test input. The task gets the worst of them."""
    if task is None:
        tests = [_judge_test(attempts, None) for attempts in entries]
    else:
        padded = [*entries, *[()] * len(task.tests)]
        tests = [_judge_test(attempts, pair.output) for attempts, pair in zip(padded, task.tests, strict=False)]
    verdict = max((test["verdict"] for test in tests), key=_BEST_TO_WORST.index, default="unanswered")
    return {"id": task_id, "task": task and store.show(task), "verdict": verdict, "tests": tests}


def _judge_test(attempts: Sequence[Grid], truth: Grid | None) -> Record:
    wrong_cells = [_wrong_cells(attempt, truth) for attempt in attempts]
    fewest = min((cells for cells in wrong_cells if cells is not None), default=None)
    if not any(attempt.size for attempt in attempts):
        verdict = "unanswered"
    elif truth is None:
        verdict = "unknown"
    elif fewest is None:
        verdict = "wrong_size"
    elif fewest == 0:
        verdict = "solved"
    else:
        verdict = "near_miss" if fewest <= max(1, NEAR_MISS_SHARE * truth.size) else "wrong"
    return {"verdict": verdict, "attempts": [_digits(attempt) for attempt in attempts], "wrong_cells": wrong_cells}


def _judge_candidates(ranked: Sequence[StoredCandidate], truth: Grid | None) -> Record:
    """The leading candidates, of which the first two are the attempts, and the right one wherever it ranks."""
    wrong_cells = [_wrong_cells(each.grid, truth) for each in ranked]
    right = wrong_cells.index(0) if 0 in wrong_cells else -1
    shown = [
        {"rank": at + 1, "grid": _digits(each.grid), "wrong_cells": wrong_cells[at], **each.figures}
        for at, each in enumerate(ranked)
        if at < MAX_CANDIDATES or at == right
    ]
    return {"candidates": shown, "more_candidates": len(ranked) - len(shown), "outvoted": right >= 2}


def _describe_outcomes(tests: Sequence[Record]) -> str:
    """Many outvoted test inputs call for a better choice, and many that were never found for a better model."""
    missed = [test for test in tests if test["verdict"] != "solved"]
    outvoted = sum(test.get("outvoted", False) for test in missed)
    unanswered = sum("candidates" not in test for test in missed)
    return (
        f"Of {count(len(tests), 'test input')}: {len(tests) - len(missed):,} solved, {outvoted:,} outvoted (the right "
        f"grid was a candidate but not an attempt), {len(missed) - outvoted - unanswered:,} never found"
        + (f", {unanswered:,} without any candidate." if unanswered else ".")
    )


def _wrong_cells(grid: Grid, truth: Grid | None) -> int | None:
    return int(np.count_nonzero(grid != truth)) if truth is not None and grid.shape == truth.shape else None


def _pairs(pairs: Sequence[Pair]) -> list[list[str]]:
    return [[_digits(grid) for grid in pair if grid is not None] for pair in pairs]


def _digits(grid: Grid) -> str:
    """Rows of digits, joined by spaces. An attempt that was not a grid has none."""
    text, width = (grid.astype(np.uint8) + ord("0")).tobytes().decode(), grid.shape[1]
    return " ".join(text[start : start + width] for start in range(0, len(text), width or 1))
