"""What a run folder holds, and in what state. Changes nothing."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.manifest import CheckpointDamaged, CheckpointVanished, NewerFormat, reading
from arcring.checkpoint.ownership import of_other_runs
from arcring.checkpoint.reading import is_saved
from arcring.checkpoint.recovery import copied_links, is_single, locate, lost_targets, open_single
from arcring.errors import UserError


@dataclass
class Entry:
    name: str
    status: str
    """sound, unverified, damaged, missing, newer, foreign or aside."""
    step: int | None = None
    epoch: int | None = None
    size: int | None = None
    links: list[str] = field(default_factory=list)
    problem: str | None = None


def list_checkpoints(path: Path, verify: bool) -> list[Entry]:
    """A run folder's checkpoints, oldest first, or the one checkpoint or export that `path` names."""
    found = locate(path)
    with reading(found):
        return [_inspect(found, verify)] if is_single(found) else _list_run(found, verify)


def _list_run(run_dir: Path, verify: bool) -> list[Entry]:
    entries = {path: Entry(path.name, "aside") for path in folder.kept_aside(run_dir)}
    for path in folder.numbered(run_dir) + copied_links(run_dir):
        try:
            if is_saved(path):
                entries[path] = _inspect(path, verify)
            elif path.exists():
                entries[path] = Entry(path.name, "foreign", problem="it has no manifest")
        except CheckpointVanished:
            continue  # A live run pruned it.
    entries |= {path: Entry(path.name, "missing", problem=cause) for path, cause in lost_targets(run_dir).items()}
    with suppress(UserError):  # No run is known to be the folder's own.
        for path, cause in of_other_runs(run_dir, folder.saved(run_dir)).items():
            if path in entries:
                entries[path].status, entries[path].problem = "foreign", cause
    for name in (folder.LATEST, folder.BEST, *folder.earlier_best_links(run_dir)):
        if (target := folder.link_target(run_dir, name)) in entries:
            entries[target].links.append(name)
    return [entries[path] for path in sorted(entries, key=folder.number_of)]


def _inspect(path: Path, verify: bool) -> Entry:
    try:
        checkpoint = open_single(path, verify)
    except CheckpointDamaged as error:
        return Entry(path.name, "damaged", problem=error.cause)
    except NewerFormat as error:
        return Entry(path.name, "newer", problem=str(error))
    size = sum(entry["size"] for entry in checkpoint.manifest["files"].values())
    return Entry(path.name, "sound" if verify else "unverified", checkpoint.step, checkpoint.epoch, size)
