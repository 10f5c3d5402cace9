"""The folder `results/NAME` of an evaluation: whose results it holds, and keeping them when other work comes.

A series is what one command gives again and again: a run's own evaluations of a set, or those of one --eval-only.
Results replace those of their own series. Any others move to `earlier/SERIES`, which holds the newest of that series.
"""

import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from arcring.errors import UserError
from arcring.files import write_json
from arcring.inference.journal import digest
from arcring.inference.outputs import read_object, record_of

logger = logging.getLogger(__name__)

SUBMISSION = "submission.json"
SUMMARIES = ("scores.json", "protocol.json")
RECORD = ".work.json"
RUN_JOURNAL, EVAL_ONLY_JOURNAL = ".partial", ".eval-only"


def summary_of(path: Path) -> dict[str, Any]:
    """The content of a scores.json or protocol.json that an evaluation wrote, and otherwise nothing."""
    content = read_object(path)
    return content if content.keys() >= {"format", "name", "step", "protocol"} else {}


def refuse_foreign_results(folder: Path) -> None:
    for path in (folder, *folder.parents):
        if path.is_file():
            raise UserError(
                f"{path} is a file, but the results need {folder}. Move it, or choose another --results-dir."
            )
    present = [folder / name for name in SUMMARIES if (folder / name).exists()]
    foreign = [path for path in present if not summary_of(path)]
    traces = [
        *present,
        record_of(folder / SUBMISSION),
        *(folder / name for name in (RECORD, RUN_JOURNAL, EVAL_ONLY_JOURNAL)),
    ]
    if (folder / SUBMISSION).exists() and not any(path.exists() for path in traces):
        foreign.append(folder / SUBMISSION)
    if foreign:
        raise UserError(
            f"{foreign[0]} was not written by arcring, and the results would overwrite it. "
            "Move it, or choose another --results-dir."
        )


@contextmanager
def replacing_results(folder: Path, series: str, work: str, own_set: tuple[str, set[str]] | None) -> Iterator[None]:
    """Make room for the results of `work`, and record them once they are written.

    `own_set` is the source and the task ids of a run's own evaluation. It recognises results that have no record.
    """
    record = _valid_record(folder)
    if record.get("work") == work:
        series = record["series"] if own_set is None else series  # A run's results stay its own when they are repeated.
    elif record.get("series") != series and not _is_unrecorded_own(folder, own_set):
        keep_results_aside(folder)
    record = {"format": 1, "series": series, "work": work}
    write_json(folder / RECORD, record)  # With no digests, it owns whatever a kill leaves.
    yield
    write_json(folder / RECORD, record | {"digests": _digests(folder)})


def keep_results_aside(folder: Path) -> None:
    if not (digests := _digests(folder)):
        return
    homes = (folder / f"earlier{'_' * number}" for number in itertools.count())  # A user's file may have the name.
    aside = next(home for home in homes if home.is_dir() or not os.path.lexists(home))
    aside /= _valid_record(folder).get("series") or digest(digests)
    aside.mkdir(parents=True, exist_ok=True)
    for name in SUMMARIES if SUBMISSION in digests else ():  # They describe the submission that is about to go.
        (aside / name).unlink(missing_ok=True)
    for name in digests:
        with suppress(FileNotFoundError):  # A run and an --eval-only may both be here.
            (folder / name).replace(aside / name)
    logger.info("%s held the results of other work, which are now in %s", folder, aside)


def _digests(folder: Path) -> dict[str, str]:
    return {
        name: digest((folder / name).read_bytes()) for name in (SUBMISSION, *SUMMARIES) if (folder / name).is_file()
    }


def _valid_record(folder: Path) -> dict[str, Any]:
    """The record, unless a file has been changed since."""
    record, digests = read_object(folder / RECORD), _digests(folder)
    return (
        record
        if str(record.get("series")).isalnum() and digests.items() <= record.get("digests", digests).items()
        else {}
    )


def _is_unrecorded_own(folder: Path, own_set: tuple[str, set[str]] | None) -> bool:
    if own_set is None or (folder / RECORD).exists():
        return False
    sources = {summary_of(folder / name).get("source") for name in SUMMARIES if (folder / name).exists()}
    return sources == {own_set[0]} and read_object(folder / SUBMISSION).keys() == own_set[1]
