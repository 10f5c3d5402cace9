"""Answers beside the tasks, with a verdict on each."""

from collections.abc import Sequence

import numpy as np

from arcring.tasks.hashing import task_digest
from arcring.tasks.sources import load_source
from arcring.tasks.task import Grid, Pair, Task, TaskSet
from arcring.telemetry.records import Record

NEAR_MISS_SHARE = 0.05
MAX_DEMONSTRATIONS = 20  # Of a task on the page. Generated sets have hundreds.
_BEST_TO_WORST = ("solved", "unknown", "near_miss", "wrong", "wrong_size", "unanswered")


class TaskStore:
    """The tasks that a page shows. Each source is read once, and each task stored once for all runs."""

    def __init__(self) -> None:
        self.shown: list[Record] = []
        self.sources: dict[str, TaskSet] = {}
        self._indices: dict[bytes, int] = {}
        self._tests: dict[bytes, int] = {}

    def load(self, source: str) -> TaskSet:
        if source not in self.sources:
            self.sources[source] = load_source(source)
        return self.sources[source]

    def find(self, source: str, ids: Sequence[str]) -> dict[str, tuple[int, Task]]:
        """Those of `ids` that the source holds, each with its index in `shown`."""
        tasks, wanted, found = self.load(source), set(ids), {}
        for task in (tasks[row] for row, task_id in enumerate(tasks.ids) if task_id in wanted):
            digest = task_digest(task.id, task.demos, task.tests)
            if digest not in self._indices:
                self._indices[digest] = len(self.shown)
                # Two results are compared on the tasks that have the same id and tests, whatever their sources.
                identity = self._tests.setdefault(task_digest(task.id, (), task.tests), len(self._tests))
                grids = {"train": _pairs(task.demos[:MAX_DEMONSTRATIONS]), "test": _pairs(task.tests)}
                self.shown.append(grids | {"demonstrations": len(task.demos), "identity": identity})
            found[task.id] = (self._indices[digest], task)
        return found


def judge_task(entries: Sequence[Sequence[Grid]], task: Task | None) -> Record:
    """The verdict on each test input, and on the task, which is that of its worst."""
    if task is None:
        tests = [_judge_test(attempts, None) for attempts in entries]
    else:
        padded = [*entries, *[()] * len(task.tests)]
        tests = [_judge_test(attempts, pair.output) for attempts, pair in zip(padded, task.tests, strict=False)]
    verdict = max((test["verdict"] for test in tests), key=_BEST_TO_WORST.index, default="unanswered")
    return {"verdict": verdict, "tests": tests}


def _judge_test(attempts: Sequence[Grid], truth: Grid | None) -> Record:
    wrong_cells = [
        int(np.count_nonzero(attempt != truth)) if truth is not None and attempt.shape == truth.shape else None
        for attempt in attempts
    ]
    fewest = min((count for count in wrong_cells if count is not None), default=None)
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


def _pairs(pairs: Sequence[Pair]) -> list[list[str]]:
    return [[_digits(grid) for grid in pair if grid is not None] for pair in pairs]


def _digits(grid: Grid) -> str:
    """Rows of digits, joined by spaces. An attempt that was not a grid has none."""
    text, width = (grid.astype(np.uint8) + ord("0")).tobytes().decode(), grid.shape[1]
    return " ".join(text[start : start + width] for start in range(0, len(text), width or 1))
