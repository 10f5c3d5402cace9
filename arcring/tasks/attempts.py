"""The attempts of a submission that is being read. One that is not a grid is wrong, and the others still count."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from arcring.errors import UserError
from arcring.tasks.task import Grid
from arcring.tasks.values import count, parse_fields, parse_grid, parse_list, plain_key, printable, some

Submission: TypeAlias = dict[str, list[tuple[Grid, Grid]]]
ANSWER_FORM = '{"attempt_1": grid, "attempt_2": grid}'
NO_GRID: Grid = np.zeros((0, 0), np.uint8)  # Stands for an attempt that is missing or invalid. It equals no solution.
MAX_UNANSWERED = 100  # Test inputs of one task that numbered answers may skip.


class Collector:
    """Builds a submission, and gathers what to warn about."""

    def __init__(self) -> None:
        self.submission: Submission = {}
        self._places: dict[str, list[str]] = defaultdict(list)
        self._invalid: list[str] = []
        self._first_cause = ""

    def add(self, task_id: str, answers: Mapping[int, Sequence[Any]], place: str) -> None:
        """`answers` has the attempts for each test input, by its number."""
        tests = max(answers, default=-1) + 1
        if tests > len(answers) + MAX_UNANSWERED:
            raise UserError(
                f"{place} answers test input {tests - 1:,} and skips over {MAX_UNANSWERED} before it, which is the "
                "limit. Test inputs are numbered from 0 within each task."
            )
        self.submission[task_id] = entries = [(NO_GRID, NO_GRID)] * tests
        for index, attempts in sorted(answers.items()):
            where = f"{task_id}[{index}]"
            grids = [self._grid(value, f"{where}.attempt_{at}") for at, value in enumerate(attempts[:2], 1)]
            entries[index] = (grids[0], grids[-1])
            if len(attempts) > 2:
                self._places["attempts beyond the two that count"].append(where)
        for index in sorted(set(range(tests)) - answers.keys()):
            self._places["no attempt, which is unsolved"].append(f"{task_id}[{index}]")

    def add_json(self, task_id: str, value: Any, place: str) -> None:
        """A task's list of answers. ARC Prize's attempts are objects, which also give their test input's number."""
        entries = [] if value is None else parse_list(value, place, f"{ANSWER_FORM}, one for each test input")
        answers = [_attempts(entry, f"{place}: [{index}]") for index, entry in enumerate(entries)]
        numbers = [_pair_index(attempts, index) for index, attempts in enumerate(answers)]
        if len(set(numbers)) < len(numbers):
            self._places["a repeated pair_index, taken in the file's order"] += (f"{task_id}[{n}]" for n in numbers)
            numbers = list(range(len(numbers)))
        for number, attempts in zip(numbers, answers, strict=True):
            if len(attempts) == 1 and not isinstance(attempts[0], Mapping | None):
                self._places['no "attempt_2", which Kaggle requires'].append(f"{task_id}[{number}]")
        self.add(task_id, {n: list(map(_answer, each)) for n, each in zip(numbers, answers, strict=True)}, place)

    def warnings(self) -> Iterator[str]:
        if self._invalid:
            yield (
                f"counted as wrong: {count(len(self._invalid), 'empty or invalid attempt')}, {some(self._invalid)}. "
                + printable(self._first_cause)
            )
        for warning, places in self._places.items():
            yield f"{count(len(places), 'answer')} with {warning}: {some(places)}."

    def _grid(self, value: Any, place: str) -> Grid:
        try:
            return parse_grid(value, place)
        except UserError as error:
            self._invalid.append(place)
            self._first_cause = self._first_cause or str(error)
            return NO_GRID


def _attempts(entry: Any, place: str) -> list[Any]:
    if entry in (None, {}, []):
        return [None]
    fields = parse_fields(entry, place, f"an answer is {ANSWER_FORM}")
    if "attempt1" not in fields and "attempt2" not in fields:
        raise UserError(f'{place} has no "attempt_1", but an answer is {ANSWER_FORM}.')
    if "attempt0" in fields:
        raise UserError(f'{place} has an "attempt_0", but attempts are numbered from 1: {ANSWER_FORM}.')
    later = [value for key, value in fields.items() if re.fullmatch(r"attempt(?![12]$)\d+", key)]
    if "attempt2" not in fields and not later:
        return [fields["attempt1"]]
    return [fields.get("attempt1"), fields.get("attempt2"), *later]


def _member(value: Any, name: str) -> Any:
    return {plain_key(key): item for key, item in value.items()}.get(name) if isinstance(value, Mapping) else None


def _pair_index(attempts: Sequence[Any], default: int) -> int:
    numbers = (str(_member(_member(attempt, "metadata"), "pairindex")) for attempt in attempts)
    return next((int(float(text)) for text in numbers if re.fullmatch(r"[0-9]{1,9}(\.0)?", text)), default)


def _answer(attempt: Any) -> Any:
    if not isinstance(attempt, Mapping):
        return attempt
    answer = _member(attempt, "answer")
    if isinstance(answer, str):  # A language model's reply.
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(answer)
    return answer
