"""arcring report RUN_OR_SUBMISSION... [--tasks SRC] [--candidates FILE...] [--out FILE]"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from arcring.config.request import parse_flags
from arcring.errors import UserError
from arcring.files import user_path
from arcring.outputs import check_output, is_stream, write_outputs
from arcring.report.answers import TaskStore
from arcring.report.page import gather, is_earlier_page, render
from arcring.report.runs import is_run
from arcring.tasks.documents import archive_around
from arcring.tasks.sources import source_reads
from arcring.telemetry.console import configure_logging


@dataclass(frozen=True)
class Options:
    """Write one HTML page with the scores, answers and curves of runs and submissions, and compare them."""

    runs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="RUN_OR_SUBMISSION")]
    """Run folders, finished or still running, and submissions in any form that `arcring score` reads."""
    tasks: Annotated[str | None, tyro.conf.arg(metavar="SRC")] = None
    """The tasks that the submissions answer. They also score a run whose own tasks lack solutions or have gone."""
    candidates: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="FILE [FILE ...]")] = ()
    """Files of `arcring solve --candidates`, in the order of their submissions. A file without a submission is shown
    alone, with its first two candidates as the attempts."""
    out: Path | None = None
    """The page to write. By default report.html in the first run folder, or else beside the first submission."""


def main(argv: Sequence[str]) -> None:
    options = parse_flags(Options, "report", argv)
    configure_logging(is_main=True)
    if not (options.runs or options.candidates):
        raise UserError("name at least one run folder or submission, as in: arcring report checkpoints/demo")
    runs, candidates = list(map(user_path, options.runs)), list(map(user_path, options.candidates))
    paths = runs + candidates
    out = user_path(options.out or _default_folder(paths) / "report.html")
    if not (_is_page(out) or is_stream(out)):
        raise UserError(f"--out {out}: the report is a web page. Give a file name that ends in .html.")
    store = TaskStore(options.tasks)
    report = gather(runs, store, candidates)
    inputs = [archive_around(path) or path for path in paths]
    inputs += [file for path in paths for file in path.rglob("*") if not _is_page(file)]
    check_output("--out", out, inputs, lambda path: any(source_reads(source, path) for source in store.sources))
    write_outputs({out: render(report)}, unfinished=[out] if is_earlier_page(out, report) else [])
    for run in report["runs"]:
        for outcomes in filter(None, (result["scores"].get("outcomes") for result in run["results"])):
            print(f"{run['name']}: {outcomes}")
    print(out)


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def _default_folder(paths: Sequence[Path]) -> Path:
    first = next(filter(is_run, paths), paths[0])
    return first if first.is_dir() else (archive_around(first) or first).parent
