"""What the page shows of a run or a submission. A part of a run that cannot be read becomes a note."""

import os
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from arcring.config.values import GRID_SETTINGS
from arcring.report.answers import TaskStore, judge_evaluation, judge_submission, note
from arcring.report.curves import Curves
from arcring.tasks.scoring import wilson_interval
from arcring.tasks.submission import read_candidates, read_submission
from arcring.telemetry import records
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, STATUS_FILE, Record

_BEGINNINGS = ("start", "resume")
_SUMMARIES = ("scores.json", "protocol.json")  # A set without solutions has the second in place of the first.
_SUBMISSION = "submission.json"


class _Evaluation(NamedTuple):
    """One evaluation's files, current or replaced."""

    file: Path
    summary: Record
    submission: Path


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


def describe_submission(path: Path, candidates: Path | None, name: str, source: str, store: TaskStore) -> Record:
    """A submission is shown as a run with one result and no curves. Candidates without one are also the `path`."""
    if candidates is None:
        judged = judge_submission(read_submission(path), {}, str(path), source, store)
    else:
        submission, ranked = read_candidates(candidates, None if path == candidates else path)
        judged = judge_submission(submission, ranked, str(path), source, store)
    result = {"name": Path(source).name or source, "others": [], **judged}
    return {"name": name, "kind": "submission", "curves": [], "events": [], "results": [result]}


def describe_run(folder: Path, name: str, store: TaskStore) -> Record:
    notes: list[str] = []
    config = _read_object(folder / "config.json", notes)
    settings, versions = config.get("settings", {}), config.get("versions", {})
    if settings.get("pretrained"):
        settings = {name: value for name, value in settings.items() if name not in GRID_SETTINGS}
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
        "results": [
            _describe_results(each, config.get("run_id"), curves.evaluated.get(each.name, {}), store, notes)
            for each in _result_folders(folder, settings)
        ],
        "notes": notes,
    }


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
    return sorted({path.parent for name in (*_SUMMARIES, _SUBMISSION) for path in root.glob(f"*/{name}")})


def _describe_results(folder: Path, run_id: str | None, logged: Record, store: TaskStore, notes: list[str]) -> Record:
    """The run's result on one set, with a list of the other evaluations in the set's folder."""
    evaluations = list(_evaluations(folder, notes)) or [_Evaluation(folder, {}, folder / _SUBMISSION)]
    chosen = _result_of_run(evaluations, run_id, logged)
    result = judge_evaluation(chosen.submission, chosen.summary, store)
    scores = result["scores"]
    if scores.get("score") is not None and scores.get("by_solver"):
        scores["model_interval"] = wilson_interval(scores["by_solver"]["model"], scores["tasks"])
    others = [
        {
            "file": str(each.file.relative_to(folder)),
            "origin": _origin(each.summary, run_id),
            "scores": _scores_of(each, store),
        }
        for each in evaluations
        if each is not chosen
    ]
    return {"name": folder.name, "origin": _origin(chosen.summary, run_id), "others": others, **result}


def _evaluations(folder: Path, notes: list[str]) -> Iterator[_Evaluation]:
    """The current one, then the numbered backups from the newest, then those that older releases moved aside."""
    places = [(folder, ending) for ending in records.result_endings(folder)]
    places += [(aside, "") for aside in sorted(folder.glob("earlier*/*/"))]
    for place, ending in places:
        # If the next evaluation gave the same answers, they got no backup, and its file holds them.
        if not ending or (place / f"{_SUBMISSION}{ending}").exists():
            submission = place / f"{_SUBMISSION}{ending}"
        for file in (place / f"{name}{ending}" for name in _SUMMARIES):
            if summary := _read_object(file, notes):
                yield _Evaluation(file, summary, submission)
                break


def _result_of_run(evaluations: Sequence[_Evaluation], run_id: str | None, logged: Record) -> _Evaluation:
    """The newest evaluation that the run made itself, or else that of its latest weights."""
    ours = [each for each in evaluations if not _is_of_other_run(each.summary, run_id)]
    own = [each for each in ours if each.summary.get("eval_only") is False]
    # Older files do not say what wrote them. The run's own agrees with its log, and came before any --eval-only.
    own += [
        each
        for each in reversed(ours)
        if "eval_only" not in each.summary
        and all(each.summary.get(key) == logged.get(key) for key in ("step", "score"))
    ]
    return own[0] if own else max(ours or evaluations, key=lambda each: each.summary.get("step", 0))


def _is_of_other_run(summary: Record, run_id: str | None) -> bool:
    return run_id is not None and summary.get("run_id", run_id) != run_id


def _origin(summary: Record, run_id: str | None) -> str | None:
    """What made an evaluation, if it is known not to be the run itself."""
    if _is_of_other_run(summary, run_id):
        return "another run"
    return "--eval-only" if summary.get("eval_only") else None


def _scores_of(evaluation: _Evaluation, store: TaskStore) -> Record:
    """The recorded scores. Without any, its answers are scored now, provided that they have not been replaced."""
    summary, path = evaluation.summary, evaluation.submission
    if "score" in summary or not path.is_file():
        return summary
    if summary.get("submission_crc32") not in (None, zlib.crc32(path.read_bytes())):
        return summary
    return judge_evaluation(path, summary, store)["scores"]


def _read_object(path: Path, notes: list[str]) -> Record:
    return records.read_object(path, partial(note, notes)) or {}
