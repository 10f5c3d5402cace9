"""arcring data SRC [--json] [--overlap OTHER] [--show ID] [--pack OUT]"""

import difflib
import itertools
import json
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tyro
from tqdm import tqdm

from arcring.config.request import parse_flags
from arcring.errors import UserError
from arcring.files import user_path
from arcring.outputs import check_output, is_stream
from arcring.tasks.overlap import describe_leak_by_id, found_in, recurring_test_pairs
from arcring.tasks.pack import open_pack, write_pack
from arcring.tasks.sources import load_source, source_reads, stream_source
from arcring.tasks.task import Grid, Pair, Task, TaskSet
from arcring.tasks.values import printable, some

logger = logging.getLogger(__name__)

_COUNTS = ("tasks", "demo_pairs", "test_inputs", "test_outputs", "recurring_test_pairs", "families")
_OVERLAP_ROWS = {
    "ids": "task ids",
    "tasks": "tasks, by a pair or a test input",
    "demo_pairs": "demo pairs",
    "test_inputs": "test inputs",
    "test_pairs": "test inputs with their answers",
}

QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}

# The nearest of a terminal's 256 colours to ARC's, each with a shade for its digit: (background, text).
_PALETTE = [(16, 240), (32, 231), (203, 16), (41, 16), (220, 16), (248, 16), (199, 16), (208, 16), (117, 16), (88, 231)]
_ARROW = "  ->  "


@dataclass(frozen=True)
class Options:
    """Check a source of tasks, and print its counts, length distribution and fingerprint."""

    source: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="SRC")]
    """arc1:train, arc1:eval, arc2:train, arc2:eval, a folder or a file. SRC@max_side=10 keeps the small tasks."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    overlap: Annotated[str | None, tyro.conf.arg(metavar="OTHER")] = None
    """Also count what this source and OTHER share: by id, and by content, even rotated or recoloured."""
    show: Annotated[str | None, tyro.conf.arg(metavar="ID")] = None
    """Draw this task instead."""
    pack: Annotated[Path | None, tyro.conf.arg(metavar="OUT")] = None
    """Also write the source as one memory-mapped file, which opens at once and which all ranks share."""


def main(argv: Sequence[str]) -> None:
    options = parse_flags(Options, "data", argv)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if options.show is not None:
        _show(options, options.show)
        return
    pack = None if options.pack is None else user_path(options.pack)
    if pack is not None:
        sources = [source for source in (options.source, options.overlap) if source is not None]
        if is_stream(pack):
            raise UserError(f"--pack {pack} is a device or a pipe, but a pack is mapped into memory. Name a file.")
        check_output("--pack", pack, is_read=lambda path: any(source_reads(source, path) for source in sources))
    other = None if options.overlap is None else load_source(options.overlap)
    if pack is not None:
        progress = tqdm(stream_source(options.source), "packing", unit=" tasks", disable=None, delay=1, leave=False)
        write_pack(pack, progress)
    tasks = load_source(options.source) if pack is None else open_pack(pack)
    tasks.verify()
    report = {"source": options.source, **summarise(tasks)}
    if pack is not None:
        report["pack"] = {"path": str(pack), "bytes": pack.stat().st_size}
    if other is not None and options.overlap is not None:
        report["overlap"] = {
            "other": options.overlap,
            "source_in_other": found_in(tasks, other),
            "other_in_source": found_in(other, tasks),
        }
        if ids := report["overlap"]["source_in_other"]["tasks_by_id"]:
            logger.warning("%s", describe_leak_by_id(ids, options.source, options.overlap))
        elif ids := report["overlap"]["other_in_source"]["tasks_by_id"]:
            logger.warning("%s", describe_leak_by_id(ids, options.overlap, options.source))
    print(json.dumps(report, indent=2) if options.json else "\n".join(_report_lines(report)))


def _show(options: Options, task_id: str) -> None:
    if options.overlap is not None or options.pack is not None:
        raise UserError("--show prints one task and nothing else. Run --overlap or --pack without it.")
    task = _find(load_source(options.source), task_id, options.source)
    if options.json:
        print(json.dumps({"train": _as_json(task.demos), "test": _as_json(task.tests)}))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        print(draw_task(task, colour, shutil.get_terminal_size((130, 24)).columns))


def _find(tasks: TaskSet, task_id: str, source: str) -> Task:
    ids = list(tasks.ids)
    if task_id in ids:
        return tasks[ids.index(task_id)]
    close = [other for other in ids if other.startswith(task_id)] or difflib.get_close_matches(task_id, ids)
    remedy = f"Did you mean {some(close)}?" if close else f"Its ids are {some(ids)}."
    raise UserError(f"{source} has no task {task_id!r}. {remedy}")


def _as_json(pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    return [{name: grid.tolist() for name, grid in pair._asdict().items() if grid is not None} for pair in pairs]


def _report_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{name.replace('_', ' '):<22}{report[name]:,}" for name in _COUNTS]
    lines += [
        f"{'fingerprint':<22}{report['fingerprint']}",
        "",
        " " * 22 + "".join(f"{name:>10}" for name in QUANTILES),
    ]
    for name, values in report["lengths"].items():
        lines.append(f"{name.replace('_', ' '):<22}" + "".join(f"{value:>10,}" for value in values.values()))
    if "overlap" in report:
        source, overlap = report["source"], report["overlap"]
        lines += _overlap_lines(source, overlap["other"], overlap["source_in_other"])
        lines += _overlap_lines(overlap["other"], source, overlap["other_in_source"])
    if "pack" in report:
        lines += ["", f"Wrote {report['pack']['path']}, {report['pack']['bytes']:,} bytes. Give it as a source."]
    return lines


def _overlap_lines(name: str, other: str, found: dict[str, Any]) -> list[str]:
    lines = ["", f"Of {name}, {other} holds:", *(f"  {row:<34}{found[key]:,}" for key, row in _OVERLAP_ROWS.items())]
    answered = [f"{task_id} (in {some(holders, 2)})" for task_id, holders in found["answered_tasks"].items()]
    for row, ids in {"tasks with such an answer": answered, "ids with other grids": found["tasks_by_id"]}.items():
        lines.append(f"  {row:<34}{len(ids):,}" + (f": {some(ids, 3)}" if ids else ""))
    return lines


def summarise(tasks: TaskSet) -> dict[str, Any]:
    shapes = tasks.shapes.astype(np.int64)
    pair_cells = shapes[:, 0] * shapes[:, 1] + shapes[:, 2] * shapes[:, 3]
    demo_cells = pair_cells.copy()
    demo_cells[tasks.test_pairs] = 0
    starts = tasks.pair_starts[:-1]
    return {
        "tasks": len(tasks),
        "demo_pairs": int(tasks.demo_counts.sum()),
        "test_inputs": len(tasks.test_pairs),
        "test_outputs": int(np.count_nonzero(shapes[tasks.test_pairs, 2])),
        "recurring_test_pairs": recurring_test_pairs(tasks),
        "families": len(set(tasks.families) - {""}),
        "fingerprint": tasks.fingerprint,
        "lengths": {
            "demo_pairs_per_task": _quantiles(tasks.demo_counts),
            "demo_cells_per_task": _quantiles(np.add.reduceat(demo_cells, starts)),
            "cells_per_pair": _quantiles(pair_cells),
            "largest_side_per_task": _quantiles(tasks.largest_sides),
        },
    }


def _quantiles(values: np.ndarray) -> dict[str, int]:
    return {name: round(float(np.quantile(values, share))) for name, share in QUANTILES.items()}


def draw_task(task: Task, colour: bool, columns: int) -> str:
    """Each output stands beside its input if that fits in `columns`, and below it otherwise."""
    lines = [printable(task.id + (f" ({task.family})" if task.family else ""))]
    for name, pairs in (("train", task.demos), ("test", task.tests)):
        for index, pair in enumerate(pairs):
            sizes = " -> ".join("?" if grid is None else f"{grid.shape[0]}x{grid.shape[1]}" for grid in pair)
            lines += ["", f"{name}[{index}]  {sizes}", *_draw_pair(pair, colour, columns)]
    return "\n".join(line.rstrip() for line in lines)


def _draw_pair(pair: Pair, colour: bool, columns: int) -> list[str]:
    left, width = _draw_grid(pair.input, colour), 2 * pair.input.shape[1]
    if pair.output is None:
        return left
    right = _draw_grid(pair.output, colour)
    if width + len(_ARROW) + 2 * pair.output.shape[1] > columns:
        return [*left, _ARROW.strip(), *right]
    return [
        (before or " " * width) + (_ARROW if row == 0 else " " * len(_ARROW)) + after
        for row, (before, after) in enumerate(itertools.zip_longest(left, right, fillvalue=""))
    ]


def _draw_grid(grid: Grid, colour: bool) -> list[str]:
    marks = [f"{value} " for value in range(10)]
    if colour:
        marks = [f"\x1b[48;5;{back};38;5;{text}m{mark}" for mark, (back, text) in zip(marks, _PALETTE, strict=True)]
    return ["".join(marks[value] for value in row) + ("\x1b[0m" if colour else "") for row in grid.tolist()]
