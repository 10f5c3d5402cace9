"""What the page shows of a run or a submission. A part of a run that cannot be read becomes a note."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from arcring.errors import UserError
from arcring.report.answers import TaskStore, judge_task
from arcring.report.curves import Curves
from arcring.tasks.scoring import mismatches, score_submission
from arcring.tasks.submission import read_submission, refuse_other_tasks
from arcring.telemetry import records
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, STATUS_FILE, Record

logger = logging.getLogger(__name__)

_BEGINNINGS = ("start", "resume")


def run_names(folders: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell the runs apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    for length in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*parts[-length:])) for parts in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def is_run(path: Path) -> bool:
    return any((path / entry).exists() for entry in ("config.json", METRICS_FILE, STATUS_FILE, "results"))


def describe_submission(path: Path, name: str, source: str, store: TaskStore) -> Record:
    """As a run that has only one result. A task that the submission lacks is shown as unanswered."""
    submission, tasks = read_submission(path), store.load(source)
    notes: list[str] = []
    found = store.find(source, [task_id for task_id, tests in zip(tasks.ids, tasks.test_counts, strict=True) if tests])
    refuse_other_tasks(submission, tasks, str(path), source)
    scores: Record = {"source": source}
    if any(all(pair.output is not None for pair in task.tests) for _, task in found.values()):
        scores |= score_submission(submission, tasks)
        notes += mismatches(submission, tasks)
    answers = [
        {"id": task_id, "task": index, "absent": task_id not in submission}
        | judge_task(submission.get(task_id, ()), task)
        for task_id, (index, task) in found.items()
    ]
    result = {"name": Path(source).name or source, "scores": scores, "answers": answers, "notes": notes}
    return {"name": name, "kind": "submission", "curves": [], "events": [], "results": [result]}


def describe_run(folder: Path, name: str, store: TaskStore, other_source: str | None) -> Record:
    """`other_source` stands in for a source of the run that can no longer be read."""
    notes: list[str] = []
    config = _read_object(folder / "config.json", notes)
    settings, versions = config.get("settings", {}), config.get("versions", {})
    curves = Curves(records.iterate_records(folder / METRICS_FILE))
    if curves.skipped:
        notes.append(f"Logged steps that were skipped because they were not finite: {curves.skipped}.")
    events = _with_kills(records.read_records(folder / EVENTS_FILE))
    return {
        "name": name,
        "kind": "run",
        "state": (records.read_status(folder) or {}).get("state", "unknown"),
        **{key: config.get(key) for key in ("preset", "parameters", "total_steps")},
        "settings": settings | {f"{package} version": version for package, version in versions.items()},
        "last": curves.last,
        "curves": curves.thinned(),
        "events": [_describe_event(event) | curves.position(event.get("step", 0)) for event in events],
        "results": [_describe_result(path, store, other_source, notes) for path in _result_folders(folder, settings)],
        "notes": notes,
    }


def run_files(folder: Path) -> list[Path]:
    """The files that `describe_run` reads."""
    results = _result_folders(folder, _read_object(folder / "config.json", None).get("settings", {}))
    own = [folder / name for name in ("config.json", METRICS_FILE, EVENTS_FILE, STATUS_FILE)]
    return own + [each / name for each in results for name in ("scores.json", "protocol.json", "submission.json")]


def _with_kills(events: list[Record]) -> Iterator[Record]:
    """A job that is killed writes nothing, so its end shows only as two beginnings in a row."""
    was_running = False
    for event in events:
        begins = event.get("event") in _BEGINNINGS
        if begins and was_running:
            yield {"event": "killed", "step": event.get("step", 0), "reason": "any later steps were lost"}
        was_running = begins
        yield event


def _describe_event(event: Record) -> Record:
    try:
        time = f"{datetime.fromisoformat(event['time']).astimezone():%Y-%m-%d %H:%M:%S}"
    except (KeyError, TypeError, ValueError):
        time = ""
    details = [
        str(value) if key == "reason" else f"{key.replace('_', ' ')} {value}"
        for key, value in event.items()
        if key not in ("format", "event", "step", "time") and value is not None
    ]
    return {"event": event.get("event"), "time": time, "details": ", ".join(details)}


def _result_folders(folder: Path, settings: Record) -> list[Path]:
    # The folder's own results come first: the settings of a copied run name the original's.
    root = folder / "results"
    if not root.is_dir() and settings.get("results_dir"):
        root = Path(settings["results_dir"]).expanduser()
    return sorted({path.parent for name in ("scores.json", "submission.json") for path in root.glob(f"*/{name}")})


def _describe_result(folder: Path, store: TaskStore, other_source: str | None, run_notes: list[str]) -> Record:
    # A set without solutions has no scores, and a protocol.json in their place.
    scores = _read_object(folder / "scores.json", run_notes) or _read_object(folder / "protocol.json", run_notes)
    notes: list[str] = []
    try:
        source = _readable_source(scores.get("source"), other_source, store)
        answers = _judge_answers(folder / "submission.json", source, store, notes)
    except UserError as error:
        answers = []
        _note(notes, f"The answers cannot be shown: {error}")
    solved = sum(answer["verdict"] == "solved" for answer in answers)
    if not notes and "fully_solved" in scores and solved != round(scores["fully_solved"] * scores["tasks"]):
        _note(notes, f"The answers in {folder} do not give its scores. They or their source have changed since.")
    return {"name": folder.name, "scores": scores, "answers": answers, "notes": notes}


def _readable_source(own: str | None, other: str | None, store: TaskStore) -> str | None:
    if own is not None and other is not None:
        try:
            store.load(own)
        except UserError:
            return other
    return own or other


def _judge_answers(path: Path, source: str | None, store: TaskStore, notes: list[str]) -> list[Record]:
    submission = read_submission(path)
    found = {}
    try:
        if source is None:
            raise UserError(f"no scores.json or protocol.json in {path.parent} names their source.")
        found = store.find(source, list(submission))
        if missing := len(submission) - len(found):
            _note(notes, f"{source} no longer holds {missing} of these tasks, so only their attempts are shown.")
    except UserError as error:
        _note(notes, f"Only the attempts are shown, because the tasks cannot be read: {error}")
    answers = []
    for task_id, entries in submission.items():
        index, task = found.get(task_id, (None, None))
        answers.append({"id": task_id, "task": index, **judge_task(entries, task)})
    return answers


def _read_object(path: Path, notes: list[str] | None) -> Record:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        if notes is not None:
            _note(notes, f"{path} is damaged and was left out.")
        return {}
    records.refuse_newer_format(content, path)
    return content


def _note(notes: list[str], text: str) -> None:
    notes.append(text)
    logger.warning("%s", text)
