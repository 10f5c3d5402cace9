"""One HTML file with its style, scripts and data inside."""

import base64
import hashlib
import html
import json
import os
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from string import Template

from arcring import __version__
from arcring.errors import UserError
from arcring.report.answers import NEAR_MISS_SHARE, TaskStore, note
from arcring.report.runs import describe_run, describe_submission, is_run, run_names
from arcring.telemetry.records import Record, plain

_SCRIPTS = ("common.js", "summary.js", "comparison.js", "charts.js", "tasks.js")


def gather(paths: Sequence[Path], store: TaskStore, candidates: Sequence[Path] = ()) -> Record:
    """All that the page shows. The `candidates` go with the submissions in order, and any further ones stand alone."""
    if candidates and store.given is None:
        raise UserError(f"--candidates {candidates[0]} needs the tasks that it answers. Add --tasks SRC.")
    runs, notes, unpaired = [], list[str](), iter(candidates)
    shown = [*paths, *candidates[sum(not is_run(path) for path in paths) :]]
    for path, name in zip(shown, run_names(shown), strict=True):
        if path in paths and is_run(path):
            runs.append(describe_run(path, name, store))
        elif store.given is not None:
            runs.append(describe_submission(path, next(unpaired, None), name, store.given, store))
        else:
            cause = "has no config.json, metrics.jsonl or results" if path.is_dir() else "is not a folder"
            raise UserError(
                f"{path} {cause}. Give a run folder (the --out-dir of a training run), "
                "or a submission together with --tasks SRC."
            )
    if store.given is not None and not store.given_is_used:
        note(notes, f"--tasks {store.given} is not used: it has no solutions that any of these results lacks.")
    inputs = [*sorted(map(os.path.realpath, [*paths, *candidates])), store.given]
    made_from = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    about = {"made_from": made_from, "notes": notes, "near_miss_share": NEAR_MISS_SHARE}
    return plain({"runs": runs, "tasks": store.shown, **about})


def is_earlier_page(path: Path, report: Record) -> bool:
    """Whether the file is a page of the same inputs, which `report` brings up to date."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return report["made_from"].encode() in file.read(1024)


def render(report: Record) -> bytes:
    script = "\n".join(map(_asset, _SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        title=html.escape(f"{', '.join(run['name'] for run in report['runs'])}: arcring report"),
        made=html.escape(f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, arcring {__version__}"),
        made_from=report["made_from"],
        style=_asset("page.css"),
        # With no "<" in it, nothing in the data can end its element.
        data=json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")


def _asset(name: str) -> str:
    return (resources.files("arcring.report") / "assets" / name).read_text(encoding="utf-8")
