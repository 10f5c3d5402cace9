"""arcring checkpoints DIR [--verify] [--json]"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import tyro

from arcring.checkpoint.recovery import Entry, list_checkpoints
from arcring.config.request import parse_flags
from arcring.errors import ArcringError
from arcring.files import user_path


@dataclass(frozen=True)
class Options:
    """List a run's checkpoints, oldest first. Changes nothing, and is safe beside a live run."""

    dir: tyro.conf.Positional[Path]
    """A run folder, one checkpoint, or an export."""
    verify: tyro.conf.FlagCreatePairsOff[bool] = False
    """Check every file against its checksum. Exit with status 1 if a checkpoint fails or none is sound."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON instead of a table."""


def main(argv: Sequence[str]) -> None:
    options = parse_flags(Options, "checkpoints", argv)
    entries = list_checkpoints(user_path(options.dir), options.verify)
    if options.json:
        print(json.dumps({"checkpoints": [asdict(entry) for entry in entries]}, indent=2))
    else:
        print(_table(entries) if entries else f"{options.dir} holds no checkpoint.")
    if options.verify:
        if failed := [f"{e.name} ({e.status})" for e in entries if e.status in ("damaged", "missing", "newer")]:
            raise ArcringError(f"verification failed for {', '.join(failed)} in {options.dir}.")
        if not any(entry.status == "sound" for entry in entries):
            raise ArcringError(f"{options.dir} holds no sound checkpoint.")


def _table(entries: list[Entry]) -> str:
    rows = [["checkpoint", "step", "epoch", "MB", "links", "status"]]
    for entry in entries:
        numbers = ["-"] * 3 if entry.size is None else [str(entry.step), str(entry.epoch), f"{entry.size / 1e6:.1f}"]
        status = f"{entry.status}: {entry.problem}" if entry.problem else entry.status
        rows.append([entry.name, *numbers, ", ".join(entry.links), status])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
