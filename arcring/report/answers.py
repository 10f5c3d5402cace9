"""A run's answers beside the tasks, with a verdict on each."""

from collections.abc import Sequence

import numpy as np

from arcring.tasks.sources import load_source
from arcring.tasks.task import Grid, Pair, Task, TaskSet
from arcring.telemetry.records import Record

NEAR_MISS_SHARE = 0.05
_BEST_TO_WORST = ("solved", "unknown", "near_miss", "wrong", "wrong_size", "unanswered")


class TaskStore:
    """The tasks that a page shows. Each source is read once, and each task stored once for all runs."""

    def __init__(self) -> None:
        self.shown: list[Record] = []
        self._sources: dict[str, TaskSet] = {}
        self._indices: dict[tuple[str, str], int] = {}

    def find(self, source: str, ids: Sequence[str]) -> dict[str, tuple[int, Task]]:
        """Those of `ids` that the source holds, each with its index in `shown`."""
        if source not in self._sources:
            self._sources[source] = load_source(source)
        tasks, wanted, found = self._sources[source], set(ids), {}
        for task in (tasks[row] for row, task_id in enumerate(tasks.ids) if task_id in wanted):
            if (source, task.id) not in self._indices:
                self._indices[source, task.id] = len(self.shown)
                self.shown.append({"train": _pairs(task.demos), "test": _pairs(task.tests)})
            found[task.id] = (self._indices[source, task.id], task)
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
    if not attempts:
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
    """Rows of digits, joined by spaces."""
    text, width = (grid.astype(np.uint8) + ord("0")).tobytes().decode(), grid.shape[1]
    return " ".join(text[start : start + width] for start in range(0, len(text), width))
