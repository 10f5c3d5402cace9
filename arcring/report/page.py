"""One HTML file with its style, scripts and data inside."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from string import Template

from arcring import __version__
from arcring.errors import UserError
from arcring.report.answers import NEAR_MISS_SHARE, TaskStore
from arcring.report.runs import describe_run, run_names
from arcring.telemetry.records import Record, plain

_SCRIPTS = ("common.js", "summary.js", "charts.js", "tasks.js")


def gather(folders: Sequence[Path]) -> Record:
    """All that the page shows of these run folders."""
    store = TaskStore()
    try:
        runs = [describe_run(folder, name, store) for folder, name in zip(folders, run_names(folders), strict=True)]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}. Check the run folder's files.") from error
    return plain({"runs": runs, "tasks": store.shown, "near_miss_share": NEAR_MISS_SHARE})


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
