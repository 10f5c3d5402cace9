"""One HTML file with its style, scripts and data inside."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from string import Template

from arcring import __version__
from arcring.errors import UserError
from arcring.report.answers import NEAR_MISS_SHARE, TaskStore
from arcring.report.runs import describe_run, describe_submission, is_run, run_names
from arcring.telemetry.records import Record, plain

_SCRIPTS = ("common.js", "summary.js", "comparison.js", "charts.js", "tasks.js")
_BEGINNING = re.compile(rb"<!doctype html>\s*<html[^>]*>\s*<head>(\s*<meta[^>]*>)+\s*<title>[^<]*: arcring report<")


def gather(paths: Sequence[Path], source: str | None = None, store: TaskStore | None = None) -> Record:
    """All that the page shows of these run folders and submissions. `source` has the submissions' tasks."""
    store, runs = store or TaskStore(), []
    if source is not None:
        store.load(source)
    try:
        for path, name in zip(paths, run_names(paths), strict=True):
            if is_run(path):
                runs.append(describe_run(path, name, store, source))
            elif source is not None:
                runs.append(describe_submission(path, name, source, store))
            else:
                cause = "has no config.json, metrics.jsonl or results" if path.is_dir() else "is not a folder"
                raise UserError(
                    f"{path} {cause}. Give a run folder (the --out-dir of a training run), "
                    "or a submission together with --tasks SRC."
                )
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}. Check the run folder's files.") from error
    return plain({"runs": runs, "tasks": store.shown, "near_miss_share": NEAR_MISS_SHARE})


def is_report(path: Path) -> bool:
    """Whether arcring wrote this page, in any release."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_BEGINNING.match(file.read(1 << 20)))


def render(report: Record) -> bytes:
    script = "\n".join(map(_asset, _SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        title=html.escape(f"{', '.join(run['name'] for run in report['runs'])}: arcring report"),
        made=html.escape(f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, arcring {__version__}"),
        style=_asset("page.css"),
        # With no "<" in it, nothing in the data can end its element.
        data=json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")


def _asset(name: str) -> str:
    return (resources.files("arcring.report") / "assets" / name).read_text(encoding="utf-8")
