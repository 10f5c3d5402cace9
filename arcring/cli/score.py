"""arcring score SUBMISSION --tasks SRC [--json]"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from arcring.config.request import parse_flags
from arcring.errors import UserError
from arcring.files import user_path
from arcring.tasks.scoring import interval_text, score_submission, size_label, task_scores
from arcring.tasks.sources import load_source
from arcring.tasks.submission import read_submission, refuse_other_tasks
from arcring.tasks.values import count


@dataclass(frozen=True)
class Options:
    """Score a submission. A test input is solved if either attempt has the right size and every cell right."""

    submission: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="SUBMISSION")]
    """Kaggle's JSON or CSV, or a folder or zip archive with one submission.json or an answer file for each task."""
    tasks: Annotated[str, tyro.conf.arg(metavar="SRC")]
    """The tasks with their solutions: arc1:train, arc1:eval, arc2:train, arc2:eval, a folder or a file."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object, which also lists each task's score."""


def main(argv: Sequence[str]) -> None:
    options = parse_flags(Options, "score", argv)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    submission, tasks = read_submission(user_path(options.submission)), load_source(options.tasks)
    refuse_other_tasks(submission, tasks, str(options.submission), options.tasks)
    try:
        scores = score_submission(submission, tasks) | {"per_task": task_scores(submission, tasks)}
    except UserError as error:
        raise UserError(f"{options.tasks}: {error}") from None
    print(json.dumps(scores, indent=2) if options.json else _as_text(scores))


def _as_text(scores: dict[str, Any]) -> str:
    tests, tasks = scores["test_inputs"], scores["tasks"]
    notes = {
        "score": f"95% interval {interval_text(scores)}",
        "pass_at_1": "with the first attempt only",
        "per_output": f"{round(scores['per_output'] * tests):,} of {count(tests, 'test input')}",
        "fully_solved": f"{round(scores['fully_solved'] * tasks):,} of {count(tasks, 'task')}",
    }
    rows = [(name, scores[name], note) for name, note in notes.items()]
    for group in scores["by_size"]:
        note = f"95% interval {interval_text(group)}, on {count(group['tasks'], 'task')}"
        rows.append((f"side {size_label(group)}", group["score"], note))
    return "\n".join(f"{name:<14}{share:.4f}   {note}" for name, share, note in rows)
