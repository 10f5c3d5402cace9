"""Rank 0's part of a save: the manifest, the rename, the links, and then pruning."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from arcring.checkpoint import folder
from arcring.checkpoint.folder import BEST, CYCLING_LINK, FORCE, LATEST
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.manifest import (
    MANIFEST,
    METADATA,
    STATE,
    Files,
    Manifest,
    flush_file,
    read_manifest,
    write_file,
    write_manifest,
)
from arcring.checkpoint.ownership import run_id_in, run_id_of
from arcring.errors import ArcringError
from arcring.files import sync_path

LAG_SECONDS = 30.0  # How long a shared file system may take to show another node's file.

log = logging.getLogger(__name__)


class SaveRequest(NamedTuple):
    """One save: the temporary folder that the ranks write to, and what goes with the tensors."""

    partial: Path
    state: bytes
    step: int
    epoch: int
    best: bool
    diverged: bool


@dataclass(frozen=True)
class Publisher:
    run_dir: Path
    lease: Lease | None
    keep_last: int
    keep_every: int | None
    spared: Path | None = None
    """A checkpoint that is never pruned."""
    _manifests: dict[str, Manifest | None] = field(default_factory=dict)
    """By name, so that a save reads no kept checkpoint again. None for a folder that is not ours to prune."""

    def publish(self, request: SaveRequest, files: Files) -> None:
        partial = request.partial
        _await_files(partial, files)
        files = files | {METADATA: flush_file(partial / METADATA), STATE: write_file(partial / STATE, request.state)}
        number = folder.next_number(self.run_dir)
        periodic = bool(self.keep_every and (number + 1) % self.keep_every == 0)
        labels = {"number": number, "periodic": periodic, "best": request.best}
        if request.diverged:
            labels["diverged"] = True
        write_manifest(partial / MANIFEST, step=request.step, epoch=request.epoch, **labels, files=files)
        sync_path(partial)
        self._check_lease()
        final = partial.rename(self.run_dir / folder.checkpoint_name(number, periodic or request.best))
        sync_path(self.run_dir)
        for link in (CYCLING_LINK, LATEST, BEST) if request.best else (CYCLING_LINK, LATEST):
            folder.point(link, final)
        sync_path(self.run_dir)
        self._prune(run_id_in(request.state), request.diverged)

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()

    def _prune(self, run_id: str | None, diverged: bool) -> None:
        if self.keep_last < 0:
            return
        names = folder.numbered_names(self.run_dir)
        for name in set(names) - self._manifests.keys():
            self._manifests[name] = self._own_manifest(name, run_id)
        for name in self._manifests.keys() - set(names):
            del self._manifests[name]
        ours = [(name, manifest) for name in names if (manifest := self._manifests[name])]
        linked = [folder.link_target(self.run_dir, name) for name in (BEST, *folder.earlier_best_links(self.run_dir))]
        for name, manifest in ours[max(self.keep_last, 1) :]:
            if not _may_prune(name, manifest, diverged) or (path := self.run_dir / name) in (*linked, self.spared):
                continue
            if self._own_manifest(name, run_id):  # A user may have put another in its place meanwhile.
                self._remove(path, manifest)

    def _own_manifest(self, name: str, run_id: str | None) -> Manifest | None:
        try:
            return read_manifest(self.run_dir / name) if run_id_of(self.run_dir / name) == run_id else None
        except ArcringError:
            return None  # Another program's, or damaged. The next start reports it.

    def _remove(self, path: Path, manifest: Manifest) -> None:
        self._check_lease()
        try:
            _rescue_additions(path, manifest)
            folder.remove(path)
        except FileNotFoundError:
            pass  # Some clusters prune too.
        except OSError as error:
            log.warning("Could not prune %s: %s.", path, error)


def _rescue_additions(checkpoint: Path, manifest: Manifest) -> None:
    """Move out what a user has put in a checkpoint, as by `--submission RUN/latest/answers.json`.

    Hidden files alone do not count, since file systems and file managers leave those.
    """
    added = [path for path in checkpoint.iterdir() if path.name not in (MANIFEST, *manifest["files"])]
    if names := sorted(path.name for path in added if not path.name.startswith(".")):
        destination = folder.next_earlier_folder(checkpoint.parent)
        destination.mkdir()
        for path in added:
            path.rename(destination / path.name)
        log.warning("%s is pruned. What was added to it is kept in %s: %s.", checkpoint, destination, ", ".join(names))


def _may_prune(name: str, manifest: Manifest, diverged: bool) -> bool:
    """A `_force` folder is pruned only if it was kept just for being the best. Users add the suffix to keep one."""
    if diverged and not manifest.get("diverged"):
        return False  # The run may have to go back to it.
    return not name.endswith(FORCE) or bool(manifest.get("best") and not manifest.get("periodic"))


def _await_files(partial: Path, files: Files) -> None:
    deadline = time.monotonic() + LAG_SECONDS
    for name, entry in files.items():
        while _size(partial / name) != entry["size"]:
            if time.monotonic() > deadline:
                raise ArcringError(
                    f"rank 0 cannot see all of {name}, which another rank wrote. "
                    "The run folder must be on a file system that all nodes share."
                )
            time.sleep(0.1)


def _size(path: Path) -> int | None:
    try:
        with path.open("rb") as file:  # Opening makes NFS ask the server, where `stat` may answer from a cache.
            return file.seek(0, 2)
    except FileNotFoundError:
        return None
