"""`arcring report RUN... [--out FILE]`: one self-contained HTML page about one or more runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from arcring.config.request import parse_flags
from arcring.errors import UserError
from arcring.files import user_path, write_atomically
from arcring.report.page import gather, render
from arcring.telemetry.console import configure_logging


@dataclass(frozen=True)
class Options:
    """Write one HTML page with the curves, interruptions, scores and answers of one or more runs."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders, finished or still running."""
    out: Path | None = None
    """The page to write. By default report.html in the first run folder."""


def main(argv: Sequence[str]) -> None:
    options = parse_flags(Options, "report", argv)
    configure_logging(is_main=True)
    if not options.runs:
        raise UserError("name at least one run folder, as in: arcring report checkpoints/demo")
    runs = [user_path(run) for run in options.runs]
    out = user_path(options.out or runs[0] / "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out}: the report is a web page. Give a file name that ends in .html.")
    page = render(gather(runs))
    try:
        write_atomically(out, page)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}. Choose another place with --out.") from error
    print(out)
