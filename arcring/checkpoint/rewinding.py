"""Going back to an earlier checkpoint of a run. Later ones are moved to a sub-folder, and none is deleted."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.manifest import CheckpointDamaged, CheckpointVanished, Manifest, read_manifest
from arcring.checkpoint.reading import Checkpoint, Sharded
from arcring.checkpoint.recovery import own_checkpoints, recover
from arcring.errors import UserError
from arcring.files import sync_path


def own_manifests(run_dir: Path) -> Iterator[tuple[Path, Manifest]]:
    """The run's checkpoints, newest first."""
    for path in own_checkpoints(run_dir):
        with suppress(CheckpointDamaged, CheckpointVanished):
            yield path, read_manifest(path)


def checkpoint_at(run_dir: Path, step: int) -> Checkpoint:
    manifests = list(own_manifests(run_dir)) if run_dir.is_dir() else []
    steps = {manifest["step"]: path for path, manifest in reversed(manifests)}
    if step not in steps:
        nearest = sorted(sorted({0, *steps}, key=lambda other: abs(other - step))[:5])
        raise UserError(
            f"{run_dir} has no checkpoint of step {step}. "
            f"Give --rewind a step that it has, such as {', '.join(map(str, nearest))}."
        )
    return Sharded(steps[step])


def leave_behind(run_dir: Path, kept: Path | None, destination: Path) -> None:
    """Move the checkpoints after `kept`, or all, to `destination`. Call it while holding the lease, after `recover`.

    They move oldest first, so after a kill the run still has its newest and the same call finishes the work.
    """
    number = -1 if kept is None else folder.number_of(kept)
    later = [path for path in own_checkpoints(run_dir) if folder.number_of(path) > number]
    if kept is None:
        later += folder.kept_aside(run_dir)  # They would show that checkpoints have been lost.
    if not later:
        return
    destination.mkdir(exist_ok=True)
    for name in (*folder.LINKS, *folder.earlier_best_links(run_dir)):
        if folder.link_target(run_dir, name) in later:
            (run_dir / name).rename(destination / name)
    for path in reversed(later):
        path.rename(destination / path.name)
    sync_path(destination)
    sync_path(run_dir)
    if kept is not None:
        recover(run_dir)  # This makes the links again.
