"""Which run a run folder belongs to, and which of its checkpoints were copied in from another run."""

import json
import re
from contextlib import suppress
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.manifest import (
    STATE,
    CheckpointDamaged,
    CheckpointVanished,
    NewerFormat,
    check_contents,
    read_manifest,
)
from arcring.errors import UserError

CONFIG_FILE = "config.json"

_RUN_ID = re.compile(rb'"run_id": "([^"]*)"')
_HEAD_BYTES = 256  # The id is among a state's first keys. The task keys after it may take megabytes.


def run_id_in(state: bytes) -> str | None:
    match = _RUN_ID.search(state, 0, _HEAD_BYTES)
    return match[1].decode(errors="replace") if match else None


def run_id_of(checkpoint: Path) -> str | None:
    with suppress(OSError), (checkpoint / STATE).open("rb") as file:
        return run_id_in(file.read(_HEAD_BYTES))
    return None


def configured_run_id(run_dir: Path) -> str | None:
    """The run that last started in this folder."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
        return str(json.loads((run_dir / CONFIG_FILE).read_bytes())["run_id"])
    return None


def left_behind(run_dir: Path, run_id: str | None) -> Path | None:
    """The newest checkpoint that this run left behind when it went back."""
    paths = (path for earlier in folder.earlier_folders(run_dir) for path in folder.saved(earlier))
    return next((path for path in paths if run_id_of(path) == run_id), None)


def of_other_runs(run_dir: Path, paths: list[Path]) -> dict[Path, str]:
    """Those of the checkpoints `paths` that are not of this folder's run, each with a sentence that says so."""
    ids = {path: run_id for path in paths if (run_id := run_id_of(path)) is not None}
    own = configured_run_id(run_dir)
    # A damaged id must not make a checkpoint another run's.
    if len({*ids.values(), own} - {None}) > 1:
        ids = {path: run_id for path, run_id in ids.items() if run_id == own or _has_intact_state(path)}
    if own is None or not (own in ids.values() or left_behind(run_dir, own)):
        if len(set(ids.values())) < 2:
            return {}
        own = ids.get(folder.link_target(run_dir, folder.LATEST) or run_dir)
    if own is None:
        newest = {run_id: path.name for path, run_id in reversed(ids.items())}
        raise UserError(
            f"{run_dir} holds checkpoints of {len(newest)} runs ({', '.join(newest.values())}), and nothing says "
            "which is its own. Move those of the other runs out of it."
        )
    return {
        path: f"it belongs to another run ({run_id}, not {own}). To resume it, move it to an empty folder"
        for path, run_id in ids.items()
        if run_id != own
    }


def _has_intact_state(path: Path) -> bool:
    with suppress(CheckpointDamaged, CheckpointVanished, NewerFormat):
        check_contents(path, read_manifest(path), [STATE])
        return True
    return False
