"""Submissions. arcring writes Kaggle's JSON, and also reads Kaggle 2020's CSV and ARC Prize's file for each task.

The candidates from which `arcring solve` chose a submission's attempts are read here too.
"""

import contextlib
import csv
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from arcring.errors import UserError
from arcring.tasks.documents import JSON_SUFFIX, SourceFile, Text, listings, named_file
from arcring.tasks.formats import holds_pairs
from arcring.tasks.task import Grid, Task, TaskSet
from arcring.tasks.values import (
    count,
    describe,
    outline,
    parse_fields,
    parse_grid,
    parse_list,
    plain_key,
    printable,
    some,
)

logger = logging.getLogger(__name__)

Submission: TypeAlias = dict[str, list[tuple[Grid, Grid]]]

_ANSWER_FORM = '{"attempt_1": grid, "attempt_2": grid}'
_ROW_FORM = "a row is TASK_0,|12|34| |56|78| under the header output_id,output"
_EXPECTED = f"a submission is {{task_id: [{_ANSWER_FORM}, ...]}} in JSON, or CSV with the columns output_id and output"
_OUTPUT_ID = re.compile(r"(.+)_([0-9]{1,9})")
_NO_GRID: Grid = np.zeros((0, 0), np.uint8)  # Stands for an attempt that is missing or invalid. It equals no solution.
_MAX_UNANSWERED = 100  # The most test inputs of one task that numbered answers may skip.
_LINES_TO_THE_HEADER = 20
_SMALL_OUTPUT = 9  # A model may write a grid of up to this many cells by chance.
_LINE_FORM = 'a line of `arcring solve --candidates` is {"task": id, "test": number, "candidates": [...]}'
_CANDIDATE_FORM = '{"grid": grid, "votes": number, ...}'
_FIGURES = ("votes", "log_probability", "rescored_log_probability", "network_votes", "network_log_probability")
_SAME_SOLVE = "Give the files of one solve, and several candidates files in the order of their submissions."


class StoredCandidate(NamedTuple):
    grid: Grid
    figures: dict[str, float]
    """Its votes, and those of its log-probabilities that were computed."""


StoredCandidates: TypeAlias = dict[tuple[str, int], list[StoredCandidate]]  # (task id, test input) -> best first


def as_json(submission: Submission) -> dict[str, list[dict[str, list[list[int]]]]]:
    return {
        task_id: [{"attempt_1": first.tolist(), "attempt_2": second.tolist()} for first, second in entries]
        for task_id, entries in sorted(submission.items())
    }


def submission_text(submission: Submission) -> str:
    return json.dumps(as_json(submission), separators=(",", ":")) + "\n"


def read_submission(path: Path | str) -> Submission:
    """Read a submission file, the one in a folder or zip archive, or a folder with a file for each task."""
    path, collector = Path(path), _Collector()
    entry = named_file(path) or _only_submission(path)
    if entry:
        _read_file(entry, collector)
    else:
        _read_task_files(path, collector)
    for warning in collector.warnings():
        logger.warning("%s: %s", entry.name if entry else path, warning)
    return collector.submission


def read_candidates(path: Path, submission_path: Path | None = None) -> tuple[Submission, StoredCandidates]:
    """Read candidates and their submission, whose attempts must be the first two. Without one, they make it."""
    given = None if submission_path is None else read_submission(submission_path)
    answers = {(task_id, test): pair for task_id, pairs in (given or {}).items() for test, pair in enumerate(pairs)}
    candidates: StoredCandidates = {}
    firsts: dict[str, dict[int, list[Grid]]] = defaultdict(dict)
    for place, key, ranked in _candidate_lines(path):
        if key in candidates:
            raise UserError(f"{place} has a line already. Remove one.")
        if given is not None and key not in answers:
            raise UserError(f"{place} has no answer in {submission_path}. {_SAME_SOLVE}")
        candidates[key], grids = ranked, [each.grid for each in ranked[:2]]
        if given is not None and not _are_attempts(grids, answers[key]):
            raise UserError(f"{place}: its first candidates are not the attempts in {submission_path}. {_SAME_SOLVE}")
        firsts[key[0]] |= {key[1]: grids} if grids else {}
    if missing := [f"{task_id}[{test}]" for task_id, test in answers if (task_id, test) not in candidates]:
        lacks = f"{count(len(missing), 'test input')} that {submission_path} answers: {some(missing)}"
        raise UserError(f"{path} has no line for {lacks}. It may be cut short. {_SAME_SOLVE}")
    if given is not None:
        return given, candidates
    collector = _Collector()
    for task_id, attempts in firsts.items():
        collector.add(task_id, attempts, f"{path}: task {task_id!r}")
    return collector.submission, candidates


def _are_attempts(grids: Sequence[Grid], attempts: tuple[Grid, Grid]) -> bool:
    """A single candidate is both attempts. Where there is none, the attempts are placeholders of zeros."""
    if not grids:
        return not any(attempt.any() for attempt in attempts)
    return all(map(np.array_equal, (grids[0], grids[-1]), attempts))


def _candidate_lines(path: Path) -> Iterator[tuple[str, tuple[str, int], list[StoredCandidate]]]:
    """The place, test input and candidates of each line."""
    if not (entry := named_file(path)):
        raise UserError(f"{path} is a folder or an archive. Name the candidates file in it.")
    with entry.open() as stream:
        for number, value in Text(stream, entry.name).values(_LINE_FORM):
            place = f"{entry.name}: line {number}"
            task_id, test, listed = (_member(value, name) for name in ("task", "test", "candidates"))
            if not (isinstance(task_id, str) and isinstance(listed, list)):
                raise UserError(f"{place} is {outline(value)}, but {_LINE_FORM}.")
            if type(test) is not int or test < 0:
                raise UserError(f'{place}: "test" is {describe(test)}, but should be an integer from 0.')
            place += f": {printable(task_id)}[{test}]"
            ranked = [_candidate(each, f"{place}.candidates[{at}]") for at, each in enumerate(listed)]
            yield place, (task_id, test), ranked


def _candidate(value: Any, place: str) -> StoredCandidate:
    fields = parse_fields(value, place, f"a candidate is {_CANDIDATE_FORM}")
    figures = {name: figure for name in _FIGURES if (figure := fields.get(plain_key(name))) is not None}
    for name, figure in figures.items():
        if type(figure) not in (int, float):
            raise UserError(f"{place}.{name} is {describe(figure)}, but should be a number or null.")
    return StoredCandidate(parse_grid(fields.get("grid"), f"{place}.grid"), figures)


def refuse_other_tasks(submission: Submission, tasks: TaskSet, name: str, source: str) -> None:
    """Raise if the submission `name` was made for other tasks than those of `source`. Gaps are allowed."""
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
    # Reordering the test inputs moves at least two answers. Dropping an input may move only one.
    return misplaced >= (1 if len(answers) < len(task.tests) else 2)


def _symmetries(grid: Grid) -> list[Grid]:
    return [side[::down, ::across] for side in (grid, grid.T) for down in (1, -1) for across in (1, -1)]


def _content(grid: Grid) -> tuple[tuple[int, ...], bytes]:
    return grid.shape, grid.tobytes()


class _Collector:
    """Builds a submission, and gathers what to warn about. An attempt that is not a grid counts as wrong."""

    def __init__(self) -> None:
        self.submission: Submission = {}
        self._places: dict[str, list[str]] = defaultdict(list)
        self._invalid: list[str] = []
        self._first_cause = ""

    def add(self, task_id: str, answers: Mapping[int, Sequence[Any]], place: str) -> None:
        """`answers` has the attempts for each test input, by its number."""
        tests = max(answers, default=-1) + 1
        if tests > len(answers) + _MAX_UNANSWERED:
            raise UserError(
                f"{place} answers test input {tests - 1:,} and skips over {_MAX_UNANSWERED} before it, which is the "
                "limit. Test inputs are numbered from 0 within each task."
            )
        self.submission[task_id] = entries = [(_NO_GRID, _NO_GRID)] * tests
        for index, attempts in sorted(answers.items()):
            where = f"{task_id}[{index}]"
            grids = [self._grid(value, f"{where}.attempt_{at}") for at, value in enumerate(attempts[:2], 1)]
            entries[index] = (grids[0], grids[-1])
            if len(attempts) > 2:
                self._places["attempts beyond the two that count"].append(where)
        for index in sorted(set(range(tests)) - answers.keys()):
            self._places["no attempt, which is unsolved"].append(f"{task_id}[{index}]")

    def add_json(self, task_id: str, value: Any, place: str) -> None:
        """Add a task's list of answers. In ARC Prize's form an attempt is an object that names its test input."""
        entries = [] if value is None else parse_list(value, place, f"{_ANSWER_FORM}, one for each test input")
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
            return _NO_GRID


def _attempts(entry: Any, place: str) -> list[Any]:
    if entry in (None, {}, []):
        return [None]
    fields = parse_fields(entry, place, f"an answer is {_ANSWER_FORM}")
    if "attempt1" not in fields and "attempt2" not in fields:
        raise UserError(f'{place} has no "attempt_1", but an answer is {_ANSWER_FORM}.')
    if "attempt0" in fields:
        raise UserError(f'{place} has an "attempt_0", but attempts are numbered from 1: {_ANSWER_FORM}.')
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


def _only_submission(path: Path) -> SourceFile | None:
    """The one file under `path` that holds all answers, if it is not a folder of files for each task."""
    entries = itertools.chain.from_iterable(listings(path, []))
    files = [entry for entry in entries if JSON_SUFFIX.search(entry.path.name) or entry.path.suffix.lower() == ".csv"]
    for name in ("submission.json", "submission.csv"):
        found = [entry for entry in files if entry.path.name.lower() == name]
        if len(found) > 1:
            choices = some([entry.name for entry in found], 10)
            raise UserError(f"{path}: holds {len(found)} files named {name}. Give one of {choices}")
        if found:
            return found[0]
    return files[0] if len(files) == 1 else None


def _read_file(entry: SourceFile, collector: _Collector) -> None:
    with entry.open() as stream:
        text = Text(stream, entry.name)
        if not text.is_json:
            _read_csv(text, collector)
            return
        value = text.only_value(_EXPECTED)
    if _are_answers(value):
        value = {entry.stem: value}
    if not _is_submission(value):
        raise UserError(f"{entry.name}: holds {'tasks' if holds_pairs(value) else outline(value)}, but {_EXPECTED}.")
    for task_id, answers in value.items():
        collector.add_json(task_id, answers, f"{entry.name}: task {task_id!r}")


def _is_submission(value: Any) -> bool:
    """Whether `value` looks like a submission, even a faulty one."""
    if not isinstance(value, Mapping):
        return False
    if any(_are_answers(member) or _are_answers([member]) for member in value.values()):
        return True
    return all(isinstance(member, list | None) for member in value.values()) and not holds_pairs(value)


def _are_answers(value: Any) -> bool:
    """Whether `value` is one task's list of answers."""
    return isinstance(value, list) and any(
        plain_key(key).startswith("attempt") for answer in value if isinstance(answer, Mapping) for key in answer
    )


def _read_task_files(path: Path, collector: _Collector) -> None:
    """Read a folder with a file for each task, as arc-agi-benchmarking writes it. Its results.json is skipped."""
    origins: dict[str, SourceFile] = {}
    others = []
    for entry in itertools.chain.from_iterable(listings(path, [])):
        value = None
        if JSON_SUFFIX.search(entry.path.name):
            with entry.open() as stream:
                value = Text(stream, entry.name).only_value(f"a task's answers are [{_ANSWER_FORM}, ...]")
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


def _read_csv(text: Text, collector: _Collector) -> None:
    """Read the form of Kaggle's competition of 2020."""
    tasks: dict[str, dict[int, list[Any]]] = defaultdict(dict)
    for place, output_id, output in _csv_rows(text):
        if not (match := _OUTPUT_ID.fullmatch(output_id)) or "\ufffd" in output_id:
            raise UserError(f"{place}: the output_id is {describe(output_id)}, but {_ROW_FORM}, in UTF-8.")
        answers, index = tasks[match[1]], int(match[2])
        if index in answers:
            raise UserError(f"{place}: {output_id!r} has a row already. Remove one.")
        answers[index] = [_csv_grid(attempt) for attempt in output.split()] or [[]]
    if not tasks:
        raise UserError(f"{text.name}: holds no answers, but {_ROW_FORM}.")
    for task_id, answers in tasks.items():
        collector.add(task_id, answers, f"{text.name}: task {task_id!r}")


def _csv_grid(text: str) -> Any:
    if not re.fullmatch(r"\|?[0-9][0-9|]*", text):
        return text
    return [list(map(int, row)) for row in text.strip("|").split("|")]


def _csv_rows(text: Text) -> Iterator[tuple[str, str, str]]:
    """The place, output_id and output of each row."""
    lines = text.lines()
    head = list(itertools.islice(lines, _LINES_TO_THE_HEADER))
    start, delimiter, header = _header(head, text)
    columns = [header.index("outputid"), header.index("output")]
    for number, line in itertools.chain(head[start:], lines):
        place = f"{text.name}: line {number}"
        try:
            cells = _cells(line, delimiter)
        except csv.Error as error:
            raise UserError(f"{place} is not CSV ({error}): {_ROW_FORM}.") from None
        if not any(cells) or list(map(plain_key, cells)) == header:
            continue
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise UserError(f"{place} has {count(len(cells), 'column')}, but {_ROW_FORM}.")
        yield place, cells[columns[0]], cells[columns[1]]


def _header(head: list[tuple[int, str]], text: Text) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the delimiter, and the columns' names. The header may be missing."""
    for (index, (_, line)), delimiter in itertools.product(enumerate(head), ",;\t"):
        cells = _cells(line[:1000], delimiter)  # A file of another kind may have lines that are too long for CSV.
        if {"outputid", "output"} <= set(names := list(map(plain_key, cells))):
            return index + 1, delimiter, names
        if len(cells) == 2 and _OUTPUT_ID.fullmatch(cells[0]) and cells[1][:1] in ("|", ""):
            return index, delimiter, ["outputid", "output"]
    raise text.refusal(_EXPECTED)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
