"""Finding a run's sound checkpoints, and putting its folder in order after a crash, a copy or a rewind."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.folder import BEST, CYCLING_LINK, LATEST, LINKS, configured_run_id, of_other_runs, run_id_of
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.reading import (
    EXPORT_WEIGHTS,
    STATE,
    TRANSFORMERS_RECORD,
    Checkpoint,
    CheckpointDamaged,
    CheckpointVanished,
    Export,
    Manifest,
    NewerFormat,
    Sharded,
    TransformersFolder,
    Unusable,
    check_sizes,
    is_export,
    is_saved,
    read_manifest,
    reading,
)
from arcring.errors import ArcringError, UserError
from arcring.files import sync_path

log = logging.getLogger(__name__)

Faults = dict[Path, str]


def open_checkpoint(path: Path | str, verify: bool = True) -> Checkpoint:
    """Open a checkpoint, a link to one, an export, or a run folder's newest sound checkpoint. Changes nothing.

    `verify=False` skips the checksums of the tensor files, for a folder that another rank has verified.
    """
    found = locate(Path(path))
    with reading(found):
        if (found / TRANSFORMERS_RECORD).exists() and not folder.numbered(found):
            return TransformersFolder(found)
        return open_single(found, verify) if is_single(found) else _open_run(found, verify)


def is_single(path: Path) -> bool:
    """Whether this is one checkpoint or export, even a damaged one, and not a run folder."""
    return (is_saved(path) or is_export(path) or (path / EXPORT_WEIGHTS).exists()) and not folder.numbered(path)


def open_single(path: Path, verify: bool) -> Checkpoint:
    return Sharded(path, verify) if is_saved(path) else Export(path, verify)


def locate(path: Path) -> Path:
    """The real folder that `path` names now. A link is followed once, since a live run moves it."""
    try:
        target = folder.link_target(path.parent, path.name) if path.name in LINKS else None
        found = (target or path).resolve()
        if found.is_dir():
            return found
        if found.exists():
            raise UserError(f"{path} is a file. Name a run folder, a checkpoint's folder or an export's folder.")
        if folder.number_of(found) >= 0 and found.parent.is_dir() and folder.numbered(found.parent):
            raise CheckpointVanished(found, "it does not exist, and may have been pruned")
    except (OSError, RuntimeError) as error:  # A loop of links is a RuntimeError.
        raise UserError(f"cannot read {path}: {error}. Check the path and its permissions.") from error
    raise UserError(f"{path} does not exist. Name a run folder, a checkpoint or an export.")


def recover(run_dir: Path | str, lease: Lease | None = None) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None if there never was one. Call it while holding the lease."""
    run_dir = Path(run_dir).resolve()
    try:
        return _recover(run_dir, lease) if run_dir.exists() else None
    except OSError as error:
        raise ArcringError(f"cannot put {run_dir} in order: {error}. Check its permissions and its disk.") from error


def copied_links(run_dir: Path) -> list[Path]:
    """Links that became folders when the run was copied with a tool that follows links."""
    return [path for name in LINKS if (path := run_dir / name).is_dir() and not path.is_symlink()]


def lost_targets(run_dir: Path) -> Faults:
    """Checkpoints that a link names but that are gone. The link of `cycling_utils` may name a folder of its own."""
    lost = {}
    for name in LINKS:
        target = folder.link_target(run_dir, name)
        if target is None or (target.exists() if name == CYCLING_LINK else is_saved(target)):
            continue
        if folder.link_target(run_dir, name) == target:  # Otherwise a live run has moved on.
            lost[target] = f"the link {name} names it, but it is {'incomplete' if target.exists() else 'gone'}"
    return lost


def _open_run(run_dir: Path, verify: bool) -> Checkpoint:
    while True:
        candidates = folder.saved(run_dir)
        faults = lost_targets(run_dir)
        paths = candidates + [path for path in copied_links(run_dir) if is_saved(path)]
        others = of_other_runs(run_dir, paths)
        newest = _first_sound([path for path in paths if path not in others], faults, verify)
        if newest:
            _warn_of_passing_over(faults | others)
            _warn_of_other_run(run_dir, newest)
            return newest
        if folder.saved(run_dir) == candidates:  # Otherwise a live run has saved and pruned meanwhile.
            break
    _refuse_if_any_existed(run_dir, faults)
    raise UserError(f"{run_dir} holds no checkpoint. Name a run folder that has saved, a checkpoint or an export.")


def refuse_single(run_dir: Path) -> None:
    if (run_dir / STATE).exists() or is_export(run_dir):
        raise UserError(f"{run_dir} is a checkpoint or an export, not a run folder. Choose another --out-dir.")


def own_checkpoints(run_dir: Path) -> list[Path]:
    """The checkpoints of the folder's own run, including damaged ones, newest first."""
    paths = folder.saved(run_dir)
    others = of_other_runs(run_dir, paths)
    return [path for path in paths if path not in others]


def _recover(run_dir: Path, lease: Lease | None) -> Checkpoint | None:
    refuse_single(run_dir)
    folder.clear_temporaries(run_dir)
    for copy in copied_links(run_dir):
        _adopt(copy)
    faults = lost_targets(run_dir)
    paths = folder.saved(run_dir)
    others = of_other_runs(run_dir, paths)
    _warn_of_passing_over(others)
    candidates, bests = _check_manifests([path for path in paths if path not in others], faults)
    newest = _first_sound(candidates, faults)
    if newest is None:
        _refuse_if_any_existed(run_dir, faults)
        _warn_of_passing_over(_foreign(run_dir, None))
        return None
    best = newest if newest.path in bests else _first_sound([path for path in bests if path not in faults], faults)
    if lease:  # The checksums take time. A job that was stopped meanwhile has already given up its lease.
        lease.check()
    _repair_links(newest.path, best.path if best else None)
    for path in [path for path in faults if is_saved(path)]:
        _set_aside(path, f"is damaged: {faults.pop(path)}")
    _warn_of_passing_over(faults | _foreign(run_dir, newest.path))
    _warn_of_other_run(run_dir, newest)
    sync_path(run_dir)
    return newest


def _set_aside(path: Path, problem: str) -> None:
    log.warning("%s %s. It is kept as %s.", path, problem, folder.set_aside(path).name)


def _warn_of_passing_over(causes: Faults) -> None:
    for path, cause in causes.items():
        log.warning("Passing over %s: %s.", path, cause)


def _warn_of_other_run(run_dir: Path, taken: Checkpoint) -> None:
    own, found = configured_run_id(run_dir), run_id_of(taken.path)
    if own and found and own != found:
        log.warning("Using %s of another run (%s), since this folder's run (%s) has none.", taken.path, found, own)


def _check_manifests(paths: list[Path], faults: Faults) -> tuple[list[Path], list[Path]]:
    """The folders whose manifest and file sizes are right, and those of them that were saved as the best so far."""
    whole, bests = [], []
    for path in paths:
        try:
            manifest = read_manifest(path)
            check_sizes(path, manifest)
        except Unusable as error:
            faults[path] = error.cause
        else:
            whole.append(path)
            bests += [path] if manifest.get("best") else []
    return whole, bests


def _first_sound(paths: list[Path], faults: Faults, verify: bool = True) -> Checkpoint | None:
    for path in paths:
        try:
            return Sharded(path, verify)
        except Unusable as error:
            faults[path] = error.cause
    return None


def _refuse_if_any_existed(run_dir: Path, faults: Faults) -> None:
    causes = dict.fromkeys(folder.kept_aside(run_dir), "set aside earlier") | faults
    if causes:
        listed = "; ".join(f"{path.name}: {cause}" for path, cause in causes.items())
        raise UserError(
            f"{run_dir} has had checkpoints, but none is sound ({listed}). "
            "Restore one from a copy, or begin anew in an empty folder."
        )


def _repair_links(newest: Path, best: Path | None) -> None:
    run_dir = newest.parent
    # cycling_utils deletes every checkpoint that is newer than its link. So if its own save is newest, the link stays.
    theirs = folder.link_target(run_dir, CYCLING_LINK)
    folder.point(CYCLING_LINK, theirs if theirs in _foreign(run_dir, newest) else newest)
    folder.point(LATEST, newest)
    if best:
        folder.point(BEST, best)
    elif (run_dir / BEST).is_symlink():
        (run_dir / BEST).unlink()


def _foreign(run_dir: Path, newest: Path | None) -> Faults:
    """Other programs' checkpoints that are newer than our `newest`."""
    above = folder.number_of(newest) if newest else -1
    paths = [path for path in folder.numbered(run_dir) if folder.number_of(path) > above and not is_saved(path)]
    return dict.fromkeys(paths, "it has no manifest, so it is not a checkpoint of arcring's")


def _adopt(copy: Path) -> None:
    """Free a link's name from the folder that a copy made of it, which may be the only sound copy of its checkpoint."""
    faults: Faults = {}
    checkpoint = _first_sound([copy], faults)
    if checkpoint is None:
        _set_aside(copy, f"should be a link, and {faults[copy]}")
        return
    manifest = checkpoint.manifest
    home = copy.with_name(folder.checkpoint_name(manifest["number"], manifest["best"] or manifest["periodic"]))
    duplicate = _first_sound([home], faults) if is_saved(home) else None
    if duplicate and duplicate.identity == checkpoint.identity:
        folder.remove(copy)
    elif home.exists() and home not in faults:
        _set_aside(copy, f"should be a link, and differs from {home}")
    else:
        if home in faults:
            _set_aside(home, f"is damaged: {faults[home]}")
        copy.rename(home)


def own_manifests(run_dir: Path) -> Iterator[tuple[Path, Manifest]]:
    """The run's checkpoints, newest first."""
    for path in own_checkpoints(run_dir):
        with suppress(Unusable):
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
        later += folder.kept_aside(run_dir)  # If they stayed, the next start would refuse to begin at step 0.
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
