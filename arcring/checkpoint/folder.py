"""The names and links in a run folder, which follow `cycling_utils.AtomicDirectory`, and the run that owns it."""

import itertools
import json
import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from arcring.checkpoint.reading import STATE, NewerFormat, Unusable, check_contents, is_saved, read_manifest
from arcring.errors import UserError
from arcring.files import last_number, numbered_paths, temporary

LATEST = "latest"
BEST = "best"
CYCLING_LINK = "AtomicDirectory.latest_checkpoint"
LINKS = (CYCLING_LINK, LATEST, BEST)
FORCE = "_force"
CONFIG_FILE = "config.json"

_CHECKPOINT = re.compile(r"AtomicDirectory_checkpoint_([0-9]+)(_force)?")
_ASIDE = "damaged_"
_EARLIER = re.compile(r"earlier_([0-9]+)")
# Only the temporary files of these names are cleared, since a user's file may be named in the same way.
_STAGED = ("saving", "probe", "config.json", "status.json", "metrics.jsonl", *LINKS)
_TEMPORARY = re.compile(rf"\.({'|'.join(map(re.escape, _STAGED))}|{_CHECKPOINT.pattern})\.[0-9a-f]{{8}}\.tmp")
_RUN_ID = re.compile(rb'"run_id": "([^"]*)"')
_HEAD_BYTES = 256  # The id is among a state's first keys. The task keys after it may take megabytes.

log = logging.getLogger(__name__)


def checkpoint_name(number: int, force: bool) -> str:
    return f"AtomicDirectory_checkpoint_{number}{FORCE if force else ''}"


def number_of(path: Path) -> int:
    """The number in a checkpoint's name, or -1 if it has none."""
    match = _CHECKPOINT.search(path.name)
    return int(match[1]) if match else -1


def is_checkpoint_name(name: str) -> bool:
    return bool(_CHECKPOINT.fullmatch(name))


def numbered(run_dir: Path) -> list[Path]:
    """Everything that is named like a checkpoint, whether arcring wrote it or not, newest first."""
    return [path for _, path in numbered_paths(run_dir, _CHECKPOINT)]


def saved(run_dir: Path) -> list[Path]:
    """arcring's checkpoints, including damaged ones, newest first."""
    return [path for path in numbered(run_dir) if is_saved(path)]


def kept_aside(run_dir: Path) -> list[Path]:
    paths = (path for path in run_dir.glob(f"{_ASIDE}*") if number_of(path) >= 0 or path.name.endswith(LINKS))
    return sorted(paths, key=number_of, reverse=True)


def next_number(run_dir: Path) -> int:
    return 1 + last_number(run_dir, f"(?:{_ASIDE})*{_CHECKPOINT.pattern}", default=-1)


def next_earlier_folder(run_dir: Path) -> Path:
    return run_dir / f"earlier_{1 + last_number(run_dir, _EARLIER)}"


def earlier_best_links(run_dir: Path) -> list[str]:
    return [path.name for _, path in numbered_paths(run_dir, r"earlier_best_([0-9]+)")]


def keep_best_aside(run_dir: Path) -> Path | None:
    """Give the best checkpoint, if there is one, a second link that keeps it for good. Returns that link."""
    if (best := link_target(run_dir, BEST)) is None:
        return None
    links = (run_dir / f"earlier_best_{number}" for number in itertools.count(1))
    link = next(each for each in links if not os.path.lexists(each) or link_target(run_dir, each.name) == best)
    if not link.is_symlink():
        link.symlink_to(best.name)
    return link


def link_target(run_dir: Path, name: str) -> Path | None:
    """The folder that a link names. Checkpoints are looked up in `run_dir`, which may have been moved or copied."""
    if not (run_dir / name).is_symlink():
        return None
    target = (run_dir / name).readlink()
    return run_dir / (target.name if _CHECKPOINT.fullmatch(target.name) else target)


def point(name: str, folder: Path) -> None:
    """Atomically point the link `name`, beside `folder`, at it."""
    link = folder.with_name(name)
    target = folder if name == CYCLING_LINK else Path(folder.name)
    if link.is_symlink() and link.readlink() == target:
        return
    staged = temporary(link)
    try:
        staged.symlink_to(target)
        staged.replace(link)
    finally:
        staged.unlink(missing_ok=True)


def set_aside(folder: Path) -> Path:
    aside = folder.with_name(_ASIDE + folder.name)
    while aside.exists():
        aside = aside.with_name(_ASIDE + aside.name)
    return folder.rename(aside)


def remove(folder: Path) -> None:
    """Rename first, so that a half-deleted folder never has a checkpoint's name."""
    _delete(folder.rename(temporary(folder)))


def clear_temporaries(run_dir: Path) -> None:
    for path in run_dir.iterdir():
        if _TEMPORARY.fullmatch(path.name):
            _delete(path)


def _delete(path: Path) -> None:
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:  # NFS refuses while a reader has a file open.
        log.warning("Could not remove %s (%s). The next start will try again.", path, error)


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
    """The newest checkpoint of this run that --rewind moved to a folder `earlier_N`."""
    paths = (path for _, each in numbered_paths(run_dir, _EARLIER) if each.is_dir() for path in saved(each))
    return next((path for path in paths if run_id_of(path) == run_id), None)


def of_other_runs(run_dir: Path, paths: list[Path]) -> dict[Path, str]:
    """Those of the checkpoints `paths` that are not of this folder's run, each with a sentence that says so."""
    ids = {path: run_id for path in paths if (run_id := run_id_of(path)) is not None}
    own = configured_run_id(run_dir)
    # Damage can change an id, so another run's id counts only if its file matches its checksum.
    if len({*ids.values(), own} - {None}) > 1:
        ids = {path: run_id for path, run_id in ids.items() if run_id == own or _has_intact_state(path)}
    if own is None or not (own in ids.values() or left_behind(run_dir, own)):
        if len(set(ids.values())) < 2:
            return {}
        own = ids.get(link_target(run_dir, LATEST) or run_dir)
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
    with suppress(Unusable, NewerFormat):
        check_contents(path, read_manifest(path), [STATE])
        return True
    return False
